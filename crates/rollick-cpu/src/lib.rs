//! The CPU back end.
//!
//! Every output is one fixed chain of operations: threads and tiles split outputs, never a
//! reduction. That is why the bits do not depend on the batch, the thread count or the instruction
//! set. A change to any chain needs new [numerics](Precision::numerics).

mod attention;
mod ceilings;
mod executor;
mod integer;
mod kv;
mod lora;
mod matrix;
mod memory;
mod nibbles;
mod pool;
mod product;
mod rowwise;
mod sampler;
mod settings;
mod simd;
mod speculation;
mod state;
mod step;
mod tile;

pub use ceilings::measure_ceilings;
pub use executor::{CpuConfig, executor};
pub use lora::pack_adapter;
pub use memory::CpuError;
pub use settings::{Precision, Speculation};
pub use simd::Isa;
