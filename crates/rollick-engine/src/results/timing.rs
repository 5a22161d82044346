//! When a sample began and got its tokens, for an [`Observer`].

use std::time::Instant;

use rollick_core::FinishReason;

use crate::{Observer, SampleReport};

pub(super) struct Timing {
    arrived: Instant,
    admitted: Instant,
    /// When its first and its latest token came.
    token_times: Option<(Instant, Instant)>,
    tokens: usize,
}

impl Timing {
    /// Of a sample that begins to run now.
    pub fn new(arrived: Instant) -> Self {
        Self { arrived, admitted: Instant::now(), token_times: None, tokens: 0 }
    }

    pub fn token(&mut self, observer: Option<&dyn Observer>) {
        let now = Instant::now();
        match (observer, self.token_times) {
            (Some(observer), None) => observer.first_token(now - self.arrived),
            (Some(observer), Some((_, latest))) => observer.next_token(now - latest),
            (None, _) => {}
        }
        self.token_times.get_or_insert((now, now)).1 = now;
        self.tokens += 1;
    }

    pub fn report(self, finish_reason: Option<FinishReason>, prompt_tokens: usize) -> SampleReport {
        let now = Instant::now();
        let first_token = self.token_times.map_or(now, |times| times.0);
        SampleReport {
            finish_reason,
            prompt_tokens,
            generated_tokens: self.tokens,
            queue: self.admitted - self.arrived,
            prefill: first_token - self.admitted,
            decode: now - first_token,
        }
    }
}
