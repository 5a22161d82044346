//! Finds the floors of top-k and top-p, without sorting.
//!
//! Vector passes drop the tokens that cannot matter, and a radix search does the rest.

use std::array::from_fn;
use std::ops::Range;

use super::Distribution;
use super::mass::{ONE, Weights, mass};
use crate::simd::math::sum_lanes;
use crate::simd::{LANES, Lanes, Simd, vectorized};

const RADIX_BITS: u32 = 9;

/// Calls `visit` with the index of each value at or above `floor`, in order.
#[inline(always)]
pub(super) fn for_each_at_least<S: Simd>(
    s: S,
    values: &[Lanes],
    floor: f32,
    visit: impl FnMut(usize),
) {
    vectorized!(
        s,
        for_each_lane(
            values,
            #[inline(always)]
            |x| s.at_least(s.load(x), s.splat(floor)),
            visit
        )
    );
}

#[inline(always)]
fn for_each_within<S: Simd>(s: S, values: &[Lanes], band: Range<f32>, visit: impl FnMut(usize)) {
    vectorized!(s, {
        let (low, high) = (s.splat(band.start), s.splat(band.end));
        for_each_lane(
            values,
            #[inline(always)]
            |x| s.at_least(s.load(x), low) & !s.at_least(s.load(x), high),
            visit,
        );
    });
}

#[inline(always)]
fn for_each_lane(values: &[Lanes], chosen: impl Fn(&Lanes) -> u32, mut visit: impl FnMut(usize)) {
    // Four vectors to a word, since each word costs a branch that cannot be predicted.
    for (index, run) in values.chunks(4).enumerate() {
        let mut lanes = 0u64;
        for (vector, values) in run.iter().enumerate() {
            lanes |= u64::from(chosen(values)) << (vector * LANES);
        }
        while lanes != 0 {
            visit(index * 4 * LANES + lanes.trailing_zeros() as usize);
            lanes &= lanes - 1;
        }
    }
}

/// A narrow band of logits in which the weights, summed from the top in floats, reach `needed`.
fn guess_band<S: Simd>(s: S, of: &Distribution, weights: &Weights, needed: f32) -> Range<f32> {
    // In nats under the best token. The band's ends stay open until a cut falls outside it.
    let (mut near, mut width, mut band) = (0.0, 16.0, of.floor..f32::INFINITY);
    for _ in 0..3 {
        width /= 4.0;
        let cuts: [f32; 3] =
            from_fn(|cut| of.floor.max(of.max - (near + width * (cut + 1) as f32) / of.scale));
        let above = vectorized!(s, {
            let mut sums = [s.splat(0.0); 3];
            for (logits, weights) in of.logits.iter().zip(&weights.0) {
                for (sum, &cut) in sums.iter_mut().zip(&cuts) {
                    *sum =
                        s.add(*sum, s.zero_if_less(s.load(logits), s.splat(cut), s.load(weights)));
                }
            }
            from_fn::<_, 3, _>(|cut| sum_lanes(s.lanes(sums[cut])))
        });
        let short = above.iter().take_while(|&&sum| sum < needed).count();
        band.start = cuts.get(short).copied().unwrap_or(band.start);
        band.end = cuts[..short].last().copied().unwrap_or(band.end);
        near += width * short as f32;
    }
    band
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
        self.first_to_reach(k as u64).0
    }

    /// The least logit whose strictly likelier tokens hold under `top_p` of `total`, and the mass
    /// from there up.
    pub fn nucleus<S: Simd>(
        &mut self,
        s: S,
        of: &Distribution,
        weights: &Weights,
        (top_p, total): (f64, u64),
    ) -> (f32, u64) {
        let needed = (top_p * total as f64).ceil() as u64;
        let guess = guess_band(s, of, weights, (needed as f64 / ONE) as f32);
        let (logits, flat) = (of.logits.as_flattened(), weights.0.as_flattened());
        // Rounding may have spoiled the guess, which the exact sums show.
        for band in [guess, of.floor..f32::INFINITY] {
            let above = weights.total(s, &Distribution { floor: band.end, ..*of });
            self.candidates.clear();
            for_each_within(s, of.logits, band, |id| {
                self.candidates.push(Candidate::new(logits[id], mass(flat[id])));
            });
            let within: u64 = self.candidates.iter().map(|candidate| candidate.amount).sum();
            if above < needed && needed <= above + within {
                let (floor, reached) = self.first_to_reach(needed - above);
                return (floor, above + reached);
            }
        }
        unreachable!("the last band has all the mass")
    }

    /// Going down from the largest logit, the one at which the amounts add up to `needed`, and their
    /// sum with its ties.
    fn first_to_reach(&mut self, needed: u64) -> (f32, u64) {
        let mut passed = 0;
        loop {
            let keys = self.candidates.iter().map(|candidate| candidate.key);
            let (low, high) =
                keys.fold((i32::MAX, i32::MIN), |(l, h), key| (l.min(key), h.max(key)));
            if low == high {
                let ties: u64 = self.candidates.iter().map(|candidate| candidate.amount).sum();
                return (f32::from_bits(flip(low) as u32), passed + ties);
            }
            let shift = (high.abs_diff(low).ilog2() + 1).saturating_sub(RADIX_BITS);
            let bucket = |candidate: &Candidate| (high.abs_diff(candidate.key) >> shift) as usize;
            let mut sums = [0u64; 1 << RADIX_BITS];
            self.candidates
                .iter()
                .for_each(|candidate| sums[bucket(candidate)] += candidate.amount);
            let mut chosen = 0;
            while passed + sums[chosen] < needed {
                passed += sums[chosen];
                chosen += 1;
            }
            self.candidates.retain(|candidate| bucket(candidate) == chosen);
        }
    }
}
