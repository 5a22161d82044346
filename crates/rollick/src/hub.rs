//! Finds a model's folder, on disk or on the Hugging Face Hub.

use std::path::{Path, PathBuf};

#[cfg(feature = "hub")]
use rollick_hub::fetch;

use crate::LoadError;

const MODEL_FILES: [&str; 7] = [
    // So that an adapter is refused as one.
    "adapter_config.json",
    "config.json",
    "generation_config.json",
    "model*.safetensors",
    "model.safetensors.index.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
];

const TOKENIZER_FILES: [&str; 3] =
    ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"];

/// The folder of `model`: a local one, or an `owner/name` on the Hub, which is downloaded into the
/// cache that Python uses. With `HF_HUB_OFFLINE` or no connection, the cached copy is used.
pub fn model_dir(model: &str) -> Result<PathBuf, LoadError> {
    find(model, &[&MODEL_FILES[..], &TOKENIZER_FILES].concat(), false)
}

/// As [`model_dir`], but no weights are downloaded, and with `cached_only` nothing is.
pub(crate) fn tokenizer_dir(model: &str, cached_only: bool) -> Result<PathBuf, LoadError> {
    find(model, &TOKENIZER_FILES, cached_only)
}

fn find(model: &str, files: &[&str], cached_only: bool) -> Result<PathBuf, LoadError> {
    let path = Path::new(model);
    let refuse = |problem: String| LoadError::NotFound { model: model.into(), problem };
    if path.is_dir() {
        return Ok(path.into());
    }
    if path.exists() {
        return Err(refuse("it is a file; give the folder that holds config.json".into()));
    }
    let is_word = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric())
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    let (owner, name) = model
        .split_once('/')
        .filter(|&(owner, name)| is_word(owner) && is_word(name))
        .ok_or_else(|| refuse("it is neither a folder nor a Hugging Face owner/name".into()))?;
    fetch(owner, name, files, cached_only)
        .map_err(|problem| refuse(format!("it is not a folder, and {problem}")))
}

#[cfg(not(feature = "hub"))]
fn fetch(
    _owner: &str,
    _name: &str,
    _files: &[&str],
    _cached_only: bool,
) -> Result<PathBuf, String> {
    Err("this build lacks the `hub` feature".into())
}
