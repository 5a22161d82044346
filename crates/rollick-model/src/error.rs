//! Why a model cannot be loaded.

use std::fmt::Display;
use std::path::{Path, PathBuf};

/// A fault in a model's folder.
#[derive(Debug, thiserror::Error)]
#[error("{}: {problem}", path.display())]
#[non_exhaustive]
pub struct ModelError {
    /// The file or folder at fault.
    pub path: PathBuf,
    pub problem: String,
}

impl ModelError {
    pub(crate) fn new(path: &Path, problem: impl Display) -> Self {
        Self { path: path.into(), problem: problem.to_string() }
    }
}
