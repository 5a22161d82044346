//! Downloads a model from the Hugging Face Hub.
//!
//! It is a crate of its own because the Hub's client takes minutes to build.

use std::path::PathBuf;
use std::sync::Once;

use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use hf_hub::{HFClientSync, HFError};

/// The folder in the cache that Python uses, with the files that match `patterns`; or why there is
/// none. With `cached_only`, the Hub is not asked.
pub fn fetch(
    owner: &str,
    name: &str,
    patterns: &[&str],
    cached_only: bool,
) -> Result<PathBuf, String> {
    let explain = |error| match error {
        HFError::RepoNotFound { .. }
        | HFError::RevisionNotFound { .. }
        | HFError::AuthRequired { .. }
        | HFError::Forbidden { .. } => {
            format!("the Hub refused it ({error}); check the name, and set HF_TOKEN if it is gated")
        }
        error => format!("it cannot be downloaded: {error}"),
    };
    let repository = HFClientSync::new().map_err(explain)?.model(owner, name);
    let snapshot = |local_files_only| {
        let files = patterns.iter().map(|&pattern| pattern.to_owned()).collect::<Vec<_>>();
        repository
            .snapshot_download()
            .allow_patterns(files)
            .local_files_only(local_files_only)
            .progress(Notice(format!("{owner}/{name}"), Once::new()))
            .send()
    };
    if cached_only {
        return snapshot(true).map_err(|_| "it is not cached".into());
    }
    let offline = std::env::var("HF_HUB_OFFLINE")
        .is_ok_and(|value| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str()));
    if offline {
        return snapshot(true).map_err(|_| "HF_HUB_OFFLINE is set and it is not cached".into());
    }
    match snapshot(false) {
        Err(error) if is_outage(&error) => {
            let dir = snapshot(true).map_err(|_| explain(error))?;
            tracing::warn!(
                "the Hub cannot be reached, so the cached copy of {owner}/{name} is used"
            );
            Ok(dir)
        }
        result => result.map_err(explain),
    }
}

fn is_outage(error: &HFError) -> bool {
    match error {
        HFError::Http { context } => context.status.is_server_error(),
        error => matches!(error, HFError::Request { .. } | HFError::RateLimited { .. }),
    }
}

/// Says why the first start takes long.
struct Notice(String, Once);

impl ProgressHandler for Notice {
    fn on_progress(&self, event: &ProgressEvent) {
        if let ProgressEvent::Download(DownloadEvent::Start { total_bytes: bytes @ 1.., .. }) =
            event
        {
            let (Self(model, once), megabytes) = (self, bytes.div_ceil(1_000_000));
            once.call_once(|| tracing::info!("downloading {model} ({megabytes} MB)"));
        }
    }
}
