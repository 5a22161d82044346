//! What the engine's thread shows to callers.

use std::sync::{Arc, Mutex, MutexGuard};

use rollick_core::Stats;
use rollick_model::Digests;

use crate::{EngineError, SampleTotals, TimeSpent};

/// The weights in use, and whether the engine serves.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Status {
    pub weight_version: Arc<str>,
    /// Equal to that of an engine that loaded these weights. Empty while some are dropped.
    pub fingerprint: String,
    pub paused: bool,
    pub sleeping: bool,
    /// No step will run before another control call.
    pub halted: bool,
}

/// What callers can see of the thread without asking it.
#[derive(Default)]
pub(crate) struct Board {
    pub stats: Stats,
    pub samples: SampleTotals,
    pub time: TimeSpent,
    pub status: Status,
    pub digests: Arc<Digests>,
    /// Why a new request would be refused.
    pub refusal: Option<EngineError>,
}

#[derive(Clone, Default)]
pub(crate) struct SharedBoard(Arc<Mutex<Board>>);

impl SharedBoard {
    pub fn lock(&self) -> MutexGuard<'_, Board> {
        self.0.lock().expect("no holder panics")
    }
}
