//! A model that is ready for a back end.

use std::path::Path;

use crate::{ModelConfig, ModelError, NamedTensor, Schema, Weights, checkpoint};

/// A config and all its weights. Drop it once a back end has packed them.
pub struct Model {
    pub schema: Schema,
    pub weights: Weights,
}

impl Model {
    pub fn open(dir: &Path) -> Result<Self, ModelError> {
        let config = ModelConfig::load(dir)?;
        Self::new(dir, config, checkpoint::map(dir)?)
    }

    /// Takes only the config from the folder.
    pub fn with_tensors(dir: &Path, tensors: Vec<NamedTensor>) -> Result<Self, ModelError> {
        Self::new(dir, ModelConfig::load(dir)?, tensors)
    }

    fn new(dir: &Path, config: ModelConfig, tensors: Vec<NamedTensor>) -> Result<Self, ModelError> {
        let schema = Schema::new(config, &tensors);
        let weights = schema.check(tensors, true).map_err(|error| ModelError::new(dir, error))?;
        Ok(Self { schema, weights })
    }

    /// The tensors of another checkpoint of a model with this config, copied into memory.
    pub fn read_update(
        config: &ModelConfig,
        dir: &Path,
        complete: bool,
    ) -> Result<Vec<NamedTensor>, ModelError> {
        if !dir.is_dir() {
            return Err(ModelError::new(dir, "there is no such folder"));
        }
        if dir.join("config.json").exists() {
            let other = ModelConfig::load(dir)?;
            let heads = |config: &ModelConfig| (config.num_heads, config.num_kv_heads);
            let differences = [
                ("rope", other.rope != config.rope),
                ("rms_norm_eps", other.rms_norm_eps != config.rms_norm_eps),
                ("count of heads", heads(&other) != heads(config)),
                ("count of layers or sliding window", other.windows != config.windows),
            ];
            if let Some((what, _)) = differences.into_iter().find(|&(_, differs)| differs) {
                let problem = format!("config.json has another {what}, which no update can change");
                return Err(ModelError::new(dir, problem));
            }
        }
        checkpoint::read(dir, complete)
    }
}
