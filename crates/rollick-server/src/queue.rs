//! The jobs in progress: the limit on them, and aborting them by name.

use std::collections::{BTreeMap, HashSet};
use std::sync::{Arc, Mutex, MutexGuard};

use axum::http::StatusCode;
use rollick_core::Request;
use rollick_engine::AbortHandle;

use crate::error::ApiError;

/// A gibibyte of ids.
const MAX_PROMPT_TOKENS: usize = 1 << 28;

pub(crate) struct Queue {
    max_samples: usize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    samples: usize,
    prompt_tokens: usize,
    serial: u64,
    /// By request id, which retries may repeat, and a serial number.
    jobs: BTreeMap<(String, u64), Entry>,
}

#[derive(Default)]
struct Entry {
    /// Empty until the engine has them, as while a grammar is compiled.
    prompts: Vec<Prompt>,
    aborted: bool,
}

/// One request of a job, with an id of its own if its route gives it one.
type Prompt = (AbortHandle, Option<String>);

/// A job's place in the queue, given up when it is dropped.
pub(crate) struct Place {
    queue: Arc<Queue>,
    key: (String, u64),
    samples: usize,
    prompt_tokens: usize,
}

impl Queue {
    pub fn new(max_samples: usize) -> Self {
        Self { max_samples, state: Mutex::default() }
    }

    /// Refuses a job that could not fit even in an empty queue.
    pub fn check_size(&self, samples: usize) -> Result<(), ApiError> {
        let most = self.max_samples;
        if samples > most {
            let problem =
                format!("asks for {samples} samples in all, and --max-queued-samples is {most}");
            return Err(ApiError::bad_request("n", &problem));
        }
        Ok(())
    }

    pub fn enter(self: &Arc<Self>, id: &str, requests: &[Request]) -> Result<Place, ApiError> {
        let samples = requests.iter().map(|request| request.params.n as usize).sum();
        let prompt_tokens = requests.iter().map(|request| request.token_ids.len()).sum();
        self.check_size(samples)?;
        let mut state = self.lock();
        if state.samples + samples > self.max_samples
            || state.prompt_tokens + prompt_tokens > MAX_PROMPT_TOKENS
        {
            let message = format!(
                "the queue is full, with {} samples and {} prompt tokens; try again later",
                state.samples, state.prompt_tokens
            );
            return Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, None, message));
        }
        state.samples += samples;
        state.prompt_tokens += prompt_tokens;
        state.serial += 1;
        let key = (id.to_owned(), state.serial);
        state.jobs.insert(key.clone(), Entry::default());
        Ok(Place { queue: self.clone(), key, samples, prompt_tokens })
    }

    pub fn jobs(&self) -> usize {
        self.lock().jobs.len()
    }

    /// Returns how many jobs have that id.
    pub fn abort(&self, id: &str) -> usize {
        let ids = (id.to_owned(), 0)..=(id.to_owned(), u64::MAX);
        abort(self.lock().jobs.range_mut(ids).map(|(_, job)| job))
    }

    /// Aborts the prompts that have these ids, unless one is its job's too, and returns their count.
    pub fn abort_prompts(&self, ids: &[String]) -> usize {
        let (state, ids): (_, HashSet<_>) = (self.lock(), ids.iter().collect());
        let jobs = state.jobs.iter().filter(|((job, _), _)| !ids.contains(job));
        let prompts = jobs.flat_map(|(_, job)| &job.prompts);
        let named = prompts.filter(|(_, own)| own.as_ref().is_some_and(|own| ids.contains(own)));
        named.inspect(|(handle, _)| handle.abort()).count()
    }

    pub fn abort_all(&self) -> usize {
        abort(self.lock().jobs.values_mut())
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("no holder panics")
    }
}

fn abort<'a>(jobs: impl Iterator<Item = &'a mut Entry>) -> usize {
    jobs.fold(0, |count, job| {
        job.aborted = true;
        job.prompts.iter().for_each(|(handle, _)| handle.abort());
        count + 1
    })
}

impl Place {
    pub fn register(&self, handles: Vec<AbortHandle>, id: impl Fn(usize) -> Option<String>) {
        let mut state = self.queue.lock();
        let job = state.jobs.get_mut(&self.key).expect("only the drop removes it");
        if job.aborted {
            handles.iter().for_each(AbortHandle::abort);
        }
        job.prompts = handles.into_iter().zip((0..).map(id)).collect();
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        let mut state = self.queue.lock();
        state.samples -= self.samples;
        state.prompt_tokens -= self.prompt_tokens;
        state.jobs.remove(&self.key);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_prompts_of_unanswered_requests_are_limited() {
        let queue = Arc::new(Queue::new(8));
        // Zeroed pages take no memory until they are written.
        let enter = |tokens| queue.enter("", &[Request::new(vec![0; tokens], Default::default())]);
        let full = enter(MAX_PROMPT_TOKENS).ok();
        assert!(full.is_some() && enter(1).is_err());
        drop(full);
        assert!(enter(1).is_ok());
    }
}
