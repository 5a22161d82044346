//! Llama: attention and a SiLU MLP, each after an RMS norm, with optional biases.

use serde_json::json;

use super::Family;
use crate::fields::{Fields, Result};
use crate::{LayerSpec, MlpSpec, ModelConfig};

pub(super) const FAMILY: Family = Family {
    model_types: &["llama"],
    architectures: &["LlamaForCausalLM"],
    defaults: || json!({"max_position_embeddings": 2048}),
    describe,
    renames: &[],
    unused: &[],
};

fn describe(fields: &Fields) -> Result<ModelConfig> {
    let layer = LayerSpec::dense(fields.attention()?, mlp(fields)?);
    fields.model(|_| layer)
}

pub(super) fn mlp(fields: &Fields) -> Result<MlpSpec> {
    Ok(MlpSpec { bias: fields.flag("mlp_bias")?, ..fields.mlp("intermediate_size")? })
}
