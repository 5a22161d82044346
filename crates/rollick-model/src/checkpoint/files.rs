//! Which files transformers would load from a folder.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path, PathBuf};

use serde::Deserialize;

use super::Watch;
use crate::{ModelError, json};

const SINGLE: &str = "model.safetensors";
pub(super) const INDEX: &str = "model.safetensors.index.json";

#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, PathBuf>,
}

#[derive(Deserialize)]
struct Config {
    transformers_weights: Option<String>,
}

/// One set of weights.
pub(super) struct Files {
    pub shards: Vec<PathBuf>,
    pub index: Option<PathBuf>,
    /// config.json names them.
    pub named: bool,
}

impl Files {
    /// The file that config.json names, or else the single file, or else those of the index.
    pub fn find(dir: &Path, watch: &mut Watch) -> Result<Self, ModelError> {
        let config = dir.join("config.json");
        let named = config.exists().then(|| json::read::<Config>(&config)).transpose()?;
        let named = named.and_then(|config| config.transformers_weights);
        if let Some(name) = named.as_ref().filter(|name| !stays_inside(Path::new(name))) {
            let problem = format!("transformers_weights {name:?} is outside the folder");
            return Err(ModelError::new(&config, problem));
        }
        let usual = [SINGLE, INDEX].into_iter().find(|name| dir.join(name).exists());
        let Some(name) = named.as_deref().or(usual) else {
            let problem = format!("no {SINGLE} or {INDEX}; other weight formats are not supported");
            return Err(ModelError::new(dir, problem));
        };
        let index = name.ends_with(".index.json").then(|| dir.join(name));
        let shards = match &index {
            Some(index) => {
                watch.add(index.clone());
                shards_of(dir, index)?
            }
            None => vec![dir.join(name)],
        };
        shards.iter().for_each(|shard| watch.add(shard.clone()));
        Ok(Self { shards, index, named: named.is_some() })
    }
}

pub(super) fn shards_of(dir: &Path, index: &Path) -> Result<Vec<PathBuf>, ModelError> {
    let names: BTreeSet<_> = json::read::<Index>(index)?.weight_map.into_values().collect();
    match names.iter().find(|name| !stays_inside(name)) {
        Some(name) => Err(ModelError::new(index, format!("shard {name:?} is outside the folder"))),
        None => Ok(names.iter().map(|name| dir.join(name)).collect()),
    }
}

/// Whether joining it to a folder gives a path in that folder.
pub(crate) fn stays_inside(name: &Path) -> bool {
    name.components().all(|part| matches!(part, Component::Normal(_)))
}
