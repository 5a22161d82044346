//! Qwen3-MoE: Qwen3's attention, and routed experts with no shared one.

use serde_json::json;

use super::{Family, llama, qwen2_moe, qwen3};
use crate::fields::{Fields, Result};
use crate::{AttentionSpec, LayerSpec, MixerSpec, ModelConfig};

pub(super) const FAMILY: Family = Family {
    model_types: &["qwen3_moe"],
    architectures: &["Qwen3MoeForCausalLM"],
    defaults: || json!({"max_position_embeddings": 32_768, "sliding_window": 4096, "num_experts_per_tok": 8}),
    describe,
    ..llama::FAMILY
};

fn describe(fields: &Fields) -> Result<ModelConfig> {
    let window = fields.window(fields.flag("use_sliding_window")?)?;
    let attention = AttentionSpec { window, ..qwen3::attention(fields)? };
    let ffns = qwen2_moe::ffns(fields, fields.experts("moe_intermediate_size")?)?;
    fields.model(|layer| LayerSpec::new(MixerSpec::Attention(attention), ffns[layer]))
}
