//! An adapter's folder.

use std::fs;
use std::path::Path;

use serde_json::Value;

use rollick_core::setting::MAX_LORA_RANK;

use crate::checkpoint::{Chosen, Watch};
use crate::{ModelError, NamedTensor, Schema, checkpoint, json};

const CONFIG: &str = "adapter_config.json";
const WEIGHTS: &str = "adapter_model.safetensors";
const MAX_CONFIG_BYTES: u64 = 16 << 20;
/// What the names and shapes of one matrix's factors may take.
const HEADER_BYTES: usize = 1024;

/// An adapter as PEFT saves it, not yet checked.
pub struct LoraFiles {
    /// That of adapter_config.json.
    pub config: Value,
    pub tensors: Vec<NamedTensor>,
}

impl LoraFiles {
    /// Copies the files into memory, unless they are too large for an adapter of that rank.
    pub fn read(schema: &Schema, dir: &Path, max_rank: usize) -> Result<Self, ModelError> {
        if !dir.is_dir() {
            return Err(ModelError::new(dir, "there is no such folder"));
        }
        let checked = |name: &str, most: u64, advice: &str| {
            let path = dir.join(name);
            match fs::metadata(&path).ok().filter(fs::Metadata::is_file).map(|file| file.len()) {
                None => {
                    Err(ModelError::new(dir, format!("no {name}; other formats are not supported")))
                }
                Some(bytes) if bytes <= most => Ok(path),
                Some(bytes) => {
                    let problem = format!("it has {bytes} bytes, and the limit is {most}{advice}");
                    Err(ModelError::new(&path, problem))
                }
            }
        };
        let read = |watch: &mut Watch| {
            watch.add(dir.join(CONFIG));
            watch.add(dir.join(WEIGHTS));
            let config = json::read(&checked(CONFIG, MAX_CONFIG_BYTES, "")?)?;
            let path = checked(
                WEIGHTS,
                most_bytes(schema, max_rank),
                &format!(" at this {MAX_LORA_RANK}"),
            )?;
            let shard = checkpoint::copy(&path).map_err(|error| ModelError::new(&path, error))?;
            let mut tensors = Vec::new();
            checkpoint::add_shard(&shard, |_| true, &mut tensors)
                .map_err(|problem| ModelError::new(&path, problem))?;
            Chosen::new(dir, vec![path], &tensors).check_torch(&[dir.join("adapter_model.bin")])?;
            Ok(Self { config, tensors })
        };
        Ok(Watch::during(read)?.0)
    }
}

/// Factors in f32 for every tensor, twice over for a vision tower. PEFT may add copies of the
/// embedding and the head.
fn most_bytes(schema: &Schema, max_rank: usize) -> u64 {
    let factors = |shape: &Vec<usize>| HEADER_BYTES + 4 * max_rank * shape.iter().sum::<usize>();
    let table = 4 * schema.config.vocab_size * schema.config.hidden_size;
    2 * (schema.shapes.values().map(factors).sum::<usize>() + table) as u64
}
