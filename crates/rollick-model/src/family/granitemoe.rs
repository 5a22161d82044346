//! Granite-MoE: Granite with routed experts, whose weights always sum to one.

use super::{Family, granite};
use crate::fields::{Fields, Result};
use crate::{ExpertsSpec, FfnSpec, ModelConfig};

pub(super) const FAMILY: Family = Family {
    model_types: &["granitemoe"],
    architectures: &["GraniteMoeForCausalLM"],
    describe,
    renames: &[
        (".block_sparse_moe.", ".mlp."),
        (".input_linear.weight", ".experts.gate_up_proj"),
        (".output_linear.weight", ".experts.down_proj"),
        (".router.layer.", ".gate."),
        (".router.", ".gate."),
    ],
    ..granite::FAMILY
};

fn describe(fields: &Fields) -> Result<ModelConfig> {
    let experts = ExpertsSpec { normalize: true, ..fields.experts("intermediate_size")? };
    granite::with_ffn(fields, FfnSpec::Routed(experts))
}
