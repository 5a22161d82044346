//! Mistral: a sliding window, and no biases.

use serde_json::json;

use super::{Family, llama};
use crate::fields::{Fields, Result};
use crate::{AttentionSpec, LayerSpec, ModelConfig};

pub(super) const FAMILY: Family = Family {
    model_types: &["mistral"],
    architectures: &["MistralForCausalLM"],
    defaults: || json!({"max_position_embeddings": 131_072, "sliding_window": 4096}),
    describe,
    ..llama::FAMILY
};

fn describe(fields: &Fields) -> Result<ModelConfig> {
    let (windows, mlp) = (fields.windows(true, |_| true)?, fields.mlp("intermediate_size")?);
    fields.model(|layer| {
        LayerSpec::dense(AttentionSpec { window: windows[layer], ..AttentionSpec::PLAIN }, mlp)
    })
}
