//! Why a model has no folder.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use crate::listing::is_commit;

/// Each message is a clause about the model.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0:?} cannot be the name of a branch, tag or commit")]
    BadRevision(String),
    #[error("{0}")]
    Setting(String),
    #[error("{0} is set")]
    Offline(&'static str),
    /// Another attempt may succeed.
    #[error("it cannot be downloaded: {0}")]
    Outage(String),
    #[error("the Hub refused it ({0}); check the name, and set HF_TOKEN if it is gated or private")]
    Refused(String),
    #[error("the Hub has no revision {0:?} of it")]
    NoRevision(String),
    #[error("its repository has no config.json or tokenizer")]
    NoModel,
    #[error("the cache cannot be written at {}: {error}", path.display())]
    Cache { path: PathBuf, error: io::Error },
    /// What the cache lacks.
    #[error("{0}")]
    Gap(String),
    #[error("{cause}; {gap}")]
    NotCached { cause: Box<Error>, gap: String },
}

impl Error {
    pub(crate) fn outage(cause: impl ToString) -> Self {
        Self::Outage(cause.to_string())
    }

    pub(crate) fn writing(path: &Path) -> impl Fn(io::Error) -> Self {
        move |error| Self::Cache { path: path.into(), error }
    }

    /// Whether a cached copy may stand in. A full disk or a deleted branch is for the user to mend.
    pub(crate) fn leaves_the_cache_valid(&self, revision: &str) -> bool {
        match self {
            Self::Outage(_) | Self::Refused(_) => true,
            Self::NoRevision(_) => is_commit(revision),
            Self::Cache { error, .. } => {
                matches!(error.kind(), ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem)
            }
            _ => false,
        }
    }
}
