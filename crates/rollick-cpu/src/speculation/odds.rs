//! How likely a draft is to be the token that is drawn, learned from the drafts so far.

use rollick_core::Guess;

use crate::Precision;

/// Lookups are told apart by the length of their match, and the copy's tokens by their logprobs.
const MATCHES: [usize; 7] = [1, 2, 3, 4, 6, 9, 15];
const LOGPROBS: [f32; 7] = [-6.0, -4.0, -2.5, -1.5, -0.8, -0.3, -0.05];
const KINDS: usize = 16;

const LOOKUP_PRIOR: [f64; 8] = [0.15, 0.3, 0.45, 0.55, 0.65, 0.72, 0.8, 0.9];
/// By the kind of draw, which the precision decides.
const INVERSE_PRIOR: [f64; 8] = [0.05, 0.15, 0.3, 0.5, 0.65, 0.8, 0.92, 0.98];
const RACE_PRIOR: [f64; 8] = [0.6, 0.6, 0.62, 0.68, 0.75, 0.85, 0.94, 0.98];

/// How many drafts an estimate remembers, and how many the prior counts as.
const MEMORY: f64 = 100.0;
const PRIOR_WEIGHT: f64 = 6.0;

/// Drafts of one kind have the same odds.
#[derive(Clone, Copy)]
pub(super) struct Kind(usize);

impl Kind {
    pub fn of_lookup(guess: Guess) -> Self {
        Self(MATCHES.partition_point(|&most| most < guess.matched))
    }

    pub fn of_copy(logprob: f32) -> Self {
        Self(KINDS / 2 + LOGPROBS.partition_point(|&most| most < logprob))
    }
}

pub(super) struct Odds {
    priors: [f64; KINDS],
    /// Right drafts, and all.
    counts: [[f64; 2]; KINDS],
}

impl Odds {
    pub fn new(precision: Precision) -> Self {
        let of_copy = if precision == Precision::Fast { RACE_PRIOR } else { INVERSE_PRIOR };
        let priors = [LOOKUP_PRIOR, of_copy].as_flattened().try_into().expect("one for each kind");
        Self { priors, counts: [[0.0; 2]; KINDS] }
    }

    pub fn of(&self, Kind(kind): Kind) -> f64 {
        let [right, all] = self.counts[kind];
        (right + PRIOR_WEIGHT * self.priors[kind]) / (all + PRIOR_WEIGHT)
    }

    pub fn learn(&mut self, Kind(kind): Kind, right: bool) {
        for (count, news) in self.counts[kind].iter_mut().zip([right, true]) {
            *count += f64::from(news) - *count / MEMORY;
        }
    }

    /// Drifts back to the priors, so that a source which is no longer tried gets another chance.
    pub fn age(&mut self) {
        self.counts.as_flattened_mut().iter_mut().for_each(|count| *count *= 0.999);
    }
}
