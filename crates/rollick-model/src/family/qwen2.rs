//! Qwen2: biases on queries, keys and values, and perhaps a window in the later layers.

use serde_json::json;

use super::{Family, llama};
use crate::fields::{Fields, Result};
use crate::{AttentionSpec, LayerSpec, ModelConfig};

pub(super) const FAMILY: Family = Family {
    model_types: &["qwen2"],
    architectures: &["Qwen2ForCausalLM"],
    defaults: || json!({"max_position_embeddings": 32_768, "sliding_window": 4096}),
    describe,
    ..llama::FAMILY
};

fn describe(fields: &Fields) -> Result<ModelConfig> {
    with_attention(fields, AttentionSpec { qkv_bias: true, ..AttentionSpec::PLAIN })
}

pub(super) fn with_attention(fields: &Fields, attention: AttentionSpec) -> Result<ModelConfig> {
    let first_sliding = fields.given("max_window_layers")?.unwrap_or(28);
    let windows =
        fields.windows(fields.flag("use_sliding_window")?, |layer| layer >= first_sliding)?;
    let mlp = fields.mlp("intermediate_size")?;
    fields
        .model(|layer| LayerSpec::dense(AttentionSpec { window: windows[layer], ..attention }, mlp))
}
