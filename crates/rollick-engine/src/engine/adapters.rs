//! Loading and unloading adapters.

use std::collections::BTreeMap;
use std::path::Path;

use rollick_core::Adapter;
use rollick_model::{Lora, LoraFiles};

use super::Engine;
use crate::adapters::MAX_NAME_CHARS;
use crate::{AdapterError, Adapters};

impl Engine {
    /// Reads a folder that PEFT saved, for [`Engine::load_adapter`].
    pub fn read_adapter(&self, dir: &Path) -> Result<LoraFiles, AdapterError> {
        LoraFiles::read(&self.schema, dir, self.enabled()?.limits.max_lora_rank)
            .map_err(|error| AdapterError::Files(error.to_string()))
    }

    /// Gives `name` to this adapter, in place of any that had it. Requests that were made with that
    /// one keep it. Adapters outlast sleeps and updates of the base.
    pub fn load_adapter(&self, name: &str, files: LoraFiles) -> Result<Adapter, AdapterError> {
        let adapters = self.enabled()?;
        if !(1..=MAX_NAME_CHARS).contains(&name.chars().count()) {
            return Err(AdapterError::Name);
        }
        let base = self.board.lock().digests.clone();
        let lora = Lora::new(
            &self.schema,
            &base,
            &files.config,
            files.tensors,
            adapters.limits.max_lora_rank,
        )?;
        let adapter =
            Adapter::new(lora.digest(), adapters.engine, (adapters.pack)(&lora.low_ranks()));
        let mut named = adapters.named();
        if named.len() == adapters.limits.max_loras && !named.contains_key(name) {
            return Err(AdapterError::Full(named.len()));
        }
        named.insert(name.into(), adapter.clone());
        Ok(adapter)
    }

    /// Frees the name at once, and the memory when its last request has ended.
    pub fn unload_adapter(&self, name: &str) -> Result<(), AdapterError> {
        let removed = self.enabled()?.named().remove(name);
        removed.map(drop).ok_or_else(|| AdapterError::Unknown(name.into()))
    }

    /// The adapter of that name, for [`Request::adapter`](rollick_core::Request::adapter).
    pub fn adapter(&self, name: &str) -> Result<Adapter, AdapterError> {
        let adapter = self.enabled()?.named().get(name).cloned();
        adapter.ok_or_else(|| AdapterError::Unknown(name.into()))
    }

    /// All that are loaded, by name.
    pub fn adapters(&self) -> BTreeMap<String, Adapter> {
        self.adapters.as_ref().map(|adapters| adapters.named().clone()).unwrap_or_default()
    }

    fn enabled(&self) -> Result<&Adapters, AdapterError> {
        self.adapters.as_ref().ok_or(AdapterError::Disabled)
    }
}
