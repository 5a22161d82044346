//! Granite: Llama with four constant factors.

use serde_json::json;

use super::{Family, llama};
use crate::fields::{Fields, Result};
use crate::{AttentionSpec, FfnSpec, LayerSpec, MixerSpec, ModelConfig, Scales};

pub(super) const FAMILY: Family = Family {
    model_types: &["granite"],
    architectures: &["GraniteForCausalLM"],
    defaults: || {
        json!({
            "max_position_embeddings": 2048, "embedding_multiplier": 1, "residual_multiplier": 1,
            "attention_multiplier": 1, "logits_scaling": 1,
        })
    },
    describe,
    ..llama::FAMILY
};

fn describe(fields: &Fields) -> Result<ModelConfig> {
    with_ffn(fields, FfnSpec::Dense(llama::mlp(fields)?))
}

pub(super) fn with_ffn(fields: &Fields, ffn: FfnSpec) -> Result<ModelConfig> {
    let score_scale = Some(fields.positive("attention_multiplier")?);
    let attention = AttentionSpec { score_scale, ..fields.attention()? };
    let scales = Scales {
        embedding: fields.positive("embedding_multiplier")?,
        residual: fields.positive("residual_multiplier")?,
        logits: fields.positive("logits_scaling")?,
    };
    let model = fields.model(|_| LayerSpec::new(MixerSpec::Attention(attention), ffn))?;
    Ok(ModelConfig { scales, ..model })
}
