//! Finds a model's folder, on disk or on the Hugging Face Hub.

use std::path::{Path, PathBuf};

use rollick_core::setting::REVISION;

use crate::{EngineConfig, EngineInfo, LoadError};

/// The folder of `model`: a local one, or an `owner/name` on the Hub, which is downloaded into the
/// cache that Python uses. With `HF_HUB_OFFLINE` or no connection, the cached copy is used.
pub fn model_dir(model: &str) -> Result<PathBuf, LoadError> {
    find(model, None, Want::Model)
}

/// The commit that an engine loaded from the Hub, or `None` if it was given a folder.
pub fn hub_commit(engine: &EngineInfo) -> Option<String> {
    let snapshot = engine.folder.file_name().filter(|_| engine.folder != Path::new(&engine.model));
    Some(snapshot?.to_str()?.into())
}

/// As [`model_dir`], at the config's revision.
pub(crate) fn locate(model: &str, config: &EngineConfig) -> Result<PathBuf, LoadError> {
    if Path::new(model).is_dir() {
        return Ok(local(model, config)?.into());
    }
    find(model, config.revision.as_deref(), Want::Model)
}

/// A folder that the user named. It has no revisions.
pub(crate) fn local<'a>(folder: &'a str, config: &EngineConfig) -> Result<&'a Path, LoadError> {
    match config.revision {
        Some(_) => Err(LoadError::Config(format!(
            "{REVISION} is for a model that loads from the Hub, and {folder:?} is read as a folder"
        ))),
        None => Ok(Path::new(folder)),
    }
}

/// What to get of a model that is on the Hub.
#[cfg_attr(not(feature = "cli"), expect(dead_code))]
pub(crate) enum Want {
    Model,
    Tokenizer,
    /// Nothing is downloaded.
    CachedTokenizer,
}

/// A folder stands for every revision.
pub(crate) fn find(model: &str, revision: Option<&str>, want: Want) -> Result<PathBuf, LoadError> {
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
    if !model.split_once('/').is_some_and(|(owner, name)| is_word(owner) && is_word(name)) {
        return Err(refuse("it is neither a folder nor a Hugging Face owner/name".into()));
    }
    fetch(model, revision, want)
        .map_err(|problem| refuse(format!("it is not a folder, and {problem}")))
}

#[cfg(feature = "hub")]
fn fetch(model: &str, revision: Option<&str>, want: Want) -> Result<PathBuf, rollick_hub::Error> {
    use rollick_hub::Part;
    match want {
        Want::Model => rollick_hub::fetch(model, revision, Part::Model),
        Want::Tokenizer => rollick_hub::fetch(model, revision, Part::Tokenizer),
        Want::CachedTokenizer => rollick_hub::cached(model, revision, Part::Tokenizer),
    }
}

#[cfg(not(feature = "hub"))]
fn fetch(_model: &str, _revision: Option<&str>, _want: Want) -> Result<PathBuf, &'static str> {
    Err("this build lacks the `hub` feature")
}
