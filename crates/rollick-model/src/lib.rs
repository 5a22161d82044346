//! What a model is: its config, its checkpoint, and one decoder over a back end's fused ops.

mod checkpoint;
mod config;
mod decoder;
mod error;
mod json;
mod rope;
mod tensor;
#[cfg(feature = "testing")]
pub mod testing;
mod weights;

pub use config::ModelConfig;
pub use decoder::{Decoder, Ops, QkNorm};
pub use error::ModelError;
pub use rope::Rope;
pub use tensor::{DType, Tensor};
pub use weights::{Linear, Model, Weights};
