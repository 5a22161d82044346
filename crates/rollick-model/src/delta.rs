//! SkyRL's delta checkpoints. Each version has, for each tensor that changed, the XOR of its bytes
//! with those of the version before, compressed with zstd.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use safetensors::SafeTensors;
use serde::Deserialize;
use twox_hash::XxHash3_128;

use crate::{ModelConfig, ModelError, NamedTensor, checkpoint, json};

#[derive(Deserialize)]
struct Manifest {
    version: u64,
    base_version: u64,
    tensors: Vec<Record>,
}

#[derive(Deserialize)]
struct Record {
    name: String,
    payload_file: PathBuf,
    payload_key: String,
    /// Of the tensor's new bytes.
    checksum: String,
    checksum_algorithm: String,
}

/// A checkpoint in memory, which follows a trainer's deltas.
pub struct PatchedCheckpoint {
    config: ModelConfig,
    tensors: BTreeMap<String, NamedTensor>,
    version: u64,
    /// Where its deltas came from.
    sync_dir: Option<PathBuf>,
}

impl PatchedCheckpoint {
    /// Version 0 is the checkpoint in `dir`.
    pub fn read(config: &ModelConfig, dir: &Path) -> Result<Self, ModelError> {
        let tensors = checkpoint::read(config, dir, true)?.into_iter();
        let tensors = tensors.map(|tensor| (tensor.name.clone(), tensor)).collect();
        Ok(Self { config: config.clone(), tensors, version: 0, sync_dir: None })
    }

    pub fn tensors(&self) -> Vec<NamedTensor> {
        self.tensors.values().cloned().collect()
    }

    /// Where that version's delta is.
    pub fn folder(sync_dir: &Path, version: u64) -> PathBuf {
        sync_dir.join(format!("delta-{version:08}"))
    }

    /// Applies the versions in `sync_dir` up to `target`. Each is all or nothing.
    pub fn advance(&mut self, sync_dir: &Path, target: u64) -> Result<(), ModelError> {
        if let Some(earlier) = self.sync_dir.as_ref().filter(|&earlier| earlier != sync_dir) {
            return Err(ModelError::new(
                sync_dir,
                format!("the earlier deltas came from {earlier:?}"),
            ));
        }
        if target < self.version {
            let problem =
                format!("version {} is applied already, which is past {target}", self.version);
            return Err(ModelError::new(sync_dir, problem));
        }
        while self.version < target {
            let changed = self.next(&Self::folder(sync_dir, self.version + 1))?;
            self.tensors.extend(changed.into_iter().map(|tensor| (tensor.name.clone(), tensor)));
            (self.version, self.sync_dir) = (self.version + 1, Some(sync_dir.into()));
        }
        Ok(())
    }

    /// The tensors that the next version changes.
    fn next(&self, dir: &Path) -> Result<Vec<NamedTensor>, ModelError> {
        let path = dir.join("manifest.json");
        let Manifest { version, base_version, mut tensors } = json::read(&path)?;
        if (base_version, version) != (self.version, self.version + 1) {
            let own = self.version;
            let problem =
                format!("it leads from version {base_version} to {version}, not from {own}");
            return Err(ModelError::new(&path, problem));
        }
        tensors.retain(|record| self.config.uses(&record.name));
        let mut changed = Vec::new();
        for records in tensors.chunk_by(|a, b| a.payload_file == b.payload_file) {
            let name = &records[0].payload_file;
            if !checkpoint::stays_inside(name) {
                return Err(ModelError::new(
                    &path,
                    format!("payload {name:?} is outside the folder"),
                ));
            }
            let path = dir.join(name);
            let bytes = std::fs::read(&path).map_err(|error| ModelError::new(&path, error))?;
            let payloads = SafeTensors::deserialize(&bytes).map_err(|error| {
                ModelError::new(&path, format!("truncated, or not a safetensors file ({error})"))
            })?;
            for record in records {
                changed.push(self.patch(record, &payloads).map_err(|problem| {
                    ModelError::new(&path, format!("tensor {:?} {problem}", record.name))
                })?);
            }
        }
        Ok(changed)
    }

    fn patch(&self, record: &Record, payloads: &SafeTensors) -> Result<NamedTensor, String> {
        let old = self.tensors.get(&record.name).ok_or("is not in the served checkpoint")?;
        if record.checksum_algorithm != "xxh3-128" {
            return Err(format!("has a checksum of {:?}, not xxh3-128", record.checksum_algorithm));
        }
        let payload = payloads.tensor(&record.payload_key).or(Err("has no payload"))?;
        let mut bytes = zstd::bulk::decompress(payload.data(), old.bytes().len())
            .map_err(|error| format!("cannot be decompressed: {error}"))?;
        bytes.iter_mut().zip(old.bytes()).for_each(|(new, old)| *new ^= old);
        let checksum = format!("{:032x}", XxHash3_128::oneshot(&bytes));
        if bytes.len() != old.bytes().len() || checksum != record.checksum {
            return Err(
                "fails its checksum; serve the checkpoint that the trainer started from".into()
            );
        }
        Ok(NamedTensor { data: Arc::new(bytes), ..old.clone() })
    }
}
