//! What callers send to the engine's thread.

use std::sync::{Arc, Mutex};

use rollick_core::{RequestId, ValidRequest};
use rollick_model::Weights;

use crate::handoff::Outcome;
use crate::results::Open;
use crate::{EngineError, Observer, PauseMode, PauseRules, SleepLevel, WakeTags};

pub(crate) enum Command {
    Submit {
        id: RequestId,
        request: Arc<ValidRequest>,
        open: Box<Open>,
    },
    Abort(RequestId),
    /// A transfer is done with its blocks.
    Release(u64, Outcome),
    Operate(Operation, Done),
    /// An update has been withdrawn.
    Withdraw,
    ResetPrefixCache,
    Follow(PauseRules),
    Observe(Arc<dyn Observer>),
    Shutdown,
}

pub(crate) type Done = flume::Sender<Result<(), EngineError>>;

pub(crate) enum Operation {
    Pause {
        mode: PauseMode,
        clear_cache: bool,
    },
    Resume,
    /// Its caller withdraws it by taking the weights back.
    Update {
        weights: Arc<Mutex<Option<Weights>>>,
        version: Option<String>,
    },
    Sleep {
        level: SleepLevel,
        mode: PauseMode,
    },
    Wake(WakeTags),
    ClearCache,
}
