//! What every route shares.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};

use axum::http::StatusCode;
use rollick_core::Adapter;
use rollick_engine::Engine;
use rollick_text::Tokenizer;
use tokio::sync::Semaphore;

use crate::ServerConfig;
use crate::controls::Controls;
use crate::error::ApiError;
use crate::kv::Transport;
use crate::metrics::Metrics;
use crate::queue::Queue;

/// How many different ignored fields are logged.
const MAX_WARNINGS: usize = 256;
/// Threads that parse, tokenize and write replies. The bound keeps large bodies from piling up.
pub(crate) const MAX_BLOCKING_THREADS: usize = 8;

pub(crate) struct App {
    pub engine: Engine,
    pub config: ServerConfig,
    pub model_name: String,
    pub queue: Arc<Queue>,
    pub metrics: Arc<Metrics>,
    /// With `--kv-port`.
    pub transport: Option<Arc<Transport>>,
    pub controls: Controls,
    /// Adapters are loaded one at a time, which bounds their files in memory.
    pub loading: Arc<tokio::sync::Mutex<()>>,
    /// Turns at the threads that may compile a grammar, so that half stay free for other work.
    pub compiling: Arc<Semaphore>,
    warned: Mutex<HashSet<String>>,
}

impl App {
    pub fn new(engine: Engine, config: ServerConfig, transport: Option<Arc<Transport>>) -> Self {
        let model_name =
            config.served_model_name.clone().unwrap_or_else(|| engine.info().model.clone());
        let metrics = Arc::new(Metrics::new());
        // An engine that has already failed says so at /health.
        _ = engine.observe(metrics.clone());
        if let Some(trainer) = config.trainer {
            engine.set_pause_rules(trainer.pause_rules());
        }
        engine.limit_results((config.max_result_mib as usize) << 20);
        let queue = Arc::new(Queue::new(config.max_queued_samples as usize));
        let (controls, loading, warned) = Default::default();
        Self {
            engine,
            config,
            model_name,
            queue,
            metrics,
            transport,
            controls,
            loading,
            compiling: Arc::new(Semaphore::new(MAX_BLOCKING_THREADS / 2)),
            warned,
        }
    }

    /// The adapter that a request's `model` names, or `None` for the base.
    pub fn check_model(&self, model: Option<&str>) -> Result<Option<Adapter>, ApiError> {
        let find = |model| {
            self.engine.adapter(model).map_err(|_| {
                let message =
                    format!("the model {model:?} is not served here; {:?} is", self.model_name);
                ApiError::new(StatusCode::NOT_FOUND, Some("model"), message)
            })
        };
        model.filter(|&model| !model.is_empty() && model != self.model_name).map(find).transpose()
    }

    /// The tokenizer that `param` needs.
    pub fn tokenizer(&self, param: &str) -> Result<&Arc<Tokenizer>, ApiError> {
        let missing = || {
            ApiError::bad_request(param, "needs a tokenizer, and the model has no tokenizer.json")
        };
        self.engine.tokenizer().ok_or_else(missing)
    }

    pub fn encode(
        &self,
        param: &str,
        text: &str,
        add_special_tokens: bool,
    ) -> Result<Vec<u32>, ApiError> {
        let tokenizer = self.tokenizer(param)?;
        let ids = if add_special_tokens {
            tokenizer.encode_prompt(text)
        } else {
            tokenizer.encode(text, false)
        };
        ids.map_err(|error| ApiError::text(param, error))
    }

    /// Logs, once, that a field has no effect.
    pub fn warn_ignored(&self, name: &str) {
        let mut warned = self.warned.lock().expect("no holder panics");
        if warned.len() < MAX_WARNINGS && warned.insert(name.into()) {
            tracing::warn!("requests have {name:?}, which has no effect");
        }
    }
}
