//! Norms and rotations of one row.

use crate::simd::math::sum_lanes;
use crate::simd::{LANES, Simd};

/// `x = x / rms(x) * weight`
#[inline(always)]
pub(crate) fn rms_norm<S: Simd>(s: S, x: &mut [f32], weight: &[f32], eps: f32) {
    let (vectors, rest) = x.as_chunks();
    let mut last = [0.0; LANES];
    last[..rest.len()].copy_from_slice(rest);
    let mut squares = s.mul(s.load(&last), s.load(&last));
    for x in vectors {
        squares = s.mul_add(s.load(x), s.load(x), squares);
    }
    let scale = (sum_lanes(s.lanes(squares)) / x.len() as f32 + eps).sqrt().recip();
    x.iter_mut().zip(weight).for_each(|(x, weight)| *x = *x * scale * weight);
}

/// Rotates a head by the cosines and then sines in `angles`.
#[inline(always)]
pub(crate) fn rotate(head: &mut [f32], angles: &[f32]) {
    let half = head.len() / 2;
    let (first, second) = head.split_at_mut(half);
    for ((x, y), (cos, sin)) in first.iter_mut().zip(second).zip(angles.iter().zip(&angles[half..]))
    {
        (*x, *y) = (*x * cos - *y * sin, *y * cos + *x * sin);
    }
}
