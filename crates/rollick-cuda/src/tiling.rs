//! How a product is cut into blocks. Only the slices touch its bits, and they follow from the
//! matrix's shape alone.

use crate::gpu::Launch;
use crate::layout::TILE;
use crate::matrix::Matrix;

pub(crate) const STAGE_INPUTS: usize = 64;
/// Slices bring a narrow matrix up to about this many blocks, which keep an H100's memory busy.
const WANTED_BLOCKS: usize = 128;
const MAX_SLICES: usize = 8;
/// A shorter slice would not fill the pipeline.
const MIN_SLICE_STAGES: usize = 4;
/// The size of `TileRow`.
pub(crate) const TILE_ROW_BYTES: usize = 20;
/// Slices get blocks of their own only where there are fewer tiles than multiprocessors.
pub(crate) const SLICE_BYTES_PER_MULTIPROCESSOR: usize = MAX_SLICES * MEDIUM.rows * TILE * 4;

/// One of the kernels of kernels/matmul.cu.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Tile {
    kernel: &'static str,
    threads: usize,
    pub rows: usize,
    stages: usize,
}

const THIN: Tile = Tile { kernel: "matmul_16", threads: 128, rows: 16, stages: 4 };
const MEDIUM: Tile = Tile { kernel: "matmul_64", threads: 256, rows: 64, stages: 4 };
const WIDE: Tile = Tile { kernel: "matmul_128", threads: 256, rows: 128, stages: 3 };
const WIDE_SLICED: Tile = Tile { kernel: "matmul_128_sliced", ..WIDE };

#[derive(Clone, Copy, Debug)]
pub(crate) struct Tiling {
    pub tile: Tile,
    /// Runs of rows, each of which has a block for every tile of outputs.
    pub groups: usize,
    pub slice_stages: usize,
    pub blocks_per_tile: usize,
}

impl Tiling {
    /// The largest tile that the rows can use and that still gives most multiprocessors a block.
    pub fn dense(matrix: &Matrix, rows: usize, multiprocessors: usize) -> Self {
        let (across, stages) = (matrix.outputs / TILE, matrix.inputs / STAGE_INPUTS);
        let most = (stages / MIN_SLICE_STAGES).clamp(1, MAX_SLICES);
        let slice_stages = stages.div_ceil(WANTED_BLOCKS.div_ceil(across).min(most));
        let slices = stages.div_ceil(slice_stages);

        let busy = |tile: Tile| 8 * rows.div_ceil(tile.rows) * across >= 7 * multiprocessors;
        let tile = match rows {
            ..=16 => THIN,
            65.. if busy(WIDE) && slices == 1 => WIDE,
            65.. if busy(WIDE) => WIDE_SLICED,
            _ => MEDIUM,
        };
        let blocks_per_tile = if busy(tile) { 1 } else { slices };
        Self { tile, groups: rows.div_ceil(tile.rows), slice_stages, blocks_per_tile }
    }

    /// For `choices` of `experts`, however they fall. Each has its own blocks, so there is one slice.
    pub fn routed(choices: usize, experts: usize) -> Self {
        let tile = match choices / experts {
            ..=12 => THIN,
            13..=96 => MEDIUM,
            _ => WIDE,
        };
        let groups = choices.min(choices / tile.rows + experts);
        Self { tile, groups, slice_stages: 1 << 24, blocks_per_tile: 1 }
    }

    pub fn launch(&self, matrix: &Matrix) -> Launch {
        let Tile { kernel, threads, rows, stages } = self.tile;
        let shared_bytes = stages * (rows + TILE) * STAGE_INPUTS * 2 + rows * TILE_ROW_BYTES;
        let grid = [self.groups, matrix.outputs / TILE * self.blocks_per_tile];
        Launch::new(kernel, grid, threads, shared_bytes)
    }
}

#[cfg(test)]
mod tests;
