//! The safetensors files of a model.

mod files;
mod mapping;
mod rivals;
mod torch;
mod watch;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::Path;
use std::sync::Arc;

use safetensors::{Dtype, SafeTensors};

use self::files::Files;
pub(crate) use self::files::stays_inside;
pub(crate) use self::rivals::Chosen;
pub(crate) use self::watch::{CHANGED, Watch, copy};
use crate::layouts::unwrapped;
use crate::names::EMBEDDING;
use crate::tensor::{Bytes, Slice};
use crate::{DType, ModelConfig, ModelError, NamedTensor};

const LFS_POINTER: &[u8] = b"version https://git-lfs";

/// Maps the files, for a model that is loaded at once. The caller checks `watch` afterwards.
pub(crate) fn map(
    config: &ModelConfig,
    dir: &Path,
    watch: &mut Watch,
) -> Result<Vec<NamedTensor>, ModelError> {
    let faulted = watch.faulted.clone();
    tensors(config, dir, true, watch, |path| mapping::map(path, faulted.clone()))
}

/// Copies the files into memory: a trainer may write them again before an update's turn comes.
pub(crate) fn read(
    config: &ModelConfig,
    dir: &Path,
    complete: bool,
) -> Result<Vec<NamedTensor>, ModelError> {
    Ok(Watch::during(|watch| tensors(config, dir, complete, watch, copy))?.0)
}

/// A `complete` checkpoint may have other tensors too, such as a value head. In a partial one, they
/// could be misnamed ones of the model, so they are left for the check to refuse.
fn tensors(
    config: &ModelConfig,
    dir: &Path,
    complete: bool,
    watch: &mut Watch,
    open: impl Fn(&Path) -> io::Result<Bytes>,
) -> Result<Vec<NamedTensor>, ModelError> {
    let files = Files::find(dir, watch)?;
    let (mut tensors, mut foreign) = (Vec::new(), Vec::new());
    for path in &files.shards {
        let shard = open(path).map_err(|error| ModelError::new(path, error))?;
        let wanted = |name: &str| {
            let own = unwrapped(name);
            let is_foreign = complete && !own.starts_with("model.") && !own.starts_with("lm_head");
            if is_foreign && config.uses(name) {
                foreign.push(name.to_owned());
            }
            !is_foreign && config.uses(name)
        };
        add_shard(&shard, wanted, &mut tensors)
            .map_err(|problem| ModelError::new(path, problem))?;
    }
    if complete {
        // Beside the model's own tensors, a wrapper's are another model's, such as a running average.
        let names = BTreeSet::from_iter(tensors.iter().map(|tensor| tensor.name.clone()));
        let is_second = |tensor: &mut NamedTensor| {
            let own = unwrapped(&tensor.name);
            own != tensor.name && names.contains(&*own)
        };
        foreign.extend(tensors.extract_if(.., is_second).map(|tensor| tensor.name));
    }
    let has_body = tensors.iter().any(|tensor| unwrapped(&tensor.name).starts_with("model."));
    if let Some(prefix) = foreign.iter().find_map(|name| name.strip_suffix(EMBEDDING))
        && !has_body
    {
        let problem = format!("the tensors' names start with {prefix:?}; save the model inside it");
        return Err(ModelError::new(dir, problem));
    }
    let paths = files.index.iter().chain(&files.shards).cloned().collect();
    Chosen::new(dir, paths, &tensors).check_model(&files)?;
    for name in foreign {
        tracing::warn!("tensor {name:?} is not part of the language model, and is not loaded");
    }
    Ok(tensors)
}

pub(crate) fn add_shard(
    shard: &Bytes,
    mut wanted: impl FnMut(&str) -> bool,
    tensors: &mut Vec<NamedTensor>,
) -> Result<(), String> {
    let bytes = (**shard).as_ref();
    if bytes.starts_with(LFS_POINTER) {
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
