//! OLMo 2: norms on what each half of a layer gives, not on what it takes, and over all queries and
//! all keys.

use serde_json::json;

use super::{Family, llama};
use crate::fields::{Fields, Result};
use crate::{AttentionSpec, LayerSpec, ModelConfig, NormPlace, QkNorm};

pub(super) const FAMILY: Family = Family {
    model_types: &["olmo2"],
    architectures: &["Olmo2ForCausalLM"],
    defaults: || json!({"max_position_embeddings": 2048, "rms_norm_eps": 1e-5}),
    describe,
    ..llama::FAMILY
};

fn describe(fields: &Fields) -> Result<ModelConfig> {
    let attention = AttentionSpec { qk_norm: Some(QkNorm::Projection), ..fields.attention()? };
    let mlp = fields.mlp("intermediate_size")?;
    fields.model(|_| LayerSpec { norms: NormPlace::Output, ..LayerSpec::dense(attention, mlp) })
}
