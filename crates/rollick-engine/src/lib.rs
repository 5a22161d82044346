//! One thread that owns the scheduler and the executor, and the handle that talks to it.

mod adapters;
mod board;
mod budget;
mod command;
mod engine;
mod error;
mod handoff;
mod holds;
mod observer;
mod output;
mod pause;
mod pending;
mod results;
mod seed;
mod setup;
mod state;
mod totals;
mod transcript;
mod worker;

pub use adapters::{AdapterError, Adapters, LoraLimits};
pub use board::Status;
pub use budget::Charge;
pub use engine::{Control, Engine, WeightUpdate, check_weight_version};
pub use error::EngineError;
pub use handoff::{Handoff, HeldKv, KvError, KvImport, KvPart};
pub use observer::{Observer, SampleReport};
pub use output::{Completion, Delta, Event, RequestOutput, RoutedExperts, Routing, WeightSpan};
pub use pause::{PauseMode, PauseRules, SleepLevel, WakeTags};
pub use pending::{AbortHandle, Pending, Streaming};
pub use rollick_model::{
    DType, DeviceTensor, Intake, IntakeStream, NamedTensor, PatchedCheckpoint,
};
pub use seed::random_seed;
pub use setup::{EngineInfo, Setup};
pub use totals::{SampleTotals, TimeSpent};
