//! Weights packed into panels.

use std::array::from_fn;

use rollick_model::{DType, Linear, Output, Tensor};

use crate::memory::{Arena, CpuError, Grid};
use crate::pool::{Pool, share};
use crate::simd::{LANES, Lanes, Simd, vectorized};
use crate::tile::F16Lanes;

const HALF: usize = LANES / 2;

/// A linear map in its stored type: an even number of panels, each of sixteen outputs.
pub(crate) struct Matrix {
    pub dtype: DType,
    pub inputs: usize,
    pub panels: usize,
    /// A row for each panel.
    pub words: Grid<u32>,
    /// Empty, or one for each panel.
    pub bias: Vec<Lanes>,
}

impl Matrix {
    pub fn zeros(linear: &Linear, arena: &mut Arena) -> Result<Self, CpuError> {
        let panels = linear.outputs(LANES).len().div_ceil(2 * LANES) * 2;
        let (dtype, inputs) = (linear.dtype().unwrap_or(DType::F32), linear.inputs);
        let bias = vec![[0.0; LANES]; if linear.has_bias { panels } else { 0 }];
        Ok(Self { dtype, inputs, panels, words: zero_panels(dtype, panels, inputs, arena)?, bias })
    }

    /// Nothing is rounded: the matrix takes the type that holds what it keeps and what it gets.
    pub fn write<S: Simd>(
        &mut self,
        linear: &Linear,
        (s, pool, arena): &mut (S, &mut Pool, Arena),
    ) -> Result<(), CpuError> {
        if linear.is_untouched() {
            return Ok(());
        }
        let mut outputs = linear.outputs(LANES);
        outputs.resize(self.panels * LANES, Output::default());
        for (bias, output) in self.bias.as_flattened_mut().iter_mut().zip(&outputs) {
            *bias = output.bias.unwrap_or(*bias);
        }
        match linear.dtype() {
            None => return Ok(()),
            Some(dtype) if dtype == self.dtype => {}
            Some(dtype) if linear.is_whole() => {
                (self.words, self.dtype) =
                    (zero_panels(dtype, self.panels, self.inputs, arena)?, dtype);
            }
            Some(_) => self.widen(arena)?,
        }
        let (dtype, panels, words) = (self.dtype, outputs.as_chunks().0, self.words.split());
        let tasks = panels.len().min(4 * pool.threads());
        pool.run(tasks, |task, _| {
            for panel in share(panels.len(), tasks, task) {
                // SAFETY: each task has its own panels.
                pack_panel(*s, dtype, &panels[panel], unsafe { words.row(panel) });
            }
        });
        Ok(())
    }

    /// Copies the weights of one output, times `scale`: an embedding lookup.
    pub fn read_output(&self, output: usize, scale: f32, out: &mut [f32]) {
        let (stored, place) = (self.panel(output / LANES), place(self.dtype, output % LANES));
        for (input, out) in out[..self.inputs].iter_mut().enumerate() {
            *out = stored.get(input * LANES + place) * scale;
        }
    }

    fn panel(&self, panel: usize) -> Tensor<'_> {
        let bytes = bytemuck::cast_slice(self.words.row(panel));
        Tensor { dtype: self.dtype, rows: self.inputs, columns: LANES, bytes }
    }

    fn widen(&mut self, arena: &mut Arena) -> Result<(), CpuError> {
        if self.dtype == DType::F32 {
            return Ok(());
        }
        let mut wide = zero_panels(DType::F32, self.panels, self.inputs, arena)?;
        for panel in 0..self.panels {
            let stored = self.panel(panel);
            for (input, lanes) in
                wide.row_mut(panel).as_chunks_mut::<LANES>().0.iter_mut().enumerate()
            {
                *lanes =
                    from_fn(|lane| stored.get(input * LANES + place(self.dtype, lane)).to_bits());
            }
        }
        (self.words, self.dtype) = (wide, DType::F32);
        Ok(())
    }
}

fn zero_panels(
    dtype: DType,
    panels: usize,
    inputs: usize,
    arena: &mut Arena,
) -> Result<Grid<u32>, CpuError> {
    arena.grid("the weights", panels, inputs * LANES * dtype.size() / size_of::<u32>())
}

/// Where a lane lies among one input's sixteen stored values. See `Simd::load_bf16`.
fn place(dtype: DType, lane: usize) -> usize {
    if dtype == DType::Bf16 { lane % HALF * 2 + lane / HALF } else { lane }
}

fn pack_panel<S: Simd>(s: S, dtype: DType, outputs: &[Output; LANES], panel: &mut [u32]) {
    let plain = |row: &Tensor| row.dtype == dtype && row.bytes.len().is_multiple_of(4);
    if outputs.iter().all(|output| output.weights.as_ref().is_some_and(plain)) {
        let mut rows = [&[][..]; LANES];
        for (lane, output) in outputs.iter().enumerate() {
            rows[place(dtype, lane)] = output.weights.expect("checked").bytes.as_chunks().0;
        }
        return vectorized!(s, transpose(s, dtype, rows, panel.as_chunks_mut().0));
    }
    for (lane, output) in outputs.iter().enumerate() {
        output.weights.iter().for_each(|weights| pack_lane(dtype, weights, lane, panel));
    }
}

/// Takes a word of each row at a time, which is one input in f32 and otherwise two.
#[inline(always)]
fn transpose<S: Simd>(s: S, dtype: DType, rows: [&[[u8; 4]]; LANES], panel: &mut [[u32; LANES]]) {
    let rows = rows.map(|row| &row[..panel.len()]);
    let next = rows[LANES - 1].as_ptr_range().end.cast::<u8>();
    for (index, packed) in panel.iter_mut().enumerate() {
        // The rows are too short for the hardware to fetch ahead. The next sixteen follow them.
        s.prefetch(next.wrapping_add(index * size_of_val(packed)));
        let word = |row: usize| u32::from_le_bytes(rows[row][index]);
        if dtype == DType::F32 {
            *packed = from_fn(word);
            continue;
        }
        for pair in 0..HALF {
            let (low, high) = (word(2 * pair), word(2 * pair + 1));
            packed[pair] = low & 0xffff | high << 16;
            packed[HALF + pair] = low >> 16 | high & 0xffff_0000;
        }
    }
}

fn pack_lane(dtype: DType, weights: &Tensor, lane: usize, panel: &mut [u32]) {
    let place = place(dtype, lane);
    if dtype == DType::F32 {
        for (input, packed) in panel.as_chunks_mut::<LANES>().0.iter_mut().enumerate() {
            packed[place] = weights.get(input).to_bits();
        }
    } else {
        let panel: &mut [F16Lanes] = bytemuck::cast_slice_mut(panel);
        for (packed, &bytes) in panel.iter_mut().zip(weights.bytes.as_chunks().0) {
            packed[place] = u16::from_le_bytes(bytes);
        }
    }
}
