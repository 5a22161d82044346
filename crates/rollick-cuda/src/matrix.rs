//! Weights in bf16 fragments, and the choice of a tile for their product.

use half::bf16;
use rollick_model::{DType, Linear, Tensor};

use crate::CudaError;
use crate::buffers::Allocator;
use crate::gpu::{DevicePtr, Launch};
use crate::layout::padded;

/// Weights are packed and uploaded in pieces of about this size.
const PIECE_BYTES: usize = 16 << 20;

pub(crate) struct Matrix {
    pub weights: DevicePtr,
    /// Null if there is none.
    pub bias: DevicePtr,
    /// Both padded.
    pub inputs: usize,
    pub outputs: usize,
}

impl Matrix {
    pub fn upload(
        linear: &Linear,
        threads: usize,
        memory: &mut Allocator,
    ) -> Result<Self, CudaError> {
        let inputs = padded(linear.inputs());
        let mut outputs = linear.outputs(8);
        outputs.resize(padded(outputs.len()), None);
        let weights = memory.alloc("the weights", 2 * outputs.len() * inputs)?;

        let piece_outputs = padded(PIECE_BYTES / (2 * inputs));
        for (index, piece) in outputs.chunks(piece_outputs).enumerate() {
            let mut packed = vec![[0u16; 2]; piece.len() * inputs / 2];
            let share = piece.len().div_ceil(threads).next_multiple_of(128);
            std::thread::scope(|scope| {
                for (rows, packed) in piece.chunks(share).zip(packed.chunks_mut(share * inputs / 2))
                {
                    scope.spawn(move || {
                        for (output, row) in rows.iter().enumerate() {
                            let fragments = &mut packed[output / 16 * 8 * inputs..];
                            row.iter().for_each(|(row, _)| pack_row(row, output % 16, fragments));
                        }
                    });
                }
            });
            let offset = 2 * index * piece_outputs * inputs;
            memory.gpu.upload(weights + offset as u64, bytemuck::cast_slice(&packed))?;
        }
        let bias: Vec<f32> =
            outputs.iter().map(|output| output.map_or(0.0, |(_, bias)| bias)).collect();
        let bias = if linear.has_bias() { memory.filled("the weights", &bias)? } else { 0 };
        Ok(Self { weights, bias, inputs, outputs: outputs.len() })
    }

    /// The largest tile that the rows can use and that still gives most multiprocessors a block.
    pub fn launch(&self, rows: usize, multiprocessors: usize) -> Launch {
        let grid = |tile: &Tile| [rows.div_ceil(tile.rows), self.outputs / tile.outputs];
        let busy = |tile: &Tile| 8 * grid(tile).iter().product::<usize>() >= 7 * multiprocessors;
        let [thin, narrow, medium, wide] = &TILES;
        let tile = match rows {
            ..=16 => thin,
            65.. if busy(wide) => wide,
            _ if busy(medium) => medium,
            _ => narrow,
        };
        let shared_bytes = tile.stages * (tile.rows + tile.outputs) * tile.inputs * 2;
        Launch::new(tile.kernel, grid(tile), tile.threads, shared_bytes)
    }
}

/// Spreads one output's weights, two at a time, over a run of fragments. See `fragment_index`.
fn pack_row(row: &Tensor, output: usize, fragments: &mut [[u16; 2]]) {
    let first = output % 8 * 16 + output / 8 * 2;
    let mut put = |input: usize, bits: u16| {
        fragments[input / 16 * 128 + first + input % 8 / 2 * 4 + input % 16 / 8][input % 2] = bits;
    };
    if row.dtype == DType::Bf16 {
        let stored = row.bytes.as_chunks().0.iter();
        stored.enumerate().for_each(|(input, &bytes)| put(input, u16::from_le_bytes(bytes)));
    } else {
        (0..row.columns).for_each(|input| put(input, bf16::from_f32(row.get(input)).to_bits()));
    }
}

/// What one block of a product holds at a time.
struct Tile {
    kernel: &'static str,
    threads: usize,
    rows: usize,
    outputs: usize,
    inputs: usize,
    stages: usize,
}

const TILES: [Tile; 4] = [
    Tile { kernel: "matmul_16x32", threads: 64, rows: 16, outputs: 32, inputs: 128, stages: 6 },
    Tile { kernel: "matmul_64x32", threads: 128, rows: 64, outputs: 32, inputs: 64, stages: 7 },
    Tile { kernel: "matmul_64x64", threads: 128, rows: 64, outputs: 64, inputs: 64, stages: 5 },
    Tile { kernel: "matmul_128x128", threads: 256, rows: 128, outputs: 128, inputs: 64, stages: 3 },
];

#[cfg(test)]
mod tests;
