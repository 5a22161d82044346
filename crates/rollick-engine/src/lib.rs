//! One thread that owns the scheduler and the executor, and the handle that talks to it.

mod engine;
mod error;
mod observer;
mod output;
mod pending;
mod results;
mod transcript;
mod worker;

pub use engine::{Engine, EngineInfo, Setup, random_seed};
pub use error::EngineError;
pub use observer::{Observer, SampleReport};
pub use output::{Completion, Delta, Event, RequestOutput};
pub use pending::{AbortHandle, Pending, Streaming};
