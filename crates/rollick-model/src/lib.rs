//! What a model is: its config, its checkpoint, and one decoder over a back end's fused ops.

mod checkpoint;
mod config;
mod decoder;
mod digest;
mod error;
mod executor;
mod json;
mod linear;
mod model;
mod names;
mod rope;
mod tensor;
#[cfg(feature = "testing")]
pub mod testing;
mod weights;

pub use config::ModelConfig;
pub use decoder::{Decoder, Ops, QkNorm};
pub use digest::{Digest, Digests};
pub use error::ModelError;
pub use executor::ModelExecutor;
pub use linear::{Linear, Norm, Output};
pub use model::Model;
pub use rope::Rope;
pub use tensor::{DType, NamedTensor, Tensor};
pub use weights::{Schema, WeightError, Weights};
