//! One thread that owns the scheduler and the executor, and the handle that talks to it.

mod engine;
mod error;
mod output;
mod results;
mod worker;

pub use engine::{Engine, EngineInfo, Pending, Setup, random_seed};
pub use error::EngineError;
pub use output::{Completion, RequestOutput};
