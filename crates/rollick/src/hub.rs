//! Finds a model's folder, on disk or on the Hugging Face Hub.

use std::path::{Path, PathBuf};

#[cfg(feature = "hub")]
use rollick_hub::fetch;

use crate::{EngineConfig, LoadError};

/// The folder of `model`: a local one, or an `owner/name` on the Hub, which is downloaded into the
/// cache that Python uses. With `HF_HUB_OFFLINE` or no connection, the cached copy is used.
pub fn model_dir(model: &str) -> Result<PathBuf, LoadError> {
    locate(model, &EngineConfig::default())
}

/// As [`model_dir`], at the config's revision.
pub(crate) fn locate(model: &str, config: &EngineConfig) -> Result<PathBuf, LoadError> {
    let path = Path::new(model);
    let refuse = |problem: String| LoadError::NotFound { model: model.into(), problem };
    if path.is_dir() {
        return Ok(local(model, config)?.into());
    }
    if path.exists() {
        return Err(refuse("it is a file; give the folder that holds config.json".into()));
    }
    let is_word = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric())
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    if !model.split_once('/').is_some_and(|(owner, name)| is_word(owner) && is_word(name)) {
        return Err(refuse("it is neither a folder nor a Hugging Face owner/name".into()));
    }
    fetch(model, config.revision.as_deref())
        .map_err(|problem| refuse(format!("it is not a folder, and {problem}")))
}

/// A folder that the user named. It has no revisions.
pub(crate) fn local<'a>(folder: &'a str, config: &EngineConfig) -> Result<&'a Path, LoadError> {
    match config.revision {
        Some(_) => Err(LoadError::Config(format!(
            "--revision is for a model that loads from the Hub, and {folder:?} is read as a folder"
        ))),
        None => Ok(Path::new(folder)),
    }
}

#[cfg(not(feature = "hub"))]
fn fetch(_model: &str, _revision: Option<&str>) -> Result<PathBuf, String> {
    Err("this build lacks the `hub` feature".into())
}
