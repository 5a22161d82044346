//! The safetensors files of a model, mapped into memory.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::ops::Range;
use std::path::{Component, Path, PathBuf};

use memmap2::Mmap;
use safetensors::{Dtype, SafeTensors};
use serde::Deserialize;

use crate::{DType, ModelError, Tensor, json};

const SINGLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, PathBuf>,
}

struct Entry {
    shard: usize,
    dtype: Dtype,
    shape: Vec<usize>,
    bytes: Range<usize>,
}

pub(crate) struct Checkpoint {
    pub dir: PathBuf,
    shards: Vec<(PathBuf, Mmap)>,
    entries: BTreeMap<String, Entry>,
}

impl Checkpoint {
    pub fn open(dir: &Path) -> Result<Self, ModelError> {
        let mut checkpoint = Self { dir: dir.into(), shards: Vec::new(), entries: BTreeMap::new() };
        for name in shard_names(dir)? {
            let path = dir.join(name);
            checkpoint.add_shard(&path).map_err(|problem| ModelError::new(&path, problem))?;
        }
        Ok(checkpoint)
    }

    fn add_shard(&mut self, path: &Path) -> Result<(), String> {
        // SAFETY: a map is sound while nobody rewrites the file. It is held only during loading.
        let map = File::open(path).and_then(|file| unsafe { Mmap::map(&file) });
        let map = map.map_err(|error| error.to_string())?;
        if map.starts_with(b"version https://git-lfs") {
            return Err("this is a Git LFS pointer, not the weights; run `git lfs pull`".into());
        }
        let (header_len, metadata) = SafeTensors::read_metadata(&map)
            .map_err(|error| format!("truncated, or not a safetensors file ({error})"))?;
        let data = size_of::<u64>() + header_len;
        for (name, info) in metadata.tensors() {
            let entry = Entry {
                shard: self.shards.len(),
                dtype: info.dtype,
                shape: info.shape.clone(),
                bytes: data + info.data_offsets.0..data + info.data_offsets.1,
            };
            if self.entries.insert(name.clone(), entry).is_some() {
                return Err(format!("tensor {name:?} is in another shard too"));
            }
        }
        self.shards.push((path.into(), map));
        Ok(())
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.entries.keys().map(String::as_str)
    }

    pub fn contains(&self, name: &str) -> bool {
        self.entries.contains_key(name)
    }

    /// The vector or matrix of this name, which must have this shape.
    pub fn tensor(&self, name: &str, shape: &[usize]) -> Result<Tensor<'_>, ModelError> {
        let missing = || ModelError::new(&self.dir, format!("tensor {name} is missing"));
        let entry = self.entries.get(name).ok_or_else(missing)?;
        let (path, map) = &self.shards[entry.shard];
        let refuse = |problem| Err(ModelError::new(path, format!("tensor {name} {problem}")));
        let dtype = match entry.dtype {
            Dtype::F32 => DType::F32,
            Dtype::BF16 => DType::Bf16,
            Dtype::F16 => DType::F16,
            other => return refuse(format!("is {other}; only F32, BF16 and F16 are supported")),
        };
        if entry.shape != shape {
            return refuse(format!(
                "has shape {:?}, but config.json implies {shape:?}",
                entry.shape
            ));
        }
        let (&columns, outer) = shape.split_last().expect("a vector or a matrix");
        Ok(Tensor {
            dtype,
            rows: outer.iter().product(),
            columns,
            bytes: &map[entry.bytes.clone()],
        })
    }
}

/// A single file wins over an index, as in transformers.
fn shard_names(dir: &Path) -> Result<BTreeSet<PathBuf>, ModelError> {
    if dir.join(SINGLE).exists() {
        return Ok([SINGLE.into()].into());
    }
    let path = dir.join(INDEX);
    if !path.exists() {
        let problem = format!("no {SINGLE} or {INDEX}; other weight formats are not supported");
        return Err(ModelError::new(dir, problem));
    }
    let names: BTreeSet<_> = json::read::<Index>(&path)?.weight_map.into_values().collect();
    let inside = |name: &&PathBuf| name.components().all(|c| matches!(c, Component::Normal(_)));
    match names.iter().find(|name| !inside(name)) {
        Some(name) => Err(ModelError::new(&path, format!("shard {name:?} is outside the folder"))),
        None => Ok(names),
    }
}
