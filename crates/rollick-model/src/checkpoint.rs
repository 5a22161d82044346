//! The safetensors files of a model.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use memmap2::Mmap;
use safetensors::{Dtype, SafeTensors};
use serde::Deserialize;

use crate::tensor::{Bytes, Slice};
use crate::{DType, ModelConfig, ModelError, NamedTensor, json};

const SINGLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, PathBuf>,
}

/// Maps the files, for a model that is loaded at once.
pub(crate) fn map(config: &ModelConfig, dir: &Path) -> Result<Vec<NamedTensor>, ModelError> {
    // SAFETY: a map is sound while nobody rewrites the file. It is held only during loading.
    tensors(config, dir, true, |path| Ok(Arc::new(unsafe { Mmap::map(&File::open(path)?) }?)))
}

/// Copies the files into memory: a trainer may write them again before an update's turn comes.
pub(crate) fn read(
    config: &ModelConfig,
    dir: &Path,
    complete: bool,
) -> Result<Vec<NamedTensor>, ModelError> {
    tensors(config, dir, complete, |path| Ok(Arc::new(std::fs::read(path)?)))
}

/// A `complete` checkpoint may have other tensors too, such as a value head. In a partial one, they
/// could be misnamed ones of the model, so they are left for the check to refuse.
fn tensors(
    config: &ModelConfig,
    dir: &Path,
    complete: bool,
    open: impl Fn(&Path) -> io::Result<Bytes>,
) -> Result<Vec<NamedTensor>, ModelError> {
    let mut tensors = Vec::new();
    for name in shard_names(dir)? {
        let path = dir.join(name);
        let shard = open(&path).map_err(|error| ModelError::new(&path, error))?;
        let wanted = |name: &str| {
            let foreign = complete && !name.starts_with("model.") && !name.starts_with("lm_head");
            if foreign && config.uses(name) {
                tracing::warn!(
                    "tensor {name:?} is not part of the language model, and is not loaded"
                );
            }
            !foreign && config.uses(name)
        };
        add_shard(&shard, wanted, &mut tensors)
            .map_err(|problem| ModelError::new(&path, problem))?;
    }
    Ok(tensors)
}

pub(crate) fn add_shard(
    shard: &Bytes,
    wanted: impl Fn(&str) -> bool,
    tensors: &mut Vec<NamedTensor>,
) -> Result<(), String> {
    let bytes = (**shard).as_ref();
    if bytes.starts_with(b"version https://git-lfs") {
        return Err("this is a Git LFS pointer, not the weights; run `git lfs pull`".into());
    }
    let (header_len, metadata) = SafeTensors::read_metadata(bytes).map_err(|error| {
        first_cut_tensor(bytes).map_or_else(
            || format!("truncated, or not a safetensors file ({error})"),
            |name| format!("truncated, in tensor {name:?}"),
        )
    })?;
    let start = size_of::<u64>() + header_len;
    for (name, info) in BTreeMap::from_iter(metadata.tensors()) {
        if !wanted(&name) {
            continue;
        }
        let dtype = match info.dtype {
            Dtype::F32 => DType::F32,
            Dtype::BF16 => DType::Bf16,
            Dtype::F16 => DType::F16,
            other => {
                return Err(format!(
                    "tensor {name} is {other}; only F32, BF16 and F16 are supported"
                ));
            }
        };
        let data = Slice(shard.clone(), start + info.data_offsets.0..start + info.data_offsets.1);
        tensors.push(NamedTensor { name, dtype, shape: info.shape.clone(), data: Arc::new(data) });
    }
    Ok(())
}

/// The tensor in which a file with a whole header ends.
fn first_cut_tensor(bytes: &[u8]) -> Option<String> {
    let (header_len, rest) = bytes.split_first_chunk()?;
    let (header, data) = rest.split_at_checked(u64::from_le_bytes(*header_len) as usize)?;
    let metadata: safetensors::tensor::Metadata = serde_json::from_slice(header).ok()?;
    let cut = metadata.tensors().into_iter().filter(|(_, info)| info.data_offsets.1 > data.len());
    cut.min_by_key(|(_, info)| info.data_offsets).map(|(name, _)| name)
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
    match names.iter().find(|name| !stays_inside(name)) {
        Some(name) => Err(ModelError::new(&path, format!("shard {name:?} is outside the folder"))),
        None => Ok(names),
    }
}

/// Whether joining it to a folder gives a path in that folder.
pub(crate) fn stays_inside(name: &Path) -> bool {
    name.components().all(|part| matches!(part, Component::Normal(_)))
}
