//! The handle that callers share.

use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};

use rollick_core::{
    BLOCK_SIZE, ExecutorError, Limits, Request, RequestError, RequestId, SamplingParams,
    SchedulerConfig, Stats, ValidRequest, derive_seed,
};
use rollick_model::{DType, Digests, Intake, ModelExecutor, Schema};
use rollick_text::{Guides, Tokenizer};

use crate::budget::{Budget, Charge, check_whole};
use crate::results::{Delivery, Gather, Open};
use crate::transcript::Decoding;
use crate::worker::{Command, SharedBoard, Worker};
use crate::{
    AbortHandle, Adapters, EngineError, Handoff, LoraLimits, Observer, Pending, RequestOutput,
    Routing, Streaming,
};

/// A loaded model on a back end.
pub struct Setup {
    pub executor: Box<dyn ModelExecutor>,
    pub tokenizer: Option<Tokenizer>,
    pub adapters: Option<Adapters>,
    pub model: String,
    pub folder: PathBuf,
    pub schema: Arc<Schema>,
    /// Of every tensor.
    pub digests: Digests,
    pub dtype: DType,
    pub weight_version: String,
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
    /// Where its files are.
    pub folder: PathBuf,
    /// Identifies the weights that it loaded, and the parts of the config that change the logits.
    /// [`Engine::status`] has the present ones.
    pub initial_fingerprint: String,
    /// Names the arithmetic. With the same fingerprint and numerics, replay is exact.
    pub numerics: String,
    /// The type that it held the head's weights in, when it started.
    pub dtype: DType,
    /// The back end, in words.
    pub device: String,
    pub limits: Limits,
    pub max_num_seqs: usize,
    pub kv_cache_tokens: usize,
    /// How much of that cache one sample's recurrent state takes. Zero if the model has none.
    pub state_cache_tokens: usize,
    /// Set if samples come with their routed experts.
    pub routing: Option<Routing>,
    /// Set if it takes adapters.
    pub lora: Option<LoraLimits>,
}

/// A running engine. Share it by reference; dropping it stops its thread.
pub struct Engine {
    info: EngineInfo,
    tokenizer: Option<Arc<Tokenizer>>,
    guides: Option<Guides>,
    pub(crate) schema: Arc<Schema>,
    pub(crate) adapters: Option<Adapters>,
    pub(crate) intake: Option<Intake>,
    pub(crate) commands: mpsc::Sender<Command>,
    arrivals: AtomicU64,
    budget: Arc<Budget>,
    pub(crate) board: SharedBoard,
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
        let board = SharedBoard::default();
        let (own_commands, own_board) = (commands.clone(), board.clone());
        let serve = move || -> Result<(), ExecutorError> {
            let mut setup = match setup() {
                Ok(setup) => setup,
                Err(error) => {
                    _ = started.send(Err(error));
                    return Ok(());
                }
            };
            let facts =
                (setup.info(), setup.tokenizer.take(), setup.schema.clone(), setup.adapters.take());
            let intake = setup.executor.device_weights().map(|weights| weights.intake());
            let worker = Worker::new(setup, own_commands, own_board);
            _ = started.send(Ok((facts, intake)));
            worker.run(inbox)
        };
        let thread = thread::Builder::new()
            .name("rollick-engine".into())
            .spawn(|| serve().unwrap_or_else(|error| tracing::error!("the engine failed: {error}")))
            .expect("the system starts a thread");
        let Ok(outcome) = start.recv() else {
            std::panic::resume_unwind(thread.join().expect_err("only a panic sends nothing"));
        };
        let ((info, tokenizer, schema, adapters), intake) = outcome?;
        let tokenizer = tokenizer.map(|own| Arc::new(own.for_context(info.limits.max_model_len)));
        let guides = tokenizer.clone().map(|own| Guides::new(own, info.limits.clone()));
        let arrivals = AtomicU64::new(0);
        Ok(Self {
            info,
            tokenizer,
            guides,
            schema,
            adapters,
            intake,
            commands,
            arrivals,
            budget: Budget::unlimited(),
            board,
            thread: Some(thread),
        })
    }

    /// What was fixed when the engine started.
    pub fn info(&self) -> &EngineInfo {
        &self.info
    }

    /// `None` if the model has none. Token ids work without it.
    pub fn tokenizer(&self) -> Option<&Arc<Tokenizer>> {
        self.tokenizer.as_ref()
    }

    /// As of the last step.
    pub fn stats(&self) -> Stats {
        self.board.lock().stats
    }

    /// False once the engine has failed.
    pub fn is_alive(&self) -> bool {
        self.thread.as_ref().is_some_and(|thread| !thread.is_finished())
    }

    /// Says whether the request is valid. Like every call that takes a request, it compiles a new
    /// grammar on the caller's thread.
    pub fn check(&self, request: Request) -> Result<(), RequestError> {
        self.validate(request).map(drop)
    }

    /// Queues a request. Those queued at the same time are batched together.
    pub fn submit(&self, request: Request) -> Result<Pending, EngineError> {
        self.submit_with(request, Handoff::default())
    }

    #[doc(hidden)]
    pub fn submit_with(&self, request: Request, handoff: Handoff) -> Result<Pending, EngineError> {
        Ok(self.queue(request, Delivery::Whole, None, handoff)?.0)
    }

    /// Queues a request whose tokens come as they are made.
    pub fn stream(&self, request: Request) -> Result<Streaming, EngineError> {
        self.stream_with(request, Handoff::default())
    }

    #[doc(hidden)]
    pub fn stream_with(
        &self,
        request: Request,
        handoff: Handoff,
    ) -> Result<Streaming, EngineError> {
        self.open_stream(request, Delivery::ByStep, handoff)
    }

    /// As [`Engine::stream`], with one delta for each sample, when it ends.
    pub fn stream_samples(&self, request: Request) -> Result<Streaming, EngineError> {
        self.open_stream(request, Delivery::BySample, Handoff::default())
    }

    /// Reports on all later samples to `observer`, in place of any earlier one.
    pub fn observe(&self, observer: Arc<dyn Observer>) -> Result<(), EngineError> {
        self.send(Command::Observe(observer))
    }

    /// Bounds the results of all requests together, up to when they are read or dropped.
    #[doc(hidden)]
    pub fn limit_results(&self, bytes: usize) {
        self.budget.limit(bytes);
    }

    /// Counts a copy of some results, such as their JSON, towards that bound.
    #[doc(hidden)]
    pub fn charge(&self, bytes: usize) -> Charge {
        self.budget.open(bytes)
    }

    /// Submits a request and waits for it.
    pub fn generate(&self, request: Request) -> Result<RequestOutput, EngineError> {
        self.submit(request)?.wait()
    }

    /// Requests submitted after this find nothing that was cached before it.
    pub fn reset_prefix_cache(&self) -> Result<(), EngineError> {
        self.send(Command::ResetPrefixCache)
    }

    fn open_stream(
        &self,
        request: Request,
        delivery: Delivery,
        handoff: Handoff,
    ) -> Result<Streaming, EngineError> {
        let (sender, verdict) = flume::bounded(1);
        let (pending, decoding) = self.queue(request, delivery, Some(sender), handoff)?;
        Ok(Streaming::new(pending, decoding, verdict))
    }

    fn queue(
        &self,
        request: Request,
        delivery: Delivery,
        verdict: Option<flume::Sender<EngineError>>,
        handoff: Handoff,
    ) -> Result<(Pending, Option<Decoding>), EngineError> {
        // With no limit on its tokens, a request that cannot stop is meant to be aborted.
        let is_bounded = request.params.max_tokens.is_some();
        let request = Arc::new(self.validate(request)?);
        if is_bounded && delivery == Delivery::Whole {
            check_whole(&request, self.info.limits.vocab_size)?;
        }
        self.board.lock().refusal.clone().map_or(Ok(()), Err)?;
        let arrival = self.arrivals.fetch_add(1, Ordering::Relaxed);
        let id = RequestId { priority: request.priority, arrival };
        let decoding = self.tokenizer.clone().map(|tokenizer| Decoding::new(tokenizer, &request));
        let (reply, events) = flume::unbounded();
        let gather = Gather::new(request.clone(), decoding.clone(), delivery, self.budget.open(0));
        let mut open = Box::new(Open::new(gather, handoff, reply));
        open.verdict = verdict;
        self.send(Command::Submit { id, request, open })?;
        Ok((
            Pending { handle: AbortHandle { id, commands: self.commands.clone() }, events },
            decoding,
        ))
    }

    fn validate(&self, mut request: Request) -> Result<ValidRequest, RequestError> {
        if request.params.routed_experts_prompt_start > 0 && self.info.routing.is_none() {
            let problem = "needs an engine with --enable-return-routed-experts".into();
            return Err(RequestError { param: "routed_experts_prompt_start", problem });
        }
        request.adapter.iter().try_for_each(|adapter| self.check_adapter(adapter))?;
        let SamplingParams { stop, stop_token_ids, skip_special_tokens, .. } = &mut request.params;
        for text in stop {
            let tokenizer = self.tokenizer.as_ref().ok_or_else(|| needs_tokenizer("stop"))?;
            // A special token that is left out of the text could never match there.
            stop_token_ids
                .extend(tokenizer.special_token_id(text).filter(|_| *skip_special_tokens));
        }
        let guided = request.params.guided_by().map(|param| (param, request.params.clone()));
        let mut valid = request.validate(&self.info.limits, random_seed())?;
        if let Some((param, params)) = guided {
            let guides = self.guides.as_ref().ok_or_else(|| needs_tokenizer(param))?;
            guides.attach(&params, &valid.prompt, Arc::make_mut(&mut valid.selection))?;
        }
        Ok(valid)
    }

    fn send(&self, command: Command) -> Result<(), EngineError> {
        self.commands.send(command).map_err(|_| EngineError::Stopped)
    }
}

fn needs_tokenizer(param: &'static str) -> RequestError {
    RequestError { param, problem: "needs a tokenizer, and the model has no tokenizer.json".into() }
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
        let capacity = self.executor.capacity();
        let (kv_cache_tokens, room) = (capacity.kv_blocks * BLOCK_SIZE, capacity.max_context());
        let mut limits = self.limits.clone();
        if room < limits.max_model_len {
            let beside = if room < kv_cache_tokens { " beside a sample's states" } else { "" };
            tracing::warn!(
                "the KV cache holds {room} tokens{beside}, so the context is lowered from {} to \
                 {room}; raise --kv-cache-tokens for more",
                limits.max_model_len
            );
            limits.max_model_len = room;
        }
        EngineInfo {
            model: self.model.clone(),
            folder: self.folder.clone(),
            initial_fingerprint: self
                .schema
                .fingerprint(&self.digests)
                .expect("no tensor is missing"),
            numerics: self.executor.numerics(),
            dtype: self.dtype,
            device: self.executor.describe(),
            limits,
            max_num_seqs: self.max_num_seqs,
            kv_cache_tokens,
            state_cache_tokens: capacity.state_blocks * BLOCK_SIZE,
            routing: self.routing(),
            lora: self.adapters.as_ref().map(|adapters| adapters.limits),
        }
    }

    pub(crate) fn routing(&self) -> Option<Routing> {
        let (config, recorded) = (&self.schema.config, self.executor.capacity().routes_per_row > 0);
        let experts = config.routed_layers().next().filter(|_| recorded)?;
        Some(Routing {
            layers: config.num_layers(),
            top_k: experts.top_k,
            num_experts: experts.count,
        })
    }

    pub(crate) fn scheduler_config(&self) -> SchedulerConfig {
        SchedulerConfig {
            max_num_seqs: self.max_num_seqs,
            max_num_batched_tokens: self.max_num_batched_tokens,
            max_idle_blocks: self.max_idle_blocks,
            capacity: self.executor.capacity(),
        }
    }
}
