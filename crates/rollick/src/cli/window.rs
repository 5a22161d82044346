//! Runs a stream of requests of any length in bounded memory, and keeps its order.

use std::collections::VecDeque;
use std::iter;

use crate::{Engine, EngineConfig, EngineError, Pending, Request, RequestOutput};
use anyhow::Result;

/// Samples submitted ahead, in batches. Those behind a long one keep the batch full meanwhile.
const BATCHES_AHEAD: usize = 8;

/// Bytes of lines read ahead. It binds only when rows are large, as those of code datasets are.
const BYTES_AHEAD: usize = 64 << 20;

/// Enough for a shared system prompt. A file's other tokens are seldom seen twice, and keeping them
/// would grow memory to the whole KV cache.
const IDLE_CACHE_TOKENS: usize = 4096;

pub type Outcome = Result<RequestOutput, EngineError>;

/// Starts an engine whose memory does not grow with the stream.
pub fn load(model: &str, config: EngineConfig) -> Result<Engine> {
    let config = EngineConfig { idle_cache_tokens: Some(IDLE_CACHE_TOKENS), ..config };
    Ok(crate::load(model, &config)?)
}

/// Each job's tag with its outcome. An error of `jobs` comes in its turn, after the jobs before it.
pub fn in_order<T>(
    engine: &Engine,
    jobs: impl Iterator<Item = Result<(T, Request)>>,
    bytes_of: impl Fn(&T) -> usize,
) -> impl Iterator<Item = Result<(T, Outcome)>> {
    let capacity = BATCHES_AHEAD * engine.info().max_num_seqs;
    let (mut jobs, mut window, mut open) = (jobs.fuse(), VecDeque::new(), 0);
    iter::from_fn(move || {
        while open < capacity
            && let Some(job) = jobs.next()
        {
            // An error fills the window, so that nothing is read past it.
            let samples = job.as_ref().map_or(capacity, |(tag, request)| {
                // A large job counts as the samples whose share of the bytes it takes.
                (request.params.n as usize).max(bytes_of(tag) * capacity / BYTES_AHEAD)
            });
            open += samples;
            window.push_back((samples, job.map(|(tag, request)| (tag, engine.submit(request)))));
        }
        let (samples, job) = window.pop_front()?;
        open -= samples;
        Some(job.map(|(tag, pending)| (tag, pending.and_then(Pending::wait))))
    })
}
