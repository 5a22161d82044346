//! Weights packed into panels.

mod pack;

use std::array::from_fn;
use std::sync::OnceLock;

use rollick_model::{DType, Linear, Neuron, Role, Tensor};

use self::pack::{Rounder, pack_panel, place};
use crate::Precision;
use crate::memory::{Arena, CpuError, Grid, Split};
use crate::nibbles::{GROUP, Nibbles};
use crate::pool::{Pool, share};
use crate::product::strassen;
use crate::simd::{LANES, Lanes, Simd, Words, vectorized};
use crate::tile::{Bf16Lanes, F16Lanes, Packed};

/// How a matrix holds its weights.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Format {
    /// As they were given.
    Float(DType),
    /// See integer.rs.
    Pairs,
    /// See nibbles.rs.
    Nibbles,
}

impl Format {
    /// The 32-bit words of one panel.
    fn words(self, inputs: usize) -> usize {
        match self {
            Self::Float(dtype) => inputs * LANES * dtype.size() / size_of::<u32>(),
            Self::Pairs => inputs.div_ceil(2) * LANES,
            Self::Nibbles => inputs.div_ceil(GROUP) * size_of::<Nibbles>() / size_of::<u32>(),
        }
    }
}

/// A linear map: an even number of panels, each of sixteen outputs.
pub(crate) struct Matrix {
    pub format: Format,
    pub role: Role,
    pub inputs: usize,
    pub panels: usize,
    /// A row for each panel.
    pub words: Grid<u32>,
    /// These two are empty, or have one for each panel.
    pub bias: Vec<Lanes>,
    pub scales: Vec<Lanes>,
    /// What [`Matrix::sums_fit`] has found, for each two panels of integers.
    fits: Vec<OnceLock<bool>>,
}

impl Matrix {
    pub fn zeros(
        linear: &Linear,
        precision: Precision,
        arena: &mut Arena,
    ) -> Result<Self, CpuError> {
        let &Linear { inputs, role, has_bias, .. } = linear;
        let panels = linear.outputs(LANES).len().div_ceil(2 * LANES) * 2;
        let format = match (precision, role) {
            (Precision::Fast, Role::Product) => Format::Pairs,
            _ => Format::Float(linear.dtype().unwrap_or(DType::F32)),
        };
        let [bias, scales] = [has_bias, format == Format::Pairs]
            .map(|has| vec![[0.0; LANES]; usize::from(has) * panels]);
        let words = zero_panels(format, panels, inputs, arena)?;
        let fits = vec![OnceLock::new(); scales.len() / 2];
        Ok(Self { format, role, inputs, panels, words, bias, scales, fits })
    }

    /// Two panels of integers, from an even one on.
    pub fn two_panels(&self, first: usize) -> &[Words] {
        let width = self.words.width();
        bytemuck::cast_slice(&self.words.all()[first * width..][..2 * width])
    }

    /// Whether strassen.rs can take those. Their first product finds out, so that an update need not.
    pub fn sums_fit<S: Simd>(&self, s: S, first: usize) -> bool {
        *self.fits[first / 2]
            .get_or_init(|| vectorized!(s, strassen::sums_fit(self.two_panels(first))))
    }

    pub fn bytes(&self) -> usize {
        size_of_val(self.words.all())
    }

    /// The size of [`Matrix::coarse`], which has no table.
    pub fn coarse_bytes(&self) -> usize {
        self.coarse_format()
            .map_or(0, |format| self.panels * format.words(self.inputs) * size_of::<u32>())
    }

    fn coarse_format(&self) -> Option<Format> {
        match self.role {
            Role::Product => Some(Format::Nibbles),
            Role::Router => Some(self.format),
            Role::Table => None,
        }
    }

    /// A copy in four bits, for drafts.
    pub fn coarse<S: Simd>(
        &self,
        s: S,
        pool: &mut Pool,
        arena: &mut Arena,
    ) -> Result<Self, CpuError> {
        let (format, panels) =
            self.coarse_format().map_or((self.format, 0), |format| (format, self.panels));
        let mut words = zero_panels(format, panels, self.inputs, arena)?;
        let out = words.split::<u32>();
        pool.run_in_order(panels, |panel, _| {
            // SAFETY: each task has its own panel.
            let out = unsafe { out.row(panel) };
            if format != Format::Nibbles {
                return out.copy_from_slice(self.words.row(panel));
            }
            vectorized!(s, {
                for (group, out) in bytemuck::cast_slice_mut(out).iter_mut().enumerate() {
                    *out = Nibbles::new(s, &self.group(s, panel, group * GROUP));
                }
            });
        });
        let (bias, scales, fits) = (self.bias.clone(), Vec::new(), Vec::new());
        Ok(Self { format, panels, words, bias, scales, fits, ..*self })
    }

    /// A panel's weights for the inputs from `first` on, and zeros past the last.
    #[inline(always)]
    fn group<S: Simd>(&self, s: S, panel: usize, first: usize) -> [Lanes; GROUP] {
        #[inline(always)]
        fn widen<S: Simd, W: Packed>(s: S, words: &[u32], first: usize, out: &mut [Lanes]) {
            for (out, stored) in out.iter_mut().zip(&bytemuck::cast_slice::<_, W>(words)[first..]) {
                *out = s.lanes(stored.widen(s));
            }
        }
        let (words, mut out) = (self.words.row(panel), [[0.0; LANES]; GROUP]);
        match self.format {
            Format::Float(DType::F32) => widen::<S, Lanes>(s, words, first, &mut out),
            Format::Float(DType::Bf16) => widen::<S, Bf16Lanes>(s, words, first, &mut out),
            Format::Float(DType::F16) => widen::<S, F16Lanes>(s, words, first, &mut out),
            Format::Pairs => {
                let (pairs, scales): (&[Words], _) =
                    (bytemuck::cast_slice(words), s.load(&self.scales[panel]));
                for (out, pair) in out.as_chunks_mut::<2>().0.iter_mut().zip(&pairs[first / 2..]) {
                    for (out, shift) in out.iter_mut().zip([16, 0]) {
                        let values = s.load_words(&pair.map(|word| word << shift >> 16));
                        *out = s.lanes(s.mul(s.to_floats(values), scales));
                    }
                }
            }
            Format::Nibbles => unreachable!("a copy is not copied"),
        }
        out
    }

    /// Floats are not rounded: the matrix takes the type that holds what it keeps and what it gets.
    pub fn write<S: Simd>(
        &mut self,
        linear: &Linear,
        (s, pool, arena): &mut (S, &mut Pool, Arena),
    ) -> Result<(), CpuError> {
        if linear.is_untouched() {
            return Ok(());
        }
        let mut outputs = linear.outputs(LANES);
        outputs.resize(self.panels * LANES, Neuron::default());
        for (bias, output) in self.bias.as_flattened_mut().iter_mut().zip(&outputs) {
            *bias = output.bias.unwrap_or(*bias);
        }
        match (linear.dtype(), self.format) {
            (None, _) => return Ok(()),
            (Some(given), Format::Float(own)) if given != own && linear.is_whole() => {
                self.format = Format::Float(given);
                self.words = zero_panels(self.format, self.panels, self.inputs, arena)?;
            }
            (Some(given), Format::Float(own)) if given != own => self.widen(own, arena)?,
            _ => {}
        }
        self.fits.fill(OnceLock::new());
        let (format, inputs, panels) = (self.format, self.inputs, outputs.as_chunks().0);
        let (words, scales) = (self.words.split(), Split::rows_of(&mut self.scales, 1));
        let tasks = panels.len().min(4 * pool.threads());
        pool.run(tasks, |task, _| {
            let mut rounder = None;
            for panel in share(panels.len(), tasks, task) {
                // SAFETY: each task has its own panels.
                let (outputs, words) = (&panels[panel], unsafe { words.row(panel) });
                if let Format::Float(dtype) = format {
                    pack_panel(*s, dtype, outputs, words);
                    continue;
                }
                // SAFETY: likewise.
                let scales = unsafe { &mut scales.row(panel)[0] };
                let rounded =
                    rounder.get_or_insert_with(|| Rounder::new(inputs)).round(*s, outputs, scales);
                pack_panel(*s, DType::F32, &rounded, words);
            }
        });
        Ok(())
    }

    /// Copies the weights of one output, times `scale`: an embedding lookup.
    pub fn read_output(&self, output: usize, scale: f32, out: &mut [f32]) {
        let (panel, lane) = (output / LANES, output % LANES);
        let out = out[..self.inputs].iter_mut().enumerate();
        if let Format::Float(dtype) = self.format {
            let (stored, place) = (self.panel(dtype, panel), place(dtype, lane));
            return out.for_each(|(input, out)| *out = stored.get(input * LANES + place) * scale);
        }
        let pairs: &[[[i16; 2]; LANES]] = bytemuck::cast_slice(self.words.row(panel));
        let scale = scale * self.scales[panel][lane];
        out.for_each(|(input, out)| *out = f32::from(pairs[input / 2][lane][input % 2]) * scale);
    }

    fn panel(&self, dtype: DType, panel: usize) -> Tensor<'_> {
        let bytes = bytemuck::cast_slice(self.words.row(panel));
        Tensor { dtype, rows: self.inputs, columns: LANES, bytes }
    }

    fn widen(&mut self, dtype: DType, arena: &mut Arena) -> Result<(), CpuError> {
        if dtype == DType::F32 {
            return Ok(());
        }
        let format = Format::Float(DType::F32);
        let mut wide = zero_panels(format, self.panels, self.inputs, arena)?;
        for panel in 0..self.panels {
            let stored = self.panel(dtype, panel);
            for (input, lanes) in
                wide.row_mut(panel).as_chunks_mut::<LANES>().0.iter_mut().enumerate()
            {
                *lanes = from_fn(|lane| stored.get(input * LANES + place(dtype, lane)).to_bits());
            }
        }
        (self.words, self.format) = (wide, format);
        Ok(())
    }
}

fn zero_panels(
    format: Format,
    panels: usize,
    inputs: usize,
    arena: &mut Arena,
) -> Result<Grid<u32>, CpuError> {
    arena.grid("the weights", panels, format.words(inputs))
}
