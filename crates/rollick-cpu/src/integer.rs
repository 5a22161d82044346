//! Rows of floats as 16-bit integers, and their products.
//!
//! Each row has one scale, which brings its L2 norm under the square root of 2^31. By Cauchy-Schwarz
//! no dot product of two rows then overflows an i32, whatever their length. Integer sums have no
//! order, so any tiling and any instruction set give the same bits.

use crate::simd::math::{load_some, max, sum_lanes};
use crate::simd::{LANES, Lanes, Simd, Words};
use crate::tile::{Ahead, Chain};

/// Keeps a scale finite. Smaller rows lose their precision.
pub(crate) const TINY: f32 = 1e-30;

/// The norm that a row of `len` values is brought to. Rounding adds up to a half to each value, and the
/// norm's own rounding far less than the 40 that are left over.
#[inline(always)]
pub(crate) fn norm_limit(len: usize) -> f32 {
    46_300.0 - 0.5 * (len as f32).sqrt()
}

/// The largest factor that keeps `x` within an i16 and its norm within `limit`. NaN unless `x` is
/// finite.
#[inline(always)]
pub(crate) fn factor<S: Simd>(s: S, x: &[f32], limit: f32) -> f32 {
    let ((vectors, rest), zero) = (x.as_chunks(), s.splat(0.0));
    let last = load_some(s, rest);
    let (mut high, mut low) = (last, last);
    for x in vectors {
        (high, low) = (s.max(high, s.load(x)), s.min(low, s.load(x)));
    }
    // Relative to the peak, no square overflows.
    let unit = max(s, &[s.lanes(s.max(high, s.sub(zero, low)))]).max(TINY).recip();
    let last = s.mul(last, s.splat(unit));
    let mut squares = s.mul(last, last);
    for x in vectors {
        let x = s.mul(s.load(x), s.splat(unit));
        squares = s.mul_add(x, x, squares);
    }
    let norm = sum_lanes(s.lanes(squares)).sqrt();
    if norm.is_nan() { norm } else { (limit / norm).min(i16::MAX.into()) * unit }
}

/// To the nearest, for a value that fits.
#[inline(always)]
pub(crate) fn round(x: f32) -> i16 {
    // Floats this large are integers, whose low bits are those of the sum.
    const SHIFT: f32 = (3 << 22) as f32;
    (x + SHIFT).to_bits() as i16
}

/// The words that [`quantize`] writes for `len` values.
pub(crate) fn row_words(len: usize) -> usize {
    len.div_ceil(2) + 1
}

/// Writes `x` in pairs, and then the scale that undoes the factor. No value is -32,768.
#[inline(always)]
pub(crate) fn quantize<S: Simd>(s: S, x: &[f32], out: &mut [f32]) {
    let factor = factor(s, x, norm_limit(x.len()));
    let (scale, pairs) = out[..row_words(x.len())].split_last_mut().expect("it has a scale");
    let (values, padding) = bytemuck::cast_slice_mut::<_, i16>(pairs).split_at_mut(x.len());
    values.iter_mut().zip(x).for_each(|(value, x)| *value = round(x * factor));
    padding.fill(0);
    // Its scale spoils such a row anyway, and the bits of a NaN could be -32,768.
    if factor.is_nan() {
        values.fill(0);
    }
    *scale = factor.recip();
}

/// `sums[r][p] += rows[r] . panels[p]`
#[inline(always)]
pub(crate) fn accumulate<
    S: Simd,
    const VNNI: bool,
    const R: usize,
    const P: usize,
    const STREAMS: usize,
>(
    s: S,
    sums: &mut [[S::I; P]; R],
    rows: [&[f32]; R],
    panels: [&[Words]; P],
    ahead: Ahead<STREAMS>,
) {
    let depth = panels[0].len();
    assert!(rows.iter().all(|row| row.len() >= depth) && panels.iter().all(|p| p.len() >= depth));
    for k in 0..depth {
        for stream in ahead.streams {
            s.prefetch(stream.wrapping_add(k.wrapping_mul(ahead.stride)));
        }
        for r in 0..R {
            for p in 0..P {
                // SAFETY: no row or panel is shorter than `depth`.
                let (input, weights) =
                    unsafe { (rows[r].get_unchecked(k), panels[p].get_unchecked(k)) };
                sums[r][p] = s.dot_pairs::<VNNI>(sums[r][p], input.to_bits() as i32, weights);
            }
        }
    }
}

/// Adds a row's dot products with a panel to `start`, as floats.
#[inline(always)]
pub(crate) fn add_scaled<S: Simd>(s: S, start: S::V, sums: S::I, panel: &Lanes, row: f32) -> S::V {
    s.mul_add(s.mul(s.to_floats(sums), s.load(panel)), s.splat(row), start)
}

/// Two inputs' weights for sixteen outputs.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(transparent)]
pub(crate) struct Pairs<const VNNI: bool>(Words);

impl<const VNNI: bool> Chain for Pairs<VNNI> {
    const HAS_SPARE_REGISTERS: bool = true;

    #[inline(always)]
    fn run<S: Simd, const R: usize, const P: usize, const STREAMS: usize>(
        s: S,
        start: impl FnOnce() -> [[S::V; P]; R],
        rows: [&[f32]; R],
        (panels, scales): ([&[Self]; P], &[Lanes]),
        ahead: Ahead<STREAMS>,
    ) -> [[S::V; P]; R] {
        let (mut sums, depth) = ([[s.load_words(&[0; LANES]); P]; R], panels[0].len());
        accumulate::<S, VNNI, R, P, STREAMS>(
            s,
            &mut sums,
            rows,
            panels.map(bytemuck::cast_slice),
            ahead,
        );
        let mut results = start();
        for r in 0..R {
            for p in 0..P {
                results[r][p] =
                    add_scaled(s, results[r][p], sums[r][p], &scales[p], rows[r][depth]);
            }
        }
        results
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Isa;
    use crate::simd::with_simd;

    fn integers(isa: Isa, x: &[f32]) -> (Vec<i64>, f32) {
        let mut out = vec![0.0; row_words(x.len())];
        with_simd!(isa, |s| quantize(s, x, &mut out));
        let scale = out.pop().unwrap();
        (bytemuck::cast_slice::<_, i16>(&out).iter().map(|&value| value.into()).collect(), scale)
    }

    /// A row's product with itself is the largest that it can have with any.
    #[test]
    fn no_row_overflows_its_own_square() {
        let mut rng = fastrand::Rng::with_seed(0);
        for len in [1, 2, 3, 17, 576, 8191, 65_536, 1 << 20] {
            let limit = norm_limit(len) / (len as f32).sqrt();
            // Equal values that all round up, with one more that takes the rest of the norm.
            let half = (limit - 0.52).floor() + 0.51;
            let mut worst = vec![half; len];
            worst[0] = (norm_limit(len).powi(2) - half * half * (len - 1) as f32).sqrt();
            let random = Vec::from_iter((0..len).map(|_| rng.f32() - 0.5));
            for row in [worst, random, vec![-1.0; len]] {
                for size in [1e-25, 1.0, 1e33] {
                    let row = Vec::from_iter(row.iter().map(|x| x * size));
                    let (values, scale) = integers(Isa::best(), &row);
                    let square: i64 = values.iter().map(|value| value * value).sum();
                    assert!((1 << 29..=i32::MAX.into()).contains(&square), "{len}: {square}");
                    let close = |(&value, x): (&i64, &f32)| (value as f32 - x / scale).abs() < 0.51;
                    assert!(values.iter().zip(&row).all(close));
                }
            }
        }
    }

    #[test]
    fn zeros_stay_zeros_and_a_value_that_is_not_finite_spoils_the_scale() {
        for isa in Isa::all() {
            let (values, scale) = integers(isa, &[0.0; 19]);
            assert!(values == [0; 20] && scale.is_finite());
            for (bad, place) in [(f32::NAN, 3), (f32::INFINITY, 18), (f32::NEG_INFINITY, 0)] {
                let mut row = [1.0; 19];
                row[place] = bad;
                assert!(integers(isa, &row).1.is_nan());
            }
        }
    }
}
