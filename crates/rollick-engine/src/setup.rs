//! What an engine starts from, and what it tells callers of that.

use std::path::PathBuf;
use std::sync::Arc;

use rollick_core::setting::KV_CACHE_TOKENS;
use rollick_core::{BLOCK_SIZE, Limits, SchedulerConfig};
use rollick_model::{DType, Digests, ModelExecutor, Schema};
use rollick_text::Tokenizer;

use crate::{Adapters, LoraLimits, Routing};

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
    /// The prefix cache matches prompts in steps of this many tokens.
    pub block_size: usize,
    /// How much of that cache one sample's recurrent state takes. Zero if the model has none.
    pub state_cache_tokens: usize,
    /// Set if samples come with their routed experts.
    pub routing: Option<Routing>,
    /// Set if it takes adapters.
    pub lora: Option<LoraLimits>,
}

impl Setup {
    pub(crate) fn info(&self) -> EngineInfo {
        let capacity = self.executor.capacity();
        let (kv_cache_tokens, room) = (capacity.kv_blocks * BLOCK_SIZE, capacity.max_context());
        let mut limits = self.limits.clone();
        if room < limits.max_model_len {
            let beside = if room < kv_cache_tokens { " beside a sample's states" } else { "" };
            tracing::warn!(
                "the KV cache holds {room} tokens{beside}, so the context is lowered from {} to \
                 {room}; raise {KV_CACHE_TOKENS} for more",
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
            block_size: BLOCK_SIZE,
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
