//! The LoRA adapters that an engine has, by name.
//!
//! An adapter is checked and packed on its caller's thread, and a request carries the one that it
//! names. So loading and unloading neither wait for steps nor touch a request in progress.

use std::any::Any;
use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Mutex, MutexGuard};

use rollick_core::{Adapter, RequestError};
use rollick_model::{Lora, LoraError, LoraFiles, LowRanks};

use crate::{Engine, random_seed};

const MAX_NAME_CHARS: usize = 256;

/// What an engine takes of adapters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LoraLimits {
    pub max_lora_rank: usize,
    /// How many may be loaded at a time.
    pub max_loras: usize,
}

/// Why an adapter was not loaded or unloaded. Nothing changed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum AdapterError {
    #[error("adapters need an engine with --enable-lora")]
    Disabled,
    #[error("an adapter's name must have 1 to {MAX_NAME_CHARS} characters")]
    Name,
    #[error("no adapter is called {0:?}")]
    Unknown(String),
    #[error("{0} adapters are loaded; unload one, or raise --max-loras")]
    Full(usize),
    #[error("{0}")]
    Files(String),
    #[error(transparent)]
    Invalid(#[from] LoraError),
}

type Pack = fn(&LowRanks) -> Box<dyn Any + Send + Sync>;

/// An engine's adapters.
pub struct Adapters {
    pub(crate) limits: LoraLimits,
    pack: Pack,
    engine: u64,
    named: Mutex<BTreeMap<String, Adapter>>,
}

impl Adapters {
    /// `pack` gives the form that the back end takes.
    pub fn new(max_lora_rank: usize, max_loras: usize, pack: Pack) -> Self {
        let limits = LoraLimits { max_lora_rank, max_loras };
        Self { limits, pack, engine: random_seed(), named: Mutex::default() }
    }

    fn named(&self) -> MutexGuard<'_, BTreeMap<String, Adapter>> {
        self.named.lock().expect("no holder panics")
    }
}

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

    pub(crate) fn check_adapter(&self, adapter: &Adapter) -> Result<(), RequestError> {
        match self.enabled() {
            Ok(adapters) if adapters.engine == adapter.engine() => Ok(()),
            _ => Err(RequestError { param: "adapter", problem: "is another engine's".into() }),
        }
    }

    fn enabled(&self) -> Result<&Adapters, AdapterError> {
        self.adapters.as_ref().ok_or(AdapterError::Disabled)
    }
}
