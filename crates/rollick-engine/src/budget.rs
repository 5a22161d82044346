//! Counts the memory of results that their callers do not have yet.
//!
//! Each of `n`, the length and the lists of a token has a limit, but their product needs one too.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use rollick_core::{Logprob, LogprobsMode, Token, TokenDetails, ValidRequest};

use crate::EngineError;

const MAX_REQUEST_BYTES: usize = 1 << 30;
/// A request that holds less goes on even when the engine's budget is spent.
const SMALL_BYTES: usize = 1 << 20;

/// That of all requests together.
#[derive(Debug)]
pub(crate) struct Budget {
    used: AtomicUsize,
    most: AtomicUsize,
}

impl Budget {
    pub fn unlimited() -> Arc<Self> {
        Arc::new(Self { used: 0.into(), most: usize::MAX.into() })
    }

    pub fn limit(&self, bytes: usize) {
        self.most.store(bytes, Relaxed);
    }

    /// The first charge of a new request.
    pub fn open(self: &Arc<Self>, bytes: usize) -> Charge {
        let mut charge = Charge { budget: self.clone(), request: Arc::default(), bytes: 0 };
        charge.count(bytes);
        charge
    }
}

/// Some bytes of one request's results. They count until this is dropped.
#[derive(Debug)]
pub struct Charge {
    budget: Arc<Budget>,
    /// The sum of the request's charges.
    request: Arc<AtomicUsize>,
    bytes: usize,
}

impl Charge {
    /// Fails if that passes a limit. The bytes count either way.
    pub(crate) fn add(&mut self, bytes: usize) -> Result<(), EngineError> {
        self.count(bytes);
        let is_spent = self.budget.used.load(Relaxed) > self.budget.most.load(Relaxed);
        match self.request.load(Relaxed) {
            own if own > MAX_REQUEST_BYTES => Err(EngineError::TooLarge),
            SMALL_BYTES.. if is_spent => Err(EngineError::Crowded),
            _ => Ok(()),
        }
    }

    /// Hands on some of its bytes, with the results that they stand for.
    pub(crate) fn split(&mut self, bytes: usize) -> Self {
        self.bytes -= bytes;
        Self { budget: self.budget.clone(), request: self.request.clone(), bytes }
    }

    fn count(&mut self, bytes: usize) {
        self.bytes += bytes;
        self.request.fetch_add(bytes, Relaxed);
        self.budget.used.fetch_add(bytes, Relaxed);
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.request.fetch_sub(self.bytes, Relaxed);
        self.budget.used.fetch_sub(self.bytes, Relaxed);
    }
}

pub(crate) fn bytes_of(token: &Token, details: Option<&TokenDetails>) -> usize {
    let details = details.map_or(0, |own| size_of_val(own) + size_of_val(&*own.token_id_logprobs));
    size_of_val(token) + size_of_val(&*token.top) + size_of_val(&*token.mask) + details
}

/// Refuses a request whose samples cannot end before their results pass the limit.
pub(crate) fn check_whole(request: &ValidRequest, vocab_size: usize) -> Result<(), EngineError> {
    let selection = &request.selection;
    let may_stop = !selection.stop_ids.is_empty() || !request.stop.is_empty();
    let tokens = if may_stop { selection.min_tokens } else { u32::MAX }.min(selection.max_tokens);
    // Truncation may shorten the lists.
    let lists = selection.logprobs_mode != LogprobsMode::Processed;
    let top = if lists { vocab_size.min(selection.report.top_logprobs as usize) } else { 0 };
    let each = size_of::<Token>() + top * size_of::<Logprob>();
    let least = (request.n as usize * tokens as usize).saturating_mul(each);
    if least > MAX_REQUEST_BYTES { Err(EngineError::TooLarge) } else { Ok(()) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_was_read_no_longer_counts() {
        let (half, mut charge) = (MAX_REQUEST_BYTES / 2, Budget::unlimited().open(0));
        for _ in 0..9 {
            assert_eq!(charge.add(half), Ok(()));
            drop(charge.split(half));
        }
        assert_eq!(charge.add(half), Ok(()));
        let _unread = charge.split(half);
        assert_eq!(charge.add(half + 1), Err(EngineError::TooLarge));
    }
}
