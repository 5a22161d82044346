//! Which files a model needs, and whether a snapshot has them.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use serde::Deserialize;

use crate::cache::Cache;
use crate::listing::{Listing, stays_inside};

const CONFIG: &str = "config.json";
const SINGLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";
const ADAPTER: [&str; 2] = ["adapter_model.safetensors", "adapter_model.bin"];

/// Nearly every model has these, and they decide where a sample ends.
const USUAL: [&str; 3] = ["generation_config.json", "tokenizer.json", "tokenizer_config.json"];

/// What the caller will read.
#[derive(Clone, Copy, PartialEq)]
pub enum Part {
    Model,
    Tokenizer,
}

/// The files of `listing` that the loader would read and `snapshot` lacks. Shards are among them
/// only when the index is there.
pub fn missing<'a>(snapshot: &Path, listing: &'a Listing, part: Part) -> Vec<&'a str> {
    let shards = shards(snapshot);
    let is_needed = |name: &str| match name {
        "tokenizer.json" | "tokenizer_config.json" => true,
        "added_tokens.json" | "special_tokens_map.json" => true,
        "vocab.json" | "merges.txt" => !listing.contains_key("tokenizer.json"),
        _ if part == Part::Tokenizer => false,
        CONFIG | SINGLE | INDEX | "generation_config.json" | "chat_template.jinja" => true,
        // So that an adapter is refused as one, alone or beside its base.
        "adapter_config.json" => true,
        _ if ADAPTER.contains(&name) => listing.contains_key(CONFIG),
        _ => {
            let is_template =
                name.starts_with("additional_chat_templates/") && name.ends_with(".jinja");
            shards.contains(name) || is_template
        }
    };
    (listing.keys().map(String::as_str))
        .filter(|name| is_needed(name) && stays_inside(name) && !snapshot.join(name).is_file())
        .collect()
}

/// None for a broken index, which the loader reports.
fn shards(snapshot: &Path) -> BTreeSet<String> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let index =
        serde_json::from_slice::<Index>(&fs::read(snapshot.join(INDEX)).unwrap_or_default());
    index.map(|index| index.weight_map.into_values().collect()).unwrap_or_default()
}

/// The commit of `revision` if the cache has all of `part`, or else what the cache lacks.
pub fn cached_commit(cache: &Cache, revision: &str, part: Part) -> Result<String, String> {
    let mut commits = cache.commits();
    if let Some(commit) = cache.commit_of(revision).filter(|commit| commits.contains(commit)) {
        return check_snapshot(cache, &commit, part).map(|()| commit);
    }
    commits.retain(|commit| check_snapshot(cache, commit, part).is_ok());
    if commits.is_empty() {
        return Err("it is not cached".into());
    }
    let commits = some_of(&commits);
    Err(format!("{revision} is not cached; give a cached commit as the revision: {commits}"))
}

fn check_snapshot(cache: &Cache, commit: &str, part: Part) -> Result<(), String> {
    let snapshot = cache.snapshot(commit);
    let (lacking, advice) = match cache.listing(commit) {
        Some(listing) => {
            (missing(&snapshot, &listing, part).into_iter().map(Into::into).collect(), None)
        }
        None => (
            presumed_missing(cache, commit, part),
            Some(format!(" (if the model has no such file, load {})", snapshot.display())),
        ),
    };
    if lacking.is_empty() {
        return Ok(());
    }
    Err(format!("the cached copy lacks {}{}", some_of(&lacking), advice.unwrap_or_default()))
}

/// For a snapshot without a listing, such as transformers leaves.
fn presumed_missing(cache: &Cache, commit: &str, part: Part) -> Vec<String> {
    let snapshot = cache.snapshot(commit);
    let has = |name: &str| snapshot.join(name).is_file();
    if part == Part::Tokenizer {
        return Vec::from_iter((!has("tokenizer.json")).then(|| "tokenizer.json".into()));
    }
    let mut names =
        if has(INDEX) && !has(SINGLE) { shards(&snapshot) } else { [SINGLE.into()].into() };
    names.insert(CONFIG.into());
    names.extend(USUAL.into_iter().filter(|name| !cache.is_absent(commit, name)).map(Into::into));
    names.into_iter().filter(|name| !has(name)).collect()
}

fn some_of(names: &[String]) -> String {
    match names.split_at_checked(4) {
        Some((first, rest @ [_, ..])) => format!("{} and {} more", first.join(", "), rest.len()),
        _ => names.join(", "),
    }
}
