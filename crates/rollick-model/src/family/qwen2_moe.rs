//! Qwen2-MoE: routed experts beside a shared one, and perhaps a window in every other layer.

use serde_json::json;

use super::{Family, llama};
use crate::fields::{Fields, Result};
use crate::{AttentionSpec, ExpertsSpec, FfnSpec, LayerSpec, MixerSpec, ModelConfig};

pub(super) const FAMILY: Family = Family {
    model_types: &["qwen2_moe"],
    architectures: &["Qwen2MoeForCausalLM"],
    defaults: || {
        json!({
            "max_position_embeddings": 32_768, "sliding_window": 4096, "max_window_layers": 28,
            "qkv_bias": true, "num_experts_per_tok": 4,
        })
    },
    describe,
    ..llama::FAMILY
};

fn describe(fields: &Fields) -> Result<ModelConfig> {
    let attention = AttentionSpec { qkv_bias: fields.flag("qkv_bias")?, ..AttentionSpec::PLAIN };
    let end: usize = fields.get("max_window_layers")?;
    let windows = fields
        .windows(fields.flag("use_sliding_window")?, |layer| layer % 2 == 0 && layer < end)?;
    let ffns = ffns(fields, experts(fields)?)?;
    fields.model(|layer| {
        let attention = AttentionSpec { window: windows[layer], ..attention };
        LayerSpec::new(MixerSpec::Attention(attention), ffns[layer])
    })
}

pub(super) fn experts(fields: &Fields) -> Result<ExpertsSpec> {
    let shared = Some(fields.mlp("shared_expert_intermediate_size")?);
    Ok(ExpertsSpec { shared, ..fields.experts("moe_intermediate_size")? })
}

/// Every `decoder_sparse_step`-th layer has `experts`, unless `mlp_only_layers` lists it.
pub(super) fn ffns(fields: &Fields, experts: ExpertsSpec) -> Result<Vec<FfnSpec>> {
    let step = fields.given("decoder_sparse_step")?.map_or(1, std::num::NonZeroUsize::get);
    let dense: Vec<usize> = fields.given("mlp_only_layers")?.unwrap_or_default();
    let ffn = |layer: usize| match (layer + 1).is_multiple_of(step) && !dense.contains(&layer) {
        true => Ok(FfnSpec::Routed(experts)),
        false => fields.mlp("intermediate_size").map(FfnSpec::Dense),
    };
    (0..fields.num_layers()?).map(ffn).collect()
}
