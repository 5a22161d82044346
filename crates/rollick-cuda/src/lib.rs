//! The CUDA back end: bf16 operands, f32 sums, and decode steps that run as graphs with the
//! router and the selector inside.
//!
//! The kernels in `kernels/` are compiled at start-up. As on the CPU, the chain of operations behind
//! an output never depends on the batch, and a change to any chain needs a new `NUMERICS`.

mod adapters;
mod allocator;
mod buffers;
mod ceilings;
mod config;
#[cfg(test)]
mod counts;
mod drafter;
mod error;
mod executor;
mod gpu;
mod guides;
mod inputs;
mod kv_cache;
mod kv_store;
mod layout;
mod matrix;
#[doc(hidden)]
pub mod probe;
mod records;
mod slots;
mod step;
mod tasks;
mod tiling;
mod update;
mod weights;

pub use adapters::pack_adapter;
pub use config::{CudaConfig, KvSize};
pub use error::CudaError;
pub use executor::Cuda;
pub use gpu::{Target, ThreadOrder, Traffic};

/// Names this back end's arithmetic. The GPU's architecture is added, since tensor cores of
/// different generations round differently.
const NUMERICS: &str = "cuda-2";
