//! SmolLM3: Llama in which some layers have no rope, and may slide.

use serde_json::json;

use super::{Family, llama};
use crate::fields::{Fields, Result};
use crate::{AttentionSpec, LayerSpec, ModelConfig};

pub(super) const FAMILY: Family = Family {
    model_types: &["smollm3"],
    architectures: &["SmolLM3ForCausalLM"],
    defaults: || {
        json!({
            "max_position_embeddings": 32_768, "rope_theta": 2e6, "tie_word_embeddings": true,
            "no_rope_layer_interval": 4,
        })
    },
    describe,
    ..llama::FAMILY
};

fn describe(fields: &Fields) -> Result<ModelConfig> {
    let (layers, interval) = (fields.num_layers()?, fields.size("no_rope_layer_interval")?);
    // Despite its name, the list has a 1 for each layer with rope.
    let turns: Vec<bool> = match fields.given::<Vec<u8>>("no_rope_layers")? {
        Some(flags) if flags.len() < layers => {
            return Err(format!("no_rope_layers has {} entries for {layers} layers", flags.len()));
        }
        Some(flags) => flags.iter().map(|&flag| flag != 0).collect(),
        None => (1..=layers).map(|count| count % interval != 0).collect(),
    };
    let windows = fields.windows(fields.flag("use_sliding_window")?, |layer| !turns[layer])?;
    let (attention, mlp) = (fields.attention()?, llama::mlp(fields)?);
    fields.model(|layer| {
        let (window, rope) = (windows[layer], turns[layer].then_some(0));
        LayerSpec::dense(AttentionSpec { window, rope, ..attention }, mlp)
    })
}
