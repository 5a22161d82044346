//! Compares tensors with what `torch.save` wrote: a zip file with an entry for each tensor's bytes.
//! Its names are in a pickle, which is never read.

use std::collections::HashSet;

use half::{bf16, f16};
use rawzip::ZipArchive;

use crate::tensor::Bytes;
use crate::{DType, NamedTensor};

/// Whether the files have the values of every tensor, as they are or in f32.
pub(super) fn contain(files: &[Bytes], tensors: &[NamedTensor]) -> Result<bool, rawzip::Error> {
    let archives = files.iter().map(|file| ZipArchive::from_slice((**file).as_ref()));
    let archives = archives.collect::<Result<Vec<_>, _>>()?;
    let (mut checksums, mut entries) = (HashSet::new(), Vec::new());
    for archive in &archives {
        for entry in archive.entries() {
            let entry = entry?;
            checksums.insert((entry.uncompressed_size_hint(), entry.crc32()));
            entries.push(archive.get_entry(entry.wayfinder())?.data());
        }
    }
    Ok(tensors.iter().all(|tensor| {
        checksums.contains(&(tensor.bytes().len() as u64, crc32fast::hash(tensor.bytes())))
            || entries.iter().any(|entry| rounds_to(entry, tensor))
    }))
}

/// DeepSpeed's zero_to_fp32.py writes a checkpoint's own weights beside it, before their rounding.
fn rounds_to(floats: &[u8], tensor: &NamedTensor) -> bool {
    let round: fn(f32) -> [u8; 2] = match tensor.dtype {
        DType::Bf16 => |x| bf16::from_f32(x).to_le_bytes(),
        DType::F16 => |x| f16::from_f32(x).to_le_bytes(),
        DType::F32 => return false,
    };
    let rounded = floats.as_chunks().0.iter().map(|&float| round(f32::from_le_bytes(float)));
    floats.len() == 2 * tensor.bytes().len()
        && rounded.eq(tensor.bytes().as_chunks().0.iter().copied())
}
