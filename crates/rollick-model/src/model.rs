//! A model that is ready for a back end.

use std::path::Path;

use crate::identity::Facet;
use crate::{ModelConfig, ModelError, NamedTensor, Schema, Weights, checkpoint};

/// A config and all its weights. Drop it once a back end has packed them.
pub struct Model {
    pub schema: Schema,
    pub weights: Weights,
}

impl Model {
    pub fn open(dir: &Path) -> Result<Self, ModelError> {
        let config = ModelConfig::load(dir)?;
        let tensors = checkpoint::map(&config, dir)?;
        Self::new(dir, config, tensors)
    }

    /// Takes only the config from the folder.
    pub fn with_tensors(dir: &Path, tensors: Vec<NamedTensor>) -> Result<Self, ModelError> {
        Self::new(dir, ModelConfig::load(dir)?, tensors)
    }

    fn new(dir: &Path, config: ModelConfig, tensors: Vec<NamedTensor>) -> Result<Self, ModelError> {
        let schema = Schema::new(config, &tensors);
        let weights =
            schema.check(tensors, Vec::new(), true).map_err(|error| ModelError::new(dir, error))?;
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
            let mut facets = config.identity().into_iter().zip(ModelConfig::load(dir)?.identity());
            if let Some((Facet { name, .. }, _)) = facets.find(|(own, other)| own != other) {
                let problem = format!("config.json has another {name}, which no update can change");
                return Err(ModelError::new(dir, problem));
            }
        }
        checkpoint::read(config, dir, complete)
    }
}
