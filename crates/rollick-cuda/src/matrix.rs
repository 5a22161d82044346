//! Weights in bf16 fragments.

use half::bf16;
use rollick_model::{DType, Linear, Neuron, Tensor};

use crate::CudaError;
use crate::gpu::DevicePtr;
use crate::layout::padded;
use crate::weights::{PIECE_BYTES, Storage};

/// A gate and its values alternate in runs of this many outputs, so a fragment has both.
pub(crate) const GATE_RUN: usize = 8;

#[derive(Clone, Copy)]
pub(crate) struct Matrix {
    pub weights: DevicePtr,
    /// Null if there is none.
    pub bias: DevicePtr,
    /// Both padded.
    pub inputs: usize,
    pub outputs: usize,
}

impl Matrix {
    /// `take` gives a place to so many bytes.
    pub fn new(linear: &Linear, take: impl Fn(usize) -> DevicePtr) -> Self {
        let (inputs, outputs) = (padded(linear.inputs), padded(linear.outputs(GATE_RUN).len()));
        let weights = take(2 * outputs * inputs);
        Self { weights, bias: if linear.has_bias { take(4 * outputs) } else { 0 }, inputs, outputs }
    }

    pub fn moved_by(self, bytes: DevicePtr) -> Self {
        let bias = if self.bias == 0 { 0 } else { self.bias + bytes };
        Self { weights: self.weights + bytes, bias, ..self }
    }

    pub fn write(
        &self,
        linear: &Linear,
        threads: usize,
        storage: &mut Storage,
    ) -> Result<(), CudaError> {
        if linear.is_untouched() {
            return Ok(());
        }
        let (inputs, mut outputs) = (self.inputs, linear.outputs(GATE_RUN));
        outputs.resize(self.outputs, Neuron::default());
        let piece_outputs = padded(PIECE_BYTES / (2 * inputs));
        for (index, piece) in outputs.chunks(piece_outputs).enumerate() {
            if piece.iter().all(|output| output.weights.is_none()) {
                continue;
            }
            let start = self.weights + (2 * index * piece_outputs * inputs) as u64;
            let mut packed = vec![[0u16; 2]; piece.len() * inputs / 2];
            if !linear.is_whole() {
                // A fragment may mix new outputs with kept ones.
                storage.read(start, bytemuck::cast_slice_mut(&mut packed))?;
            }
            let share = piece.len().div_ceil(threads).next_multiple_of(128);
            std::thread::scope(|scope| {
                for (rows, packed) in piece.chunks(share).zip(packed.chunks_mut(share * inputs / 2))
                {
                    scope.spawn(move || {
                        for (output, Neuron { weights, .. }) in rows.iter().enumerate() {
                            let fragments = &mut packed[output / 16 * 8 * inputs..];
                            weights.iter().for_each(|row| pack_row(row, output % 16, fragments));
                        }
                    });
                }
            });
            storage.write(start, bytemuck::cast_slice(&packed))?;
        }
        if outputs.iter().any(|output| output.bias.is_some()) {
            let mut biases = vec![0f32; self.outputs];
            storage.read(self.bias, bytemuck::cast_slice_mut(&mut biases))?;
            for (bias, output) in biases.iter_mut().zip(&outputs) {
                *bias = output.bias.unwrap_or(*bias);
            }
            storage.write(self.bias, bytemuck::cast_slice(&biases))?;
        }
        Ok(())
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
