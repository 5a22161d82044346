//! Qwen3.5, dense and as a mixture: Qwen3-Next's layers, often saved beside a vision tower.
//!
//! Its rope gives an image's rows and columns their own frequencies. For text that is a plain rope.

use super::{Family, qwen2_moe, qwen3_next};
use crate::fields::{Fields, Result};
use crate::{ExpertsSpec, FfnSpec, ModelConfig};

pub(super) const DENSE: Family = Family {
    model_types: &["qwen3_5", "qwen3_5_text"],
    architectures: &["Qwen3_5ForCausalLM", "Qwen3_5ForConditionalGeneration"],
    describe: |fields| with_ffn(fields, FfnSpec::Dense(fields.mlp("intermediate_size")?)),
    renames: &[("model.language_model.", "model.")],
    unused: &["model.visual.", "mtp."],
    ..qwen3_next::FAMILY
};

pub(super) const MIXTURE: Family = Family {
    model_types: &["qwen3_5_moe", "qwen3_5_moe_text"],
    architectures: &["Qwen3_5MoeForCausalLM", "Qwen3_5MoeForConditionalGeneration"],
    describe: |fields| {
        let experts = ExpertsSpec { normalize: true, ..qwen2_moe::experts(fields)? };
        with_ffn(fields, FfnSpec::Routed(experts))
    },
    ..DENSE
};

fn with_ffn(fields: &Fields, ffn: FfnSpec) -> Result<ModelConfig> {
    qwen3_next::hybrid(fields, qwen3_next::delta_net(fields)?, |_| ffn)
}
