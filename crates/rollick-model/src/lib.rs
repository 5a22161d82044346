//! What a model is: its config, its checkpoint, and one decoder over a back end's fused ops.

mod checkpoint;
mod config;
mod decoder;
mod delta;
mod device;
mod digest;
mod error;
mod executor;
mod family;
mod fields;
mod given;
mod identity;
mod json;
mod layouts;
mod linear;
mod lora;
mod model;
mod names;
mod rope;
mod spec;
mod tensor;
#[cfg(feature = "testing")]
pub mod testing;
mod weights;

pub use config::{ModelConfig, Scales};
pub use decoder::{Attention, Decoder, DeltaNet, Experts, LinearId, Mlp, Norms, Ops, VectorId};
pub use delta::PatchedCheckpoint;
pub use device::{
    DeviceLinear, DevicePart, DeviceTensor, DeviceValues, DeviceVector, Intake, IntakeStream,
    Spread,
};
pub use digest::{Digest, Digests};
pub use error::ModelError;
pub use executor::{DeviceWeights, ModelExecutor};
pub use linear::{Form, Linear, Neuron, Role, Vector};
pub use lora::{Lora, LoraError, LoraFiles, LowRank, LowRanks};
pub use model::Model;
pub use rope::Rope;
pub use spec::{
    Activation, AttentionSpec, DeltaNetSpec, ExpertsSpec, FfnSpec, LayerSpec, MixerSpec, MlpSpec,
    NormPlace, QkNorm,
};
pub use tensor::{DType, NamedTensor, Tensor};
pub use weights::{Schema, WeightError, Weights};
