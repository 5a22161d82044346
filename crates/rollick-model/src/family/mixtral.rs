//! Mixtral: Mistral with routed experts, whose weights always sum to one.

use serde_json::json;

use super::{Family, llama};
use crate::fields::{Fields, Result};
use crate::{AttentionSpec, ExpertsSpec, FfnSpec, LayerSpec, MixerSpec, ModelConfig};

pub(super) const FAMILY: Family = Family {
    model_types: &["mixtral"],
    architectures: &["MixtralForCausalLM"],
    defaults: || {
        json!({
            "max_position_embeddings": 131_072, "rope_theta": 1e6, "rms_norm_eps": 1e-5,
            "num_experts_per_tok": 2,
        })
    },
    describe,
    renames: &[
        (".block_sparse_moe.", ".mlp."),
        (".w1.", ".gate_proj."),
        (".w3.", ".up_proj."),
        (".w2.", ".down_proj."),
    ],
    ..llama::FAMILY
};

fn describe(fields: &Fields) -> Result<ModelConfig> {
    let attention = AttentionSpec { window: fields.window(true)?, ..AttentionSpec::PLAIN };
    let experts = ExpertsSpec { normalize: true, ..fields.experts("intermediate_size")? };
    fields.model(|_| LayerSpec::new(MixerSpec::Attention(attention), FfnSpec::Routed(experts)))
}
