//! Other weights in a folder than those that are loaded.
//!
//! A save leaves the files of an earlier one in another format where they are, and transformers
//! then prefers by name, however stale. Times can tell which save was last, but a copy or a download
//! makes them up. So they never choose other files: they only decide between a warning and a refusal.
//! In the Hub's cache they decide nothing, since the files of a commit arrive in any order.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use rollick_core::setting::REVISION;

use super::files::{Files, INDEX, shards_of};
use super::{LFS_POINTER, add_shard, mapping, torch};
use crate::tensor::Bytes;
use crate::{ModelError, NamedTensor};

const ADAPTER: [&str; 2] = ["adapter_model.safetensors", "adapter_model.bin"];
const REMOVE: &str = "remove the files that you do not mean";
/// A copy of a small folder writes all its files within this time, in any order.
const ONE_COPY: Duration = Duration::from_secs(1);

/// The files that are loaded, and their tensors.
pub(crate) struct Chosen<'a> {
    dir: &'a Path,
    paths: Vec<PathBuf>,
    tensors: &'a [NamedTensor],
}

impl<'a> Chosen<'a> {
    pub fn new(dir: &'a Path, paths: Vec<PathBuf>, tensors: &'a [NamedTensor]) -> Self {
        Self { dir, paths, tensors }
    }

    pub(super) fn check_model(&self, files: &Files) -> Result<(), ModelError> {
        self.check_adapter()?;
        if files.named {
            return Ok(());
        }
        let mut sets = numbered(self.dir, "model-", ".safetensors");
        match &files.index {
            Some(index) => {
                if !self.came_with(&files.shards) {
                    warn_of_half_a_save(&files.shards, index);
                }
                sets.retain(|_, set| !set.iter().any(|shard| files.shards.contains(shard)));
            }
            None => {
                let mut listed = shards_of(self.dir, &self.dir.join(INDEX)).unwrap_or_default();
                listed.retain(|shard| shard.exists() && !self.paths.contains(shard));
                sets.retain(|_, set| *set != listed);
                let may_be_meant = self.came_with(&listed) || !self.is_newer_than(&listed);
                self.check_shards(&listed, may_be_meant)?;
            }
        }
        for (count, set) in sets {
            // An index is written last, so it leaves out other shards unless a whole save followed it.
            let followed = |shard| !self.is_newer_than(std::slice::from_ref(shard));
            let may_be_meant = match files.index {
                Some(_) => set.len() == count && set.iter().all(followed),
                None => set.iter().any(followed),
            };
            self.check_shards(&set, may_be_meant && !self.came_with(&set))?;
        }
        self.check_torch(&[self.dir.join("pytorch_model.bin")])?;
        let sets = numbered(self.dir, "pytorch_model-", ".bin");
        sets.values().try_for_each(|set| self.check_torch(set))
    }

    /// Only the times tell an adapter's base from the model that it was merged into.
    fn check_adapter(&self) -> Result<(), ModelError> {
        let config = self.dir.join("adapter_config.json");
        let mut adapter = Vec::from(ADAPTER.map(|name| self.dir.join(name)));
        adapter.retain(|path| path.exists());
        if !adapter.is_empty() && (self.came_with(&adapter) || !self.is_newer_than(&adapter)) {
            let advice = "move the adapter to a folder of its own, and then load it as an adapter \
                or merge it into the model";
            return Err(self.refuse(&adapter, advice));
        }
        adapter.extend(config.exists().then_some(config));
        if !adapter.is_empty() {
            self.warn(&adapter, "that is right only if the adapter was merged into them");
        }
        Ok(())
    }

    fn check_shards(&self, shards: &[PathBuf], may_be_meant: bool) -> Result<(), ModelError> {
        if shards.is_empty() || self.is_same_as(shards).unwrap_or(false) {
            return Ok(());
        }
        if may_be_meant {
            return Err(self.refuse(shards, REMOVE));
        }
        self.warn(shards, REMOVE);
        Ok(())
    }

    fn is_same_as(&self, shards: &[PathBuf]) -> Option<bool> {
        let own = BTreeMap::from_iter(self.tensors.iter().map(|tensor| (&*tensor.name, tensor)));
        let mut others = Vec::new();
        for shard in map_all(shards)? {
            add_shard(&shard, |name| own.contains_key(name), &mut others).ok()?;
        }
        let same = others.iter().all(|other| own[&*other.name].same_values(other));
        Some(same && others.len() == own.len())
    }

    /// Many published models have their weights in both formats, and older ones are just left over.
    pub fn check_torch(&self, paths: &[PathBuf]) -> Result<(), ModelError> {
        if self.is_newer_than(paths) || self.came_with(paths) {
            return Ok(());
        }
        let is_harmless = |files: Vec<Bytes>| {
            files.iter().all(|file| (**file).as_ref().starts_with(LFS_POINTER))
                || torch::contain(&files, self.tensors).unwrap_or(false)
        };
        match map_all(paths).is_some_and(is_harmless) {
            true => Ok(()),
            false => Err(self.refuse(paths, &format!("only safetensors can be loaded; {REMOVE}"))),
        }
    }

    /// Whether they and the loaded files are one commit in the Hub's cache.
    fn came_with(&self, others: &[PathBuf]) -> bool {
        let is_cached = |path: &PathBuf| {
            fs::read_link(path)
                .is_ok_and(|to| to.parent().is_some_and(|dir| dir.ends_with("blobs")))
        };
        self.paths.iter().chain(others).all(is_cached)
    }

    /// True if there are no such files.
    fn is_newer_than(&self, others: &[PathBuf]) -> bool {
        let last = |paths: &[PathBuf]| paths.iter().filter_map(|path| written(path)).max();
        last(&self.paths) > last(others)
    }

    fn refuse(&self, others: &[PathBuf], advice: &str) -> ModelError {
        let way = match self.came_with(others) {
            true => format!(", in a copy of the folder, or give another {REVISION}"),
            false => String::new(),
        };
        let (own, others) = (self.name(&self.paths), self.name(others));
        let problem = format!("it is not clear whether to load {own} or {others}");
        ModelError::new(self.dir, format!("{problem}; {advice}{way}"))
    }

    fn warn(&self, others: &[PathBuf], advice: &str) {
        let (dir, own, others) = (self.dir.display(), self.name(&self.paths), self.name(others));
        tracing::warn!("{dir}: loading the weights of {own}, and not {others}; {advice}");
    }

    fn name(&self, paths: &[PathBuf]) -> String {
        let first = paths[0].strip_prefix(self.dir).unwrap_or(&paths[0]);
        match paths.len() {
            1 => format!("{first:?}"),
            count => format!("{first:?} (one of {count} files)"),
        }
    }
}

/// A save over an earlier one writes the shards in order, and then the index. But a user who edits
/// the first shard leaves the same times.
fn warn_of_half_a_save(shards: &[PathBuf], index: &Path) {
    let after_index = |shard: &PathBuf| written(shard)?.duration_since(written(index)?).ok();
    if let [first, .., last] = shards
        && after_index(first) > Some(ONE_COPY)
        && written(last) <= written(index)
    {
        tracing::warn!(
            "{first:?} was written after the index and {last:?} before it; if a save was cut \
            short, the shards are of two checkpoints"
        );
    }
}

fn written(path: &Path) -> Option<SystemTime> {
    fs::metadata(path).ok()?.modified().ok()
}

/// A file that cannot be read to its end just differs.
fn map_all(paths: &[PathBuf]) -> Option<Vec<Bytes>> {
    paths.iter().map(|path| mapping::map(path, Arc::default()).ok()).collect()
}

/// The files named like `model-00001-of-00003.safetensors`, by the count in their name.
fn numbered(dir: &Path, prefix: &str, suffix: &str) -> BTreeMap<usize, Vec<PathBuf>> {
    let count = |path: &Path| {
        let numbers = path.file_name()?.to_str()?.strip_prefix(prefix)?.strip_suffix(suffix)?;
        let (number, count) = numbers.split_once("-of-")?;
        number.parse::<usize>().and(count.parse()).ok()
    };
    let mut sets: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for path in fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path()) {
        if let Some(count) = count(&path) {
            sets.entry(count).or_default().push(path);
        }
    }
    sets.values_mut().for_each(|set| set.sort());
    sets
}
