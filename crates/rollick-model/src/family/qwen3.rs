//! Qwen3: Qwen2 with a norm on each query and key head, and optional biases.

use serde_json::json;

use super::{Family, llama, qwen2};
use crate::fields::{Fields, Result};
use crate::{AttentionSpec, ModelConfig, QkNorm};

pub(super) const FAMILY: Family = Family {
    model_types: &["qwen3"],
    architectures: &["Qwen3ForCausalLM"],
    defaults: || json!({"max_position_embeddings": 32_768, "sliding_window": 4096, "head_dim": 128}),
    describe,
    ..llama::FAMILY
};

fn describe(fields: &Fields) -> Result<ModelConfig> {
    qwen2::with_attention(fields, attention(fields)?)
}

pub(super) fn attention(fields: &Fields) -> Result<AttentionSpec> {
    Ok(AttentionSpec { qk_norm: Some(QkNorm::Head), ..fields.attention()? })
}
