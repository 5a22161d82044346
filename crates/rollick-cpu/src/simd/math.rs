//! Functions and reductions built from the lane operations.

use std::f32::consts::{FRAC_2_SQRT_PI, LOG2_E, SQRT_2};

use super::{LANES, Lanes, Simd};

/// Past this, `exp` saturates; below its negative it is zero, well before subnormals slow it down.
const EXP_LIMIT: f32 = 80.0;

/// Within one unit in the last place, and exactly 1 at 0. NaN stays NaN.
#[inline(always)]
pub(crate) fn exp<S: Simd>(s: S, x: S::V) -> S::V {
    // Adding it rounds to an integer, and leaves that plus the exponent's bias in the low bits.
    const ROUND: f32 = (3 << 22) as f32 + 127.0;
    // The high part has few bits, so its product with that integer is exact.
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;

    let x = s.min(s.splat(EXP_LIMIT), x);
    let rounded = s.mul_add(x, s.splat(LOG2_E), s.splat(ROUND));
    let n = s.sub(rounded, s.splat(ROUND));
    let r = s.mul_add(n, s.splat(-LN_2_LOW), s.mul_add(n, s.splat(-LN_2_HIGH), x));
    let mut series = s.splat(1.0 / 5040.0);
    for coefficient in [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
        series = s.mul_add(series, r, s.splat(coefficient));
    }
    s.zero_if_less(x, s.splat(-EXP_LIMIT), s.mul(series, s.low_bits_to_exponent(rounded)))
}

#[inline(always)]
pub(crate) fn silu<S: Simd>(s: S, x: S::V) -> S::V {
    s.div(x, s.add(s.splat(1.0), exp(s, s.sub(s.splat(0.0), x))))
}

#[inline(always)]
pub(crate) fn sigmoid<S: Simd>(s: S, x: S::V) -> S::V {
    s.div(s.splat(1.0), s.add(s.splat(1.0), exp(s, s.sub(s.splat(0.0), x))))
}

/// GELU by its tanh formula, with `(1 + tanh(y)) / 2` as `sigmoid(2 y)`.
#[inline(always)]
pub(crate) fn gelu_tanh<S: Simd>(s: S, x: S::V) -> S::V {
    const LINEAR: f32 = SQRT_2 * FRAC_2_SQRT_PI;
    let factor = s.mul_add(s.mul(x, x), s.splat(0.044715 * LINEAR), s.splat(LINEAR));
    s.mul(x, sigmoid(s, s.mul(x, factor)))
}

/// The first sixteen values, and zeros for any that are not there.
#[inline(always)]
pub(crate) fn load_some<S: Simd>(s: S, x: &[f32]) -> S::V {
    if let Some(whole) = x.first_chunk() {
        return s.load(whole);
    }
    let mut padded = [0.0; LANES];
    padded[..x.len()].copy_from_slice(x);
    s.load(&padded)
}

/// Stores as many lanes as `out` has room for.
#[inline(always)]
pub(crate) fn store_some<S: Simd>(s: S, x: S::V, out: &mut [f32]) {
    match out.first_chunk_mut() {
        Some(whole) => *whole = s.lanes(x),
        None => out.copy_from_slice(&s.lanes(x)[..out.len()]),
    }
}

/// Adds the lanes in a fixed tree.
#[inline(always)]
pub(crate) fn sum_lanes(mut x: Lanes) -> f32 {
    for width in [LANES / 2, LANES / 4, LANES / 8, 1] {
        for lane in 0..width {
            x[lane] += x[lane + width];
        }
    }
    x[0]
}

/// The largest value. Meaningless if there is a NaN.
#[inline(always)]
pub(crate) fn max<S: Simd>(s: S, x: &[Lanes]) -> f32 {
    let mut best = s.splat(f32::NEG_INFINITY);
    for x in x {
        best = s.max(best, s.load(x));
    }
    s.lanes(best).into_iter().fold(f32::NEG_INFINITY, |a, b| if a > b { a } else { b })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Isa;
    use crate::simd::with_simd;

    fn exp_on(isa: Isa, x: f32) -> f32 {
        with_simd!(isa, |s| s.lanes(exp(s, s.splat(x)))[0])
    }

    #[test]
    fn exp_is_within_one_ulp_and_the_same_on_every_instruction_set() {
        let all = Isa::all();
        for step in -80_000..80_000 {
            let x = step as f32 / 1000.0;
            let (got, exact) = (exp_on(Isa::PORTABLE, x), f64::from(x).exp());
            assert!((f64::from(got) - exact).abs() <= f64::from(got.next_up() - got), "exp({x})");
            assert!(all.iter().all(|&isa| exp_on(isa, x).to_bits() == got.to_bits()));
        }
    }

    #[test]
    fn exp_handles_the_ends() {
        for isa in Isa::all() {
            assert_eq!([0.0, -81.0, f32::NEG_INFINITY].map(|x| exp_on(isa, x)), [1.0, 0.0, 0.0]);
            assert!(exp_on(isa, f32::MAX).is_finite() && exp_on(isa, f32::NAN).is_nan());
        }
    }
}
