//! What an engine has sampled since its start, and where its time went.

use std::collections::BTreeMap;
use std::time::Duration;

/// The samples that ended by themselves. Aborted and failed ones are left out, and so are requests
/// that only score a prompt.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct SampleTotals {
    /// How many samples had each length, in tokens.
    pub lengths: BTreeMap<u32, u64>,
    pub samples: u64,
    pub tokens: u64,
    /// Those that reached their token limit.
    pub cut: u64,
    /// Those with the very tokens of an earlier sample of their group.
    pub duplicates: u64,
    pub logprob_sum: f64,
}

impl SampleTotals {
    /// Counts a sample, but not whether it is a duplicate.
    pub fn add(&mut self, length: u32, logprob_sum: f64, cut: bool) {
        *self.lengths.entry(length).or_default() += 1;
        self.samples += 1;
        self.tokens += u64::from(length);
        self.cut += u64::from(cut);
        self.logprob_sum += logprob_sum;
    }

    /// The least length that `percent` of the samples do not exceed. Zero if there are none.
    pub fn length_percentile(&self, percent: u64) -> u32 {
        let (rank, mut seen) = ((self.samples * percent).div_ceil(100), 0);
        let reached = self.lengths.iter().find(|&(_, count)| {
            seen += count;
            seen >= rank
        });
        reached.map_or(0, |(&length, _)| length)
    }
}

/// The time of the engine's steps, in parts that do not overlap. A step that did several kinds of
/// work is divided by its rows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct TimeSpent {
    pub prefill: Duration,
    pub decode: Duration,
    /// Computing again what a sample lost when it was preempted, or to a pause or a sleep.
    pub preemption: Duration,
    /// Decoding the last few samples: none waits, and the batch is down to an eighth of the largest
    /// since the engine was last idle.
    pub tail: Duration,
}

impl TimeSpent {
    pub fn total(&self) -> Duration {
        self.prefill + self.decode + self.preemption + self.tail
    }
}
