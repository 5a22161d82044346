//! Timings, for metrics.

use std::time::Duration;

use rollick_core::FinishReason;

/// Hears of every sample, also those whose caller has left. It runs on the engine's thread, so it
/// must be quick.
pub trait Observer: Send + Sync {
    /// The time from a request's arrival to a sample's first token.
    fn first_token(&self, wait: Duration);
    /// The time since the sample's previous token.
    fn next_token(&self, gap: Duration);
    /// Once for each sample, however it ended.
    fn finish(&self, report: &SampleReport);
}

/// A sample's life. A stage that it never reached took no time.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SampleReport {
    /// `None` if it failed.
    pub finish_reason: Option<FinishReason>,
    pub prompt_tokens: usize,
    pub generated_tokens: usize,
    pub queue: Duration,
    /// From its first step to its first token.
    pub prefill: Duration,
    pub decode: Duration,
}
