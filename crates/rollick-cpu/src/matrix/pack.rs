//! From sixteen rows of weights to one panel.

use std::array::from_fn;

use half::f16;
use rollick_model::{DType, Neuron, Tensor};

use crate::integer;
use crate::simd::{LANES, Lanes, Simd, vectorized};
use crate::tile::F16Lanes;

const HALF: usize = LANES / 2;

/// Turns a panel's rows into pairs of integers, which are then packed as if each were one f32.
pub(super) struct Rounder {
    floats: Vec<f32>,
    rows: Vec<f32>,
}

impl Rounder {
    pub(super) fn new(inputs: usize) -> Self {
        Self { floats: vec![0.0; inputs], rows: vec![0.0; LANES * integer::row_words(inputs)] }
    }

    pub(super) fn round<S: Simd>(
        &mut self,
        s: S,
        outputs: &[Neuron; LANES],
        scales: &mut Lanes,
    ) -> [Neuron<'_>; LANES] {
        let Self { floats, rows } = self;
        let (mut rows, mut rounded) =
            (rows.chunks_mut(integer::row_words(floats.len())), [Neuron::default(); LANES]);
        for (lane, row) in rows.by_ref().enumerate() {
            let Some(Tensor { dtype, bytes, .. }) = outputs[lane].weights else { continue };
            vectorized!(s, {
                let (short, long) = (bytes.as_chunks().0.iter(), bytes.as_chunks().0.iter());
                let out = floats.iter_mut();
                match dtype {
                    DType::F32 => out.zip(long).for_each(|(x, &b)| *x = f32::from_le_bytes(b)),
                    DType::F16 => {
                        out.zip(short).for_each(|(x, &b)| *x = f16::from_le_bytes(b).to_f32_const())
                    }
                    DType::Bf16 => out.zip(short).for_each(|(x, &b)| {
                        *x = f32::from_bits(u32::from(u16::from_le_bytes(b)) << 16)
                    }),
                }
                integer::quantize(s, floats, row);
            });
            let (scale, pairs) = row.split_last().expect("it has a scale");
            let (columns, bytes) = (pairs.len(), bytemuck::cast_slice(pairs));
            (scales[lane], rounded[lane].weights) =
                (*scale, Some(Tensor { dtype: DType::F32, rows: 1, columns, bytes }));
        }
        rounded
    }
}

/// Where a lane lies among one input's sixteen stored values. See `Simd::load_bf16`.
pub(super) fn place(dtype: DType, lane: usize) -> usize {
    if dtype == DType::Bf16 { lane % HALF * 2 + lane / HALF } else { lane }
}

pub(super) fn pack_panel<S: Simd>(
    s: S,
    dtype: DType,
    outputs: &[Neuron; LANES],
    panel: &mut [u32],
) {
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
