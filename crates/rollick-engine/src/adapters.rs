//! The LoRA adapters that an engine has, by name.
//!
//! An adapter is checked and packed on its caller's thread, and a request carries the one that it
//! names. So loading and unloading neither wait for steps nor touch a request in progress.

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard};

use rollick_core::Adapter;
use rollick_core::setting::{ENABLE_LORA, MAX_LORAS};
use rollick_model::{LoraError, LowRanks};

use crate::random_seed;

pub(crate) const MAX_NAME_CHARS: usize = 256;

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
    #[error("adapters need an engine with {ENABLE_LORA}")]
    Disabled,
    #[error("an adapter's name must have 1 to {MAX_NAME_CHARS} characters")]
    Name,
    #[error("no adapter is called {0:?}")]
    Unknown(String),
    #[error("{0} adapters are loaded; unload one, or raise {MAX_LORAS}")]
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
    pub(crate) pack: Pack,
    pub(crate) engine: u64,
    named: Mutex<BTreeMap<String, Adapter>>,
}

impl Adapters {
    /// `pack` gives the form that the back end takes.
    pub fn new(max_lora_rank: usize, max_loras: usize, pack: Pack) -> Self {
        let limits = LoraLimits { max_lora_rank, max_loras };
        Self { limits, pack, engine: random_seed(), named: Mutex::default() }
    }

    pub(crate) fn named(&self) -> MutexGuard<'_, BTreeMap<String, Adapter>> {
        self.named.lock().expect("no holder panics")
    }
}
