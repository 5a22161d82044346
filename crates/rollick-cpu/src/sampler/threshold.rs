//! Finds the floors of top-k and top-p, without sorting.
//!
//! One vector pass drops the tokens that cannot matter, and a radix search does the rest.

use super::Distribution;
use super::mass::{ONE, Weights, mass};
use crate::simd::{LANES, Lanes, Simd, vectorized};

const RADIX_BITS: u32 = 9;

/// Calls `visit` with the index of each value at or above `floor`, in order.
#[inline(always)]
pub(super) fn for_each_at_least<S: Simd>(
    s: S,
    values: &[Lanes],
    floor: f32,
    mut visit: impl FnMut(usize),
) {
    vectorized!(s, {
        for (vector, values) in values.iter().enumerate() {
            let mut lanes = s.at_least(s.load(values), s.splat(floor));
            while lanes != 0 {
                visit(vector * LANES + lanes.trailing_zeros() as usize);
                lanes &= lanes - 1;
            }
        }
    });
}

struct Candidate {
    key: i32,
    amount: u64,
}

/// Maps a float's bits to an integer of the same order, and back.
fn flip(bits: i32) -> i32 {
    bits ^ (bits >> 31) & i32::MAX
}

impl Candidate {
    #[inline(always)]
    fn new(logit: f32, amount: u64) -> Self {
        // Adding zero makes -0 and 0 one key, as they are one value.
        Self { key: flip((logit + 0.0).to_bits() as i32), amount }
    }
}

#[derive(Default)]
pub(super) struct Search {
    maxima: Vec<Lanes>,
    candidates: Vec<Candidate>,
}

impl Search {
    pub fn kth_largest<S: Simd>(&mut self, s: S, logits: &[Lanes], k: usize) -> f32 {
        // The maxima of k or more disjoint sets: at least k logits reach the least of them.
        self.maxima.clear();
        self.maxima.resize(k.div_ceil(LANES), [f32::NEG_INFINITY; LANES]);
        vectorized!(s, {
            for run in logits.chunks(self.maxima.len()) {
                for (best, logits) in self.maxima.iter_mut().zip(run) {
                    *best = s.lanes(s.max(s.load(best), s.load(logits)));
                }
            }
        });
        let bound = self.maxima.as_flattened().iter().copied().fold(f32::INFINITY, f32::min);
        self.candidates.clear();
        let all = logits.as_flattened();
        for_each_at_least(s, logits, bound, |id| self.candidates.push(Candidate::new(all[id], 1)));
        self.first_to_reach(k as u64)
    }

    /// The least logit whose strictly likelier tokens hold under `top_p` of the mass.
    pub fn nucleus<S: Simd>(
        &mut self,
        s: S,
        of: &Distribution,
        weights: &Weights,
        top_p: f64,
    ) -> f32 {
        let total = weights.total(s, of) as f64;
        let (logits, flat) = (of.logits.as_flattened(), weights.0.as_flattened());
        // All the tokens under this hold less than `1 - top_p`, even if rounding doubles each.
        let negligible = (0.49 * (1.0 - top_p) * total / ONE / logits.len() as f64) as f32;
        self.candidates.clear();
        for_each_at_least(s, &weights.0, negligible, |id| {
            if logits[id] >= of.floor {
                self.candidates.push(Candidate::new(logits[id], mass(flat[id])));
            }
        });
        self.first_to_reach((top_p * total).ceil() as u64)
    }

    /// Going down from the largest logit, the one at which the amounts add up to `needed`.
    fn first_to_reach(&mut self, mut needed: u64) -> f32 {
        loop {
            let keys = self.candidates.iter().map(|candidate| candidate.key);
            let (low, high) =
                keys.fold((i32::MAX, i32::MIN), |(l, h), key| (l.min(key), h.max(key)));
            if low == high {
                return f32::from_bits(flip(low) as u32);
            }
            let shift = (high.abs_diff(low).ilog2() + 1).saturating_sub(RADIX_BITS);
            let bucket = |candidate: &Candidate| (high.abs_diff(candidate.key) >> shift) as usize;
            let mut sums = [0u64; 1 << RADIX_BITS];
            self.candidates
                .iter()
                .for_each(|candidate| sums[bucket(candidate)] += candidate.amount);
            let mut chosen = 0;
            while sums[chosen] < needed {
                needed -= sums[chosen];
                chosen += 1;
            }
            self.candidates.retain(|candidate| bucket(candidate) == chosen);
        }
    }
}
