//! Probability mass in fixed point, whose sums are exact in any order.

use super::Distribution;
use crate::simd::math::{exp, sum_lanes};
use crate::simd::{LANES, Lanes, Simd, vectorized};

/// The mass of the likeliest token. The largest vocabulary, 2^20, sums to at most 2^60.
pub(super) const ONE: f64 = (1u64 << 40) as f64;

/// `weight * ONE`, rounded, for a weight in [0, 1].
#[inline(always)]
pub(super) fn mass(weight: f32) -> u64 {
    // The spacing of doubles above this one is 1 / ONE.
    const BASE: f64 = (1u64 << 52) as f64 / ONE;
    (BASE + f64::from(weight)).to_bits().wrapping_sub(BASE.to_bits())
}

#[inline(always)]
fn mass_above(logits: &[f32], weights: &[f32], floor: f32) -> u64 {
    let kept =
        logits.iter().zip(weights).map(|(&x, &weight)| if x >= floor { weight } else { 0.0 });
    kept.fold(0, |sum, weight| sum.wrapping_add(mass(weight)))
}

/// Each token's probability, relative to the likeliest and before any floor.
#[derive(Default)]
pub(super) struct Weights(pub Vec<Lanes>);

impl Weights {
    pub fn fill<S: Simd>(&mut self, s: S, of: &Distribution) {
        self.0.resize(of.logits.len(), [0.0; LANES]);
        vectorized!(s, {
            let (max, scale) = (s.splat(of.max), s.splat(of.scale));
            for (weight, logit) in self.0.iter_mut().zip(of.logits) {
                *weight = s.lanes(exp(s, s.mul(s.sub(s.load(logit), max), scale)));
            }
        });
    }

    pub fn total<S: Simd>(&self, s: S, of: &Distribution) -> u64 {
        vectorized!(s, mass_above(of.logits.as_flattened(), self.0.as_flattened(), of.floor))
    }

    /// The sum of each weight times its negated logarithm, which gives the entropy.
    pub fn shortfall<S: Simd>(&self, s: S, of: &Distribution) -> f64 {
        // Runs this short lose little in f32.
        const RUN: usize = 32;
        let mut total = 0.0;
        vectorized!(s, {
            let (max, scale, floor) = (s.splat(of.max), s.splat(of.scale), s.splat(of.floor));
            for (logits, weights) in of.logits.chunks(RUN).zip(self.0.chunks(RUN)) {
                let mut sum = s.splat(0.0);
                for (logit, weight) in logits.iter().zip(weights) {
                    // Finite, since a masked logit's weight of zero must cancel it.
                    let gap = s.min(s.splat(f32::MAX), s.mul(s.sub(max, s.load(logit)), scale));
                    sum = s.mul_add(s.zero_if_less(s.load(logit), floor, s.load(weight)), gap, sum);
                }
                total += f64::from(sum_lanes(s.lanes(sum)));
            }
        });
        total
    }

    /// The token that covers `point`, which is below the total, when masses are laid end to end.
    pub fn find<S: Simd>(&self, s: S, of: &Distribution, mut point: u64) -> u32 {
        let (logits, weights) = (of.logits.as_flattened(), self.0.as_flattened());
        let mut id = 0;
        vectorized!(s, {
            for run in [256, 1] {
                for (logits, weights) in logits[id..].chunks(run).zip(weights[id..].chunks(run)) {
                    let Some(rest) = point.checked_sub(mass_above(logits, weights, of.floor))
                    else {
                        break;
                    };
                    (point, id) = (rest, id + run);
                }
            }
        });
        id as u32
    }
}
