//! Requests, scheduling and KV block accounting. Nothing here knows tensors, threads or IO.

mod adapter;
mod executor;
mod guide;
mod kv;
mod lookup;
mod noise;
mod output;
mod params;
mod pool;
mod request;
mod routes;
mod scheduler;
mod selection;
mod sequence;
pub mod setting;
mod state;

pub use adapter::Adapter;
pub use executor::{
    BlockCopy, Capacity, Ceilings, Chunk, Executor, ExecutorError, MAX_DRAFTS, Pick, SampleError,
    Score, Slot, SlotInit, StepOutput, StepPlan,
};
pub use guide::{Allowed, Guide};
pub use kv::{KvLayout, KvStore};
pub use lookup::{Guess, Lookup};
pub use noise::{MAX_SAFE_SEED, Noise, derive_seed};
pub use output::{Finish, FinishReason, Logprob, Selected, StopReason, Token, TokenDetails};
pub use params::{Effect, Field, LogprobsMode, Parameter, SamplingParams, StructuredOutputs};
pub use pool::{BLOCK_SIZE, BlockId};
pub use request::{Limits, Request, RequestError, ValidRequest};
pub use scheduler::{Hold, RequestId, SampleId, Scheduler, SchedulerConfig, Sink, Stats};
pub use selection::{Report, Scoring, Selection};
