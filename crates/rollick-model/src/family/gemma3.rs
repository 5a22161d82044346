//! Gemma 3: norms on both sides, GELU, scaled embeddings, and sliding layers with a rope of their own.

use serde_json::{Map, Value, json};

use super::{Family, llama};
use crate::fields::{Fields, Result, parse};
use crate::rope::RopeFields;
use crate::{
    Activation, AttentionSpec, LayerSpec, MlpSpec, ModelConfig, NormPlace, QkNorm, Rope, Scales,
};

pub(super) const FAMILY: Family = Family {
    model_types: &["gemma3_text"],
    architectures: &["Gemma3ForCausalLM"],
    defaults: || {
        json!({
            "max_position_embeddings": 131_072, "head_dim": 256, "tie_word_embeddings": true,
            "sliding_window": 4096, "sliding_window_pattern": 6, "query_pre_attn_scalar": 256,
            "rope_theta": 1e6, "rope_local_base_freq": 1e4,
        })
    },
    describe,
    ..llama::FAMILY
};

fn describe(fields: &Fields) -> Result<ModelConfig> {
    fields.only("hidden_activation", "gelu_pytorch_tanh")?;
    fields.only("attn_logit_softcapping", Value::Null)?;
    fields.only("final_logit_softcapping", Value::Null)?;
    fields.only("use_bidirectional_attention", false)?;
    let score_scale = Some(fields.positive("query_pre_attn_scalar")?.sqrt().recip());
    let attention =
        AttentionSpec { qk_norm: Some(QkNorm::Head), score_scale, ..fields.attention()? };
    let width = fields.size("intermediate_size")?;
    let mlp = MlpSpec { activation: Activation::GeluTanh, ..MlpSpec::silu(width) };
    let pattern = fields.size("sliding_window_pattern")?;
    let windows = fields.windows(true, |layer| (layer + 1) % pattern != 0)?;
    let (ropes, context) = ropes(fields)?;
    let model = fields.model_with_ropes(ropes, context, |layer| {
        let (window, rope) = (windows[layer], Some(usize::from(windows[layer].is_some())));
        let layer = LayerSpec::dense(AttentionSpec { window, rope, ..attention }, mlp);
        LayerSpec { norms: NormPlace::Both, ..layer }
    })?;
    let scales = Scales { embedding: (model.hidden_size as f32).sqrt(), ..Scales::NONE };
    Ok(ModelConfig { scales, zero_centered_norms: true, ..model })
}

/// That of the full layers, and that of the sliding ones. `rope_scaling` applies to the first.
fn ropes(fields: &Fields) -> Result<(Vec<Rope>, usize)> {
    let mut given: Map<String, Value> = fields.given("rope_parameters")?.unwrap_or_default();
    let mut rope = |kind: &str, theta: &str, scaling: Option<Map<String, Value>>| {
        let own: Option<Map<_, _>> = parse(kind, &given.remove(kind).unwrap_or_default())?;
        let merged = Value::from_iter(own.into_iter().chain(scaling).flatten());
        let merged: RopeFields = parse("rope_parameters", &merged)?;
        let theta = merged.rope_theta.unwrap_or(fields.get(theta)?);
        fields.rope(merged, theta)
    };
    let (full, context) = rope("full_attention", "rope_theta", fields.given("rope_scaling")?)?;
    let (sliding, _) = rope("sliding_attention", "rope_local_base_freq", None)?;
    match given.keys().next() {
        Some(key) => Err(format!("rope_parameters has {key:?} outside a layer type")),
        None => Ok((vec![full, sliding], context)),
    }
}
