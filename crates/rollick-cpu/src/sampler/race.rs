//! A draw as a race: each token has its own exponential time, divided by its weight, and the first wins.
//!
//! The distribution is the same as by inverting the cumulative mass. But a small change in the logits
//! seldom changes the winner, where it would move every boundary, so a drafter guesses right more often.
//! Teams of sixteen tokens race first, which takes far fewer random numbers.

use super::Distribution;
use super::mass::Weights;
use super::threshold::for_each_at_least;
use crate::simd::{LANES, Lanes, Simd, vectorized};

/// A team is one lane of this many vectors.
const TEAM: usize = 16;

/// The weights of the teams.
#[derive(Default)]
pub(super) struct Race(Vec<Lanes>);

/// The earliest time so far, and whose it is.
struct Leader(f64, usize);

impl Leader {
    /// `runner` picks a number of the SplitMix64 stream that starts at `seed`.
    #[inline(always)]
    fn challenge(&mut self, seed: u64, runner: usize, weight: f32) {
        let mut x = seed.wrapping_add((runner as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
        x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        let uniform = ((x ^ (x >> 31)) >> 11) as i64 as f64 / (1u64 << 53) as f64;
        // Its exponential is no smaller than it, so few runners need the logarithm.
        if uniform < self.0 * f64::from(weight) {
            let time = -libm::log1p(-uniform) / f64::from(weight);
            if time < self.0 {
                *self = Self(time, runner);
            }
        }
    }
}

impl Race {
    pub fn run<S: Simd>(&mut self, s: S, of: &Distribution, weights: &Weights, random: u64) -> u32 {
        self.0.resize(of.logits.len().div_ceil(TEAM), [0.0; LANES]);
        vectorized!(s, {
            let members = of.logits.chunks(TEAM).zip(weights.0.chunks(TEAM));
            for (team, (logits, weights)) in self.0.iter_mut().zip(members) {
                let mut sum = s.splat(0.0);
                for (logit, weight) in logits.iter().zip(weights) {
                    sum = s
                        .add(sum, s.zero_if_less(s.load(logit), s.splat(of.floor), s.load(weight)));
                }
                *team = s.lanes(sum);
            }
        });
        let (teams, mut team) = (self.0.as_flattened(), Leader(f64::MAX, 0));
        for_each_at_least(s, &self.0, f32::MIN_POSITIVE, |index| {
            team.challenge(random, index, teams[index])
        });

        // The members' numbers come after the teams' in the stream.
        let (logits, weights) = (of.logits.as_flattened(), weights.0.as_flattened());
        let (first, mut token) =
            (team.1 / LANES * TEAM * LANES + team.1 % LANES, Leader(f64::MAX, 0));
        for id in
            (first..logits.len()).step_by(LANES).take(TEAM).filter(|&id| logits[id] >= of.floor)
        {
            token.challenge(random, teams.len() + id, weights[id]);
        }
        (token.1 - teams.len()) as u32
    }
}
