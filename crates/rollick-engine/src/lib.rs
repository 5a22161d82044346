//! One thread that owns the scheduler and the executor, and the handle that talks to it.

mod adapters;
mod budget;
mod control;
mod differences;
mod engine;
mod error;
mod handoff;
mod holds;
mod observer;
mod output;
mod pending;
mod results;
mod state;
mod totals;
mod transcript;
mod worker;

pub use adapters::{AdapterError, Adapters, LoraLimits};
pub use budget::Charge;
pub use control::{
    Control, PauseMode, PauseRules, SleepLevel, Status, WakeTags, WeightUpdate,
    check_weight_version,
};
pub use engine::{Engine, EngineInfo, Setup, random_seed};
pub use error::EngineError;
pub use handoff::{Handoff, HeldKv, KvError, KvImport};
pub use observer::{Observer, SampleReport};
pub use output::{Completion, Delta, Event, RequestOutput, RoutedExperts, Routing, WeightSpan};
pub use pending::{AbortHandle, Pending, Streaming};
pub use rollick_model::{
    DType, DeviceTensor, Intake, IntakeStream, NamedTensor, PatchedCheckpoint,
};
pub use totals::{SampleTotals, TimeSpent};
