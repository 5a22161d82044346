//! Puts a model, a back end and an engine together.

use std::path::Path;
use std::sync::Arc;

use rollick_core::{BLOCK_SIZE, Limits};
use rollick_engine::{Engine, Setup, check_weight_version};
use rollick_model::{DType, Model, ModelConfig, ModelError, NamedTensor};
use rollick_text::{TextError, Tokenizer, declared_eos_token_id};

use crate::backend::{Backend, Sizes};
use crate::{EngineConfig, hub};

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
    let dir = hub::locate(model, config)?;
    start(Model::open(&dir)?, &dir, model, config)
}

/// As [`load`], with all the weights from memory. The folder gives the config and the tokenizer.
pub fn load_with_weights(
    folder: &str,
    tensors: Vec<NamedTensor>,
    config: &EngineConfig,
) -> Result<Engine, LoadError> {
    let dir = hub::local(folder, config)?;
    start(Model::with_tensors(dir, tensors)?, dir, folder, config)
}

fn start(model: Model, dir: &Path, name: &str, config: &EngineConfig) -> Result<Engine, LoadError> {
    // The tensors are dropped on this thread, since their owner may need that.
    let model = Arc::new(model);
    let (lent, dir, name, config) =
        (model.clone(), dir.to_owned(), name.to_owned(), config.clone());
    Engine::start(move || setup(&lent, &dir, name, &config))
}

fn setup(
    model: &Model,
    dir: &Path,
    name: String,
    config: &EngineConfig,
) -> Result<Setup, LoadError> {
    let weight_version = config.weight_version.clone().unwrap_or("default".into());
    check_weight_version(&weight_version).map_err(|error| LoadError::Config(error.to_string()))?;
    let shape = &model.schema.config;
    let backend = Backend::open(config, shape)?;
    let sizes = backend.sizes(config, shape)?;
    let Sizes { max_model_len, max_num_seqs, max_rows, .. } = sizes;
    let adapters = backend.adapters(config)?;
    let tokenizer = Tokenizer::load(dir)?;
    let stored = model.schema.decoder(&model.weights).head().dtype();
    let dtype = stored.filter(|_| !backend.is_gpu()).unwrap_or(DType::Bf16);
    let executor = backend.executor(model, config, &sizes)?;
    model.check_unchanged()?;
    let eos_token_ids = eos_token_ids(shape, tokenizer.as_ref(), dir);
    Ok(Setup {
        executor,
        tokenizer,
        adapters,
        model: name,
        folder: dir.into(),
        schema: Arc::new(model.schema.clone()),
        digests: model.weights.digests.clone(),
        dtype,
        weight_version,
        limits: Limits { vocab_size: shape.vocab_size, max_model_len, eos_token_ids },
        max_num_seqs,
        max_num_batched_tokens: max_rows,
        max_idle_blocks: config.idle_cache_tokens.unwrap_or(usize::MAX) / BLOCK_SIZE,
    })
}

/// The tokenizer's EOS comes first, as in vLLM: a fine-tune often changes it and not the configs.
fn eos_token_ids(config: &ModelConfig, tokenizer: Option<&Tokenizer>, dir: &Path) -> Vec<u32> {
    let first = match tokenizer {
        Some(tokenizer) => tokenizer.eos_token_id(),
        None => declared_eos_token_id(dir).unwrap_or_else(|error| {
            tracing::warn!("samples will not stop at the tokenizer's EOS: {error}");
            None
        }),
    };
    let others = config.eos_token_ids.iter().copied().filter(|&id| Some(id) != first);
    let (ids, outside): (Vec<_>, Vec<_>) =
        first.into_iter().chain(others).partition(|&id| (id as usize) < config.vocab_size);
    if !outside.is_empty() {
        tracing::warn!("the EOS ids {outside:?} are outside the vocabulary, and can stop nothing");
    } else if ids.is_empty() {
        tracing::warn!(
            "no EOS will stop a sample: config.json and generation_config.json have no \
            `eos_token_id`, and tokenizer_config.json has no `eos_token`"
        );
    }
    ids
}
