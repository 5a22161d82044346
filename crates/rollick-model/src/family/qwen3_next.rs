//! Qwen3-Next: mostly DeltaNet layers, gated attention in the rest, and Qwen2-MoE's experts.

use serde_json::json;

use super::{Family, llama, qwen2_moe, qwen3};
use crate::fields::{Fields, MAX_HEAD_DIM, Result};
use crate::{AttentionSpec, DeltaNetSpec, FfnSpec, LayerSpec, MixerSpec, ModelConfig};

pub(super) const FAMILY: Family = Family {
    model_types: &["qwen3_next"],
    architectures: &["Qwen3NextForCausalLM"],
    defaults: || {
        json!({
            "max_position_embeddings": 32_768, "head_dim": 256, "partial_rotary_factor": 0.25,
            "full_attention_interval": 4, "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128,
            "linear_value_head_dim": 128, "linear_num_key_heads": 16, "linear_num_value_heads": 32,
            "norm_topk_prob": true,
        })
    },
    describe,
    // It predicts further tokens, for speculation.
    unused: &["mtp."],
    ..llama::FAMILY
};

/// Rows are regrouped head by head, so a config must not list too many.
const MAX_HEADS: usize = 256;
const MAX_TAPS: usize = 64;

fn describe(fields: &Fields) -> Result<ModelConfig> {
    let ffns = qwen2_moe::ffns(fields, qwen2_moe::experts(fields)?)?;
    hybrid(fields, DeltaNetSpec { grouped: true, ..delta_net(fields)? }, |layer| ffns[layer])
}

pub(super) fn delta_net(fields: &Fields) -> Result<DeltaNetSpec> {
    let key_heads = fields.size_up_to("linear_num_key_heads", MAX_HEADS)?;
    let value_heads = fields.size_up_to("linear_num_value_heads", MAX_HEADS)?;
    if value_heads % key_heads != 0 {
        return Err(format!(
            "linear_num_key_heads ({key_heads}) does not divide linear_num_value_heads \
             ({value_heads})"
        ));
    }
    Ok(DeltaNetSpec {
        key_heads,
        value_heads,
        key_dim: fields.size_up_to("linear_key_head_dim", MAX_HEAD_DIM)?,
        value_dim: fields.size_up_to("linear_value_head_dim", MAX_HEAD_DIM)?,
        taps: fields.size_up_to("linear_conv_kernel_dim", MAX_TAPS)?,
        grouped: false,
    })
}

pub(super) fn hybrid(
    fields: &Fields,
    delta_net: DeltaNetSpec,
    ffn: impl Fn(usize) -> FfnSpec,
) -> Result<ModelConfig> {
    fields.only("attn_output_gate", true)?;
    fields.silu("output_gate_type")?;
    fields.size_up_to("num_attention_heads", MAX_HEADS)?;
    let attention = AttentionSpec { gated: true, ..qwen3::attention(fields)? };
    let interval = fields.size("full_attention_interval")?;
    let linear = fields.layers_of_type("linear_attention", |layer| (layer + 1) % interval != 0)?;
    let model = fields.model(|layer| match linear[layer] {
        true => LayerSpec::new(MixerSpec::DeltaNet(delta_net), ffn(layer)),
        false => LayerSpec::new(MixerSpec::Attention(attention), ffn(layer)),
    })?;
    Ok(ModelConfig { zero_centered_norms: true, ..model })
}
