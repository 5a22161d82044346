//! Weights packed into panels.

use rollick_model::{DType, Linear, Tensor};

use crate::memory::{CpuError, Grid};
use crate::pool::Pool;
use crate::simd::{LANES, Lanes};
use crate::tile::F16Lanes;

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
    pub fn pack(linear: &Linear, pool: &mut Pool) -> Result<Self, CpuError> {
        let (dtype, inputs) = (linear.dtype(), linear.inputs());
        let mut outputs = linear.outputs(LANES);
        outputs.resize(outputs.len().next_multiple_of(2 * LANES), None);
        let (outputs, _) = outputs.as_chunks::<LANES>();
        let panel_words = inputs * LANES * dtype.size() / size_of::<u32>();
        let mut words = Grid::new("the weights", outputs.len(), panel_words)?;
        let split = words.split();
        pool.run(outputs.len(), |panel, _| {
            // SAFETY: each task has its own panel.
            let words = unsafe { split.row(panel) };
            for (lane, output) in outputs[panel].iter().enumerate() {
                output.iter().for_each(|(weights, _)| pack_lane(dtype, weights, lane, words));
            }
        });
        let biased = if linear.has_bias() { outputs } else { &[] };
        let bias =
            biased.iter().map(|panel| panel.map(|output| output.map_or(0.0, |(_, bias)| bias)));
        Ok(Self { dtype, inputs, panels: outputs.len(), words, bias: bias.collect() })
    }

    /// Copies the weights of one output: an embedding lookup.
    pub fn read_output(&self, output: usize, out: &mut [f32]) {
        let (words, lane) = (self.words.row(output / LANES), output % LANES);
        let stored =
            Tensor { dtype: self.dtype, rows: 1, columns: 0, bytes: bytemuck::cast_slice(words) };
        for (input, out) in out[..self.inputs].iter_mut().enumerate() {
            *out = stored.get(input * LANES + place(self.dtype, lane));
        }
    }
}

/// Where a lane lies among one input's sixteen stored values. See `Simd::load_bf16`.
fn place(dtype: DType, lane: usize) -> usize {
    if dtype == DType::Bf16 { lane % 8 * 2 + lane / 8 } else { lane }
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
