//! The handle that callers share.

mod adapters;
mod control;
mod differences;

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};

use rollick_core::setting::ENABLE_RETURN_ROUTED_EXPERTS;
use rollick_core::{
    ExecutorError, Request, RequestError, RequestId, SamplingParams, Stats, ValidRequest,
};
use rollick_model::{Intake, Schema};
use rollick_text::{Guides, Tokenizer};

pub use self::control::{Control, WeightUpdate, check_weight_version};
use crate::board::SharedBoard;
use crate::budget::{Budget, Charge, check_whole};
use crate::command::Command;
use crate::results::{Delivery, Gather, Open};
use crate::transcript::Decoding;
use crate::worker::Worker;
use crate::{
    AbortHandle, Adapters, EngineError, EngineInfo, Handoff, Observer, Pending, RequestOutput,
    SampleTotals, Setup, Streaming, TimeSpent, random_seed,
};

/// A running engine. Share it by reference; dropping it stops its thread.
pub struct Engine {
    info: EngineInfo,
    tokenizer: Option<Arc<Tokenizer>>,
    guides: Option<Guides>,
    schema: Arc<Schema>,
    adapters: Option<Adapters>,
    intake: Option<Intake>,
    commands: mpsc::Sender<Command>,
    arrivals: AtomicU64,
    budget: Arc<Budget>,
    board: SharedBoard,
    thread: Option<JoinHandle<()>>,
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

    /// As of the last step.
    pub fn sample_totals(&self) -> SampleTotals {
        self.board.lock().samples.clone()
    }

    /// As of the last step.
    pub fn time_spent(&self) -> TimeSpent {
        self.board.lock().time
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
            let problem = format!("needs an engine with {ENABLE_RETURN_ROUTED_EXPERTS}");
            return Err(RequestError { param: "routed_experts_prompt_start", problem });
        }
        let own = self.adapters.as_ref().map(|adapters| adapters.engine);
        if request.adapter.as_ref().is_some_and(|adapter| Some(adapter.engine()) != own) {
            return Err(RequestError { param: "adapter", problem: "is another engine's".into() });
        }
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
