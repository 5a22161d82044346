//! Puts a model, a back end and an engine together.

use std::num::NonZeroUsize;
use std::path::Path;

use rollick_core::{BLOCK_SIZE, Limits};
use rollick_cpu::{CpuConfig, Isa};
use rollick_engine::{Engine, Setup};
use rollick_model::{Model, ModelConfig, ModelError};
use rollick_text::{TextError, Tokenizer};

use crate::{Device, EngineConfig, model_dir};

const MAX_THREADS: usize = 1024;
const MAX_NUM_SEQS: usize = 65_536;
const MAX_NUM_BATCHED_TOKENS: usize = 262_144;
const MAX_KV_CACHE_TOKENS: usize = 1 << 30;

/// Why an engine did not start.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum LoadError {
    #[error("cannot find the model {model:?}: {problem}")]
    NotFound { model: String, problem: String },
    #[error(transparent)]
    Model(#[from] ModelError),
    #[error(transparent)]
    Tokenizer(#[from] TextError),
    /// A setting is out of range.
    #[error("{0}")]
    Config(String),
    /// The back end lacks something, such as memory.
    #[error("{0}")]
    Device(String),
}

/// Starts an engine on `model`: a folder, or an `owner/name` on the Hugging Face Hub.
pub fn load(model: &str, config: &EngineConfig) -> Result<Engine, LoadError> {
    let (dir, name, config) = (model_dir(model)?, model.to_owned(), config.clone());
    Engine::start(move || setup(&dir, name, &config))
}

fn setup(dir: &Path, name: String, config: &EngineConfig) -> Result<Setup, LoadError> {
    let model = Model::open(dir)?;
    let context = model.config.max_position_embeddings;
    let setting = |flag: &str, value: Option<NonZeroUsize>, least: usize, most: usize| match value
        .map(NonZeroUsize::get)
    {
        Some(value) if !(least..=most).contains(&value) => {
            Err(LoadError::Config(format!("--{flag} must be {least} to {most}, got {value}")))
        }
        value => Ok(value),
    };
    let threads = setting("threads", config.threads, 1, MAX_THREADS)?;
    let max_model_len =
        setting("max-model-len", config.max_model_len, 1, context)?.unwrap_or(context);
    let max_num_seqs =
        setting("max-num-seqs", config.max_num_seqs, 1, MAX_NUM_SEQS)?.unwrap_or(256);
    let max_rows = setting(
        "max-num-batched-tokens",
        config.max_num_batched_tokens,
        1,
        MAX_NUM_BATCHED_TOKENS,
    )?
    .unwrap_or(512);
    let kv_blocks =
        setting("kv-cache-tokens", config.kv_cache_tokens, BLOCK_SIZE, MAX_KV_CACHE_TOKENS)?
            .map(|tokens| tokens / BLOCK_SIZE);

    let tokenizer = Tokenizer::load(dir)?;
    let weights = model.weights()?;
    let isa = if config.device == Device::CpuPortable { Isa::PORTABLE } else { Isa::best() };
    let cpu = CpuConfig { isa, threads, max_num_seqs, max_model_len, max_rows, kv_blocks };
    let executor = rollick_cpu::executor(&model.config, &weights.decoder, &cpu)
        .map_err(|error| LoadError::Device(error.to_string()))?;
    let eos_token_ids = eos_token_ids(&model.config, tokenizer.as_ref());
    Ok(Setup {
        executor,
        tokenizer,
        model: name,
        fingerprint: weights.fingerprint,
        limits: Limits { vocab_size: model.config.vocab_size, max_model_len, eos_token_ids },
        max_num_seqs,
        max_num_batched_tokens: max_rows,
        max_idle_blocks: config.idle_cache_tokens.unwrap_or(usize::MAX) / BLOCK_SIZE,
    })
}

/// The tokenizer's EOS comes first, as in vLLM: a fine-tune often changes it and not the configs.
fn eos_token_ids(config: &ModelConfig, tokenizer: Option<&Tokenizer>) -> Vec<u32> {
    let first = tokenizer.and_then(Tokenizer::eos_token_id);
    let others = config.eos_token_ids.iter().copied().filter(|&id| Some(id) != first);
    let (ids, outside): (Vec<_>, Vec<_>) =
        first.into_iter().chain(others).partition(|&id| (id as usize) < config.vocab_size);
    if !outside.is_empty() {
        tracing::warn!("the EOS ids {outside:?} are outside the vocabulary, and can stop nothing");
    }
    ids
}
