//! Downloads a model from the Hugging Face Hub, into the cache that Python's `huggingface_hub` uses.

mod cache;
mod client;
mod download;
mod error;
mod files;
mod listing;
mod settings;

use std::path::PathBuf;

use cache::Cache;
use client::{ATTEMPTS, Client};
pub use error::Error;
pub use files::Part;
use listing::{is_commit, stays_inside};
use settings::Settings;

/// Of downloads: the index comes in the first, and the shards that it names in the second.
const ROUNDS: usize = 2;

/// The folder of the model `owner/name` at a branch, tag or commit, by default `main`. The folder
/// is named after the commit.
pub fn fetch(model: &str, revision: Option<&str>, part: Part) -> Result<PathBuf, Error> {
    let revision = checked(revision)?;
    let settings = Settings::from_env()?;
    let cache = Cache::new(&settings.cache, model);
    let cached = files::cached_commit(&cache, revision, part);
    // A commit never changes, so the Hub has nothing to add to its listing.
    let is_listed = |commit| is_commit(revision) && cache.listing(commit).is_some();
    let cause = match &cached {
        Ok(commit) if settings.offline.is_some() || is_listed(commit) => {
            return Ok(cache.snapshot(commit));
        }
        _ if let Some(variable) = settings.offline => Error::Offline(variable),
        _ => {
            let attempts = if cached.is_ok() { 2 } else { ATTEMPTS };
            match update(&Client::new(&settings, model), &cache, revision, part, attempts) {
                Ok(commit) => return Ok(cache.snapshot(&commit)),
                Err(error) if error.leaves_the_cache_valid(revision) => error,
                Err(error) => return Err(error),
            }
        }
    };
    // The attempt may have brought a listing, or waited for another process.
    match files::cached_commit(&cache, revision, part) {
        Ok(commit) => {
            tracing::warn!("{model}: {cause}. Using the cached copy, of commit {commit}");
            Ok(cache.snapshot(&commit))
        }
        Err(gap) => Err(Error::NotCached { cause: cause.into(), gap }),
    }
}

/// As [`fetch`], without asking the Hub.
pub fn cached(model: &str, revision: Option<&str>, part: Part) -> Result<PathBuf, Error> {
    let cache = Cache::new(&Settings::from_env()?.cache, model);
    let commit = files::cached_commit(&cache, checked(revision)?, part).map_err(Error::Gap)?;
    Ok(cache.snapshot(&commit))
}

fn checked(revision: Option<&str>) -> Result<&str, Error> {
    let revision = revision.unwrap_or("main");
    if stays_inside(revision) { Ok(revision) } else { Err(Error::BadRevision(revision.into())) }
}

/// Completes the snapshot that `revision` names on the Hub, and returns its commit. The first
/// request gets `attempts`.
fn update(
    client: &Client,
    cache: &Cache,
    revision: &str,
    part: Part,
    attempts: u32,
) -> Result<String, Error> {
    let commit =
        if is_commit(revision) { revision.into() } else { client.commit_of(revision, attempts)? };
    let listing = match cache.listing(&commit) {
        Some(listing) => listing,
        None => {
            let attempts = if is_commit(revision) { attempts } else { ATTEMPTS };
            let listing = client.listing(&commit, attempts)?;
            // Before any file, so that an interrupted download is known to be partial. A read-only
            // cache may have every file already.
            _ = cache.save_listing(&commit, &listing);
            listing
        }
    };
    let snapshot = cache.snapshot(&commit);
    for _ in 0..ROUNDS {
        let names = files::missing(&snapshot, &listing, part);
        download::all(client, cache, &commit, &listing, &names)?;
    }
    if !snapshot.is_dir() {
        return Err(Error::NoModel);
    }
    // The name leaves a whole model only for another, since it is what an outage falls back on.
    let may_move =
        part == Part::Model || files::cached_commit(cache, revision, Part::Model).is_err();
    if may_move && let Err(error) = cache.save_ref(revision, &commit) {
        tracing::warn!("the cache cannot record that {revision} is now {commit}: {error}");
    }
    Ok(commit)
}
