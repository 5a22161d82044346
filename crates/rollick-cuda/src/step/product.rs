//! The launches of one product.

use rollick_model::{Activation, LinearId};

use super::Step;
use crate::gpu::{DevicePtr, Launch};
use crate::layout::{Lora, MatmulParams, Operand, ReduceParams, Rope, Stream, padded};
use crate::tiling::{TILE_ROW_BYTES, Tiling};

/// Blocks that share the rank of 16 rows' adapters.
const RANK_BLOCKS: usize = 8;
/// The size of `ReduceScratch`.
const REDUCE_SCRATCH_BYTES: usize = 8 * 8 * 32 * 4 + 16 * TILE_ROW_BYTES;

/// What a product does with its results.
pub(super) enum Epilogue {
    Store(DevicePtr),
    Add(Stream),
    Rotate(Rope),
    Gate(Activation, DevicePtr),
}

impl Epilogue {
    fn params(self, outputs: usize) -> MatmulParams {
        let base = MatmulParams::default();
        match self {
            Self::Store(out) => MatmulParams { mode: 0, out, out_stride: outputs as u32, ..base },
            Self::Add(stream) => MatmulParams { mode: 1, stream, ..base },
            Self::Rotate(rope) => MatmulParams { mode: 2, rope, ..base },
            Self::Gate(activation, out) => {
                let mode = match activation {
                    Activation::Silu => 3,
                    Activation::GeluTanh => 4,
                };
                MatmulParams { mode, out, out_stride: padded(outputs / 2) as u32, ..base }
            }
        }
    }
}

impl Step<'_> {
    pub(super) fn multiply(&mut self, matrix: LinearId, input: Operand, epilogue: Epilogue) {
        let rows = input.count as usize;
        let tiling = Tiling::dense(&self.weights[matrix].1, rows, self.multiprocessors);
        self.multiply_tiled([matrix; 2], tiling, input, epilogue);
    }

    /// `matrices` are those of the first two experts: the rest follow at the same distance.
    pub(super) fn multiply_tiled(
        &mut self,
        matrices: [LinearId; 2],
        tiling: Tiling,
        input: Operand,
        epilogue: Epilogue,
    ) {
        let ([(linear, matrix), (_, second)], buffers) =
            (matrices.map(|id| self.weights[id]), self.buffers);
        let operand =
            Operand { inputs: matrix.inputs as u32, tile_rows: tiling.tile.rows as u32, ..input };
        let mut lora = Lora::default();
        if self.extent.has_adapters {
            let (adapters, stride) = (buffers.plan.adapters, (buffers.reduced_width / 2) as u32);
            lora = Lora { adapters, reduced: buffers.reduced, stride, linear };
            let strips = tiling.groups * tiling.tile.rows / 16;
            let grid = [strips, RANK_BLOCKS.min(buffers.reduced_width / 16)];
            let launch = Launch::new("lora_reduce", grid, 256, REDUCE_SCRATCH_BYTES);
            self.run(launch, ReduceParams { operand, lora });
        }
        let params = MatmulParams {
            operand,
            lora,
            weights: matrix.weights,
            bias: matrix.bias,
            partials: buffers.slices,
            arrival_counts: buffers.arrival_counts,
            expert_bytes: second.weights - matrix.weights,
            slice_stages: tiling.slice_stages as u32,
            blocks_per_tile: tiling.blocks_per_tile as u32,
            ..epilogue.params(matrix.outputs)
        };
        self.run(tiling.launch(&matrix), params);
    }
}
