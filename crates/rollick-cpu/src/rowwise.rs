//! Norms, gates and rotations of one row.

use crate::simd::math::{load_some, sigmoid, silu, store_some, sum_lanes};
use crate::simd::{LANES, Simd};

#[inline(always)]
fn sum_of_squares<S: Simd>(s: S, x: &[f32]) -> f32 {
    let (vectors, rest) = x.as_chunks();
    let last = load_some(s, rest);
    let mut squares = s.mul(last, last);
    for x in vectors {
        squares = s.mul_add(s.load(x), s.load(x), squares);
    }
    sum_lanes(s.lanes(squares))
}

/// `x = x / rms(x) * weight`
#[inline(always)]
pub(crate) fn rms_norm<S: Simd>(s: S, x: &mut [f32], weight: &[f32], eps: f32) {
    let scale = (sum_of_squares(s, x) / x.len() as f32 + eps).sqrt().recip();
    x.iter_mut().zip(weight).for_each(|(x, weight)| *x = *x * scale * weight);
}

/// Scales `x` to `length`, or to less if it is close to zero.
#[inline(always)]
pub(crate) fn l2_norm<S: Simd>(s: S, x: &mut [f32], length: f32) {
    let scale = length / (sum_of_squares(s, x) + 1e-6).sqrt();
    x.iter_mut().for_each(|x| *x *= scale);
}

#[derive(Clone, Copy)]
pub(crate) enum Gate {
    Sigmoid,
    Silu,
}

/// `x *= kind(gates)`
#[inline(always)]
pub(crate) fn gate<S: Simd>(s: S, x: &mut [f32], kind: Gate, gates: &[f32]) {
    for (x, gates) in x.chunks_mut(LANES).zip(gates.chunks(LANES)) {
        let factor = match kind {
            Gate::Sigmoid => sigmoid(s, load_some(s, gates)),
            Gate::Silu => silu(s, load_some(s, gates)),
        };
        store_some(s, s.mul(load_some(s, x), factor), x);
    }
}

/// Rotates the start of a head by the cosines and then sines in `angles`.
#[inline(always)]
pub(crate) fn rotate(head: &mut [f32], angles: &[f32]) {
    let half = angles.len() / 2;
    let (first, second) = head[..angles.len()].split_at_mut(half);
    for ((x, y), (cos, sin)) in first.iter_mut().zip(second).zip(angles.iter().zip(&angles[half..]))
    {
        (*x, *y) = (*x * cos - *y * sin, *y * cos + *x * sin);
    }
}
