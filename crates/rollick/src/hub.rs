//! Finds a model's folder, on disk or on the Hugging Face Hub.

use std::path::{Path, PathBuf};

use crate::LoadError;

/// The folder of `model`: a local one, or an `owner/name` on the Hub, which is downloaded into the
/// cache that Python uses. With `HF_HUB_OFFLINE` or no connection, the cached copy is used.
pub fn model_dir(model: &str) -> Result<PathBuf, LoadError> {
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
    fetch(owner, name).map_err(|problem| refuse(format!("it is not a folder, and {problem}")))
}

#[cfg(not(feature = "hub"))]
fn fetch(_owner: &str, _name: &str) -> Result<PathBuf, String> {
    Err("this build lacks the `hub` feature".into())
}

#[cfg(feature = "hub")]
fn fetch(owner: &str, name: &str) -> Result<PathBuf, String> {
    use hf_hub::{HFClientSync, HFError};

    const FILES: [&str; 9] = [
        "config.json",
        "generation_config.json",
        "model*.safetensors",
        "model.safetensors.index.json",
        "tokenizer.json",
        "tokenizer_config.json",
        "special_tokens_map.json",
        "chat_template.jinja",
        "additional_chat_templates/*.jinja",
    ];
    let explain = |error| match error {
        HFError::RepoNotFound { .. } | HFError::AuthRequired { .. } | HFError::Forbidden { .. } => {
            format!("the Hub refused it ({error}); check the name, and set HF_TOKEN if it is gated")
        }
        error => format!("it cannot be downloaded: {error}"),
    };
    let repository = HFClientSync::new().map_err(explain)?.model(owner, name);
    let snapshot = |local_files_only| {
        let files = FILES.map(String::from).to_vec();
        repository
            .snapshot_download()
            .allow_patterns(files)
            .local_files_only(local_files_only)
            .send()
    };
    let offline = std::env::var("HF_HUB_OFFLINE")
        .is_ok_and(|value| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str()));
    if offline {
        return snapshot(true).map_err(|_| "HF_HUB_OFFLINE is set and it is not cached".into());
    }
    match snapshot(false) {
        Err(error @ HFError::Request { .. }) => {
            let dir = snapshot(true).map_err(|_| explain(error))?;
            tracing::warn!(
                "the Hub cannot be reached, so the cached copy of {owner}/{name} is used"
            );
            Ok(dir)
        }
        result => result.map_err(explain),
    }
}
