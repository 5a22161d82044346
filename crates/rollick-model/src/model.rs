//! A model that is ready for a back end.

use std::path::Path;

use crate::checkpoint::{CHANGED, Watch};
use crate::identity::Facet;
use crate::{ModelConfig, ModelError, NamedTensor, Schema, Weights, checkpoint, digest};

/// A config and all its weights. Once a back end has packed them, check that they are unchanged,
/// and drop it.
pub struct Model {
    pub schema: Schema,
    pub weights: Weights,
}

impl Model {
    pub fn open(dir: &Path) -> Result<Self, ModelError> {
        let (mut model, watch) = Watch::during(|watch| {
            watch.add(dir.join("config.json"));
            let config = ModelConfig::load(dir)?;
            let tensors = checkpoint::map(&config, dir, watch)?;
            Self::new(dir, config, tensors)
        })?;
        model.weights.mapped = Some((dir.into(), watch));
        Ok(model)
    }

    /// Fails if what a back end has packed may not be what [`Model::open`] found and hashed.
    pub fn check_unchanged(&self) -> Result<(), ModelError> {
        let Some((dir, watch)) = &self.weights.mapped else { return Ok(()) };
        // A file's times miss a write through a map, or one that had begun before.
        let again = digest::all(&self.weights.tensors);
        watch.check()?;
        match again.iter().find(|&(name, digest)| self.weights.digests[name] != *digest) {
            Some((name, _)) => Err(ModelError::new(dir, format!("tensor {name}: {CHANGED}"))),
            None => Ok(()),
        }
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
