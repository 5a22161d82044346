//! OLMoE: routed experts, norms over all queries and all keys, and an optional clip after them.

use serde_json::json;

use super::{Family, llama};
use crate::fields::{Fields, Result};
use crate::{AttentionSpec, FfnSpec, LayerSpec, MixerSpec, ModelConfig, QkNorm};

pub(super) const FAMILY: Family = Family {
    model_types: &["olmoe"],
    architectures: &["OlmoeForCausalLM"],
    defaults: || json!({"max_position_embeddings": 4096, "rms_norm_eps": 1e-5, "num_experts_per_tok": 8}),
    describe,
    ..llama::FAMILY
};

fn describe(fields: &Fields) -> Result<ModelConfig> {
    let clip = fields.given::<f32>("clip_qkv")?.map(|_| fields.positive("clip_qkv")).transpose()?;
    let attention =
        AttentionSpec { qk_norm: Some(QkNorm::Projection), clip, ..fields.attention()? };
    let experts = fields.experts("intermediate_size")?;
    fields.model(|_| LayerSpec::new(MixerSpec::Attention(attention), FfnSpec::Routed(experts)))
}
