//! The handle that callers share.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, mpsc};
use std::thread::{self, JoinHandle};

use rollick_core::{
    BLOCK_SIZE, Executor, ExecutorError, Limits, Request, RequestError, RequestId, SamplingParams,
    SchedulerConfig, Stats, ValidRequest, derive_seed,
};
use rollick_text::Tokenizer;

use crate::results::Open;
use crate::transcript::Decoding;
use crate::worker::{self, Command};
use crate::{AbortHandle, EngineError, Observer, Pending, RequestOutput, Streaming};

/// A loaded model on a back end.
pub struct Setup {
    pub executor: Box<dyn Executor>,
    pub tokenizer: Option<Tokenizer>,
    pub model: String,
    pub fingerprint: String,
    /// Its context is lowered if the KV cache is smaller.
    pub limits: Limits,
    pub max_num_seqs: usize,
    pub max_num_batched_tokens: usize,
    pub max_idle_blocks: usize,
}

/// What an engine runs, and within which limits.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct EngineInfo {
    /// The name or folder that the model was loaded by.
    pub model: String,
    /// Identifies the weights, and the parts of the config that change the logits.
    pub fingerprint: String,
    /// Names the arithmetic. With the same fingerprint and numerics, replay is exact.
    pub numerics: String,
    /// The back end, in words.
    pub device: String,
    pub limits: Limits,
    pub max_num_seqs: usize,
    pub kv_cache_tokens: usize,
}

/// A running engine. Share it by reference; dropping it stops its thread.
pub struct Engine {
    info: EngineInfo,
    tokenizer: Option<Arc<Tokenizer>>,
    commands: mpsc::Sender<Command>,
    arrivals: AtomicU64,
    stats: Arc<Mutex<Stats>>,
    thread: Option<JoinHandle<()>>,
}

/// A fresh seed, low enough that JSON keeps it and those of its samples.
pub fn random_seed() -> u64 {
    derive_seed(getrandom::u64().expect("the system gives random bytes"), 0)
}

impl Engine {
    /// Runs `setup` on a new thread, since an executor may be bound to one, and serves from there.
    #[doc(hidden)]
    pub fn start<E: Send + 'static>(
        setup: impl FnOnce() -> Result<Setup, E> + Send + 'static,
    ) -> Result<Self, E> {
        let (commands, inbox) = mpsc::channel();
        let (started, start) = mpsc::channel();
        let stats = Arc::new(Mutex::new(Stats::default()));
        let published = stats.clone();
        let serve = move || -> Result<(), ExecutorError> {
            let mut setup = match setup() {
                Ok(setup) => setup,
                Err(error) => {
                    _ = started.send(Err(error));
                    return Ok(());
                }
            };
            _ = started.send(Ok((setup.info(), setup.tokenizer.take())));
            let config = setup.scheduler_config();
            worker::run(&mut *setup.executor, config, inbox, &published)
        };
        let thread = thread::Builder::new()
            .name("rollick-engine".into())
            .spawn(|| serve().unwrap_or_else(|error| tracing::error!("the engine failed: {error}")))
            .expect("the system starts a thread");
        let Ok(outcome) = start.recv() else {
            std::panic::resume_unwind(thread.join().expect_err("only a panic sends nothing"));
        };
        let (info, tokenizer) = outcome?;
        let (tokenizer, arrivals) = (tokenizer.map(Arc::new), AtomicU64::new(0));
        Ok(Self { info, tokenizer, commands, arrivals, stats, thread: Some(thread) })
    }

    pub fn info(&self) -> &EngineInfo {
        &self.info
    }

    /// `None` if the model has none. Token ids work without it.
    pub fn tokenizer(&self) -> Option<&Arc<Tokenizer>> {
        self.tokenizer.as_ref()
    }

    /// As of the last step.
    pub fn stats(&self) -> Stats {
        *self.stats.lock().expect("no holder panics")
    }

    /// False once the engine has failed.
    pub fn is_alive(&self) -> bool {
        self.thread.as_ref().is_some_and(|thread| !thread.is_finished())
    }

    /// Says whether [`Engine::submit`] would accept the request.
    pub fn check(&self, request: Request) -> Result<(), RequestError> {
        self.validate(request).map(drop)
    }

    /// Queues a request. Those queued at the same time are batched together.
    pub fn submit(&self, request: Request) -> Result<Pending, EngineError> {
        Ok(self.queue(request, false)?.0)
    }

    /// Queues a request whose tokens come as they are made.
    pub fn stream(&self, request: Request) -> Result<Streaming, EngineError> {
        let (pending, decoding) = self.queue(request, true)?;
        Ok(Streaming::new(pending, decoding))
    }

    /// Reports on all later samples to `observer`, in place of any earlier one.
    pub fn observe(&self, observer: Arc<dyn Observer>) -> Result<(), EngineError> {
        self.send(Command::Observe(observer))
    }

    /// Submits a request and waits for it.
    pub fn generate(&self, request: Request) -> Result<RequestOutput, EngineError> {
        self.submit(request)?.wait()
    }

    /// Requests submitted after this find nothing that was cached before it.
    pub fn reset_prefix_cache(&self) -> Result<(), EngineError> {
        self.send(Command::ResetPrefixCache)
    }

    fn queue(
        &self,
        request: Request,
        streams: bool,
    ) -> Result<(Pending, Option<Decoding>), EngineError> {
        let request = Arc::new(self.validate(request)?);
        let arrival = self.arrivals.fetch_add(1, Ordering::Relaxed);
        let id = RequestId { priority: request.priority, arrival };
        let decoding = self.tokenizer.clone().map(|tokenizer| Decoding::new(tokenizer, &request));
        let (reply, events) = flume::unbounded();
        let open = Box::new(Open::new(&request, decoding.clone(), streams, reply));
        self.send(Command::Submit { id, request, open })?;
        Ok((
            Pending { handle: AbortHandle { id, commands: self.commands.clone() }, events },
            decoding,
        ))
    }

    fn validate(&self, mut request: Request) -> Result<ValidRequest, RequestError> {
        let SamplingParams { stop, stop_token_ids, skip_special_tokens, .. } = &mut request.params;
        for text in stop {
            let Some(tokenizer) = &self.tokenizer else {
                let problem = "needs a tokenizer, and the model has no tokenizer.json".into();
                return Err(RequestError { param: "stop", problem });
            };
            // A special token that is left out of the text could never match there.
            stop_token_ids
                .extend(tokenizer.special_token_id(text).filter(|_| *skip_special_tokens));
        }
        request.validate(&self.info.limits, random_seed())
    }

    fn send(&self, command: Command) -> Result<(), EngineError> {
        self.commands.send(command).map_err(|_| EngineError::Stopped)
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        // A thread that has already ended has logged why.
        _ = self.send(Command::Shutdown);
        _ = self.thread.take().map(JoinHandle::join);
    }
}

impl Setup {
    fn info(&self) -> EngineInfo {
        let kv_cache_tokens = self.executor.capacity().kv_blocks * BLOCK_SIZE;
        let mut limits = self.limits.clone();
        if kv_cache_tokens < limits.max_model_len {
            tracing::warn!(
                "the KV cache holds {kv_cache_tokens} tokens, so the context is lowered from {} to \
                 {kv_cache_tokens}; raise --kv-cache-tokens for more",
                limits.max_model_len
            );
            limits.max_model_len = kv_cache_tokens;
        }
        EngineInfo {
            model: self.model.clone(),
            fingerprint: self.fingerprint.clone(),
            numerics: self.executor.numerics(),
            device: self.executor.describe(),
            limits,
            max_num_seqs: self.max_num_seqs,
            kv_cache_tokens,
        }
    }

    fn scheduler_config(&self) -> SchedulerConfig {
        SchedulerConfig {
            max_num_seqs: self.max_num_seqs,
            max_num_batched_tokens: self.max_num_batched_tokens,
            max_idle_blocks: self.max_idle_blocks,
            capacity: self.executor.capacity(),
        }
    }
}
