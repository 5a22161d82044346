//! What in a config changes the logits, beside the names and shapes of the tensors.
//!
//! A fingerprint hashes this list, and an update must leave it as it is. Rollout files store
//! fingerprints, so the bytes of a facet never change, and a new facet has none in a model that does
//! not use it.

use crate::{Activation, AttentionSpec, FfnSpec, LayerSpec, ModelConfig, Rope, Scales};

#[derive(PartialEq)]
pub(crate) struct Facet {
    /// For messages only.
    pub name: &'static str,
    pub bytes: Vec<u8>,
}

fn sizes(values: impl IntoIterator<Item = usize>) -> Vec<u8> {
    values.into_iter().flat_map(|size| (size as u64).to_le_bytes()).collect()
}

fn floats(values: impl IntoIterator<Item = f32>) -> Vec<u8> {
    values.into_iter().flat_map(f32::to_le_bytes).collect()
}

/// Nothing, if each value is the one that a Llama has. The tag keeps such facets apart.
fn unusual(tag: &str, values: impl IntoIterator<Item = f32>, usual: f32) -> Vec<u8> {
    let values: Vec<f32> = values.into_iter().collect();
    match values.iter().all(|&value| value == usual) {
        true => Vec::new(),
        false => [tag.as_bytes(), &floats(values)].concat(),
    }
}

impl ModelConfig {
    pub(crate) fn identity(&self) -> Vec<Facet> {
        let attention = |value: fn(AttentionSpec) -> f32| self.attention_layers().map(value);
        let rope = |rope: &Rope| floats(rope.frequencies.iter().copied().chain([rope.scale]));
        let gelu = |layer: &LayerSpec| match layer.ffn {
            FfnSpec::Dense(mlp) => f32::from(mlp.activation == Activation::GeluTanh),
            FfnSpec::Routed(experts) => {
                f32::from(experts.expert.activation == Activation::GeluTanh)
            }
        };
        let routing =
            self.routed_layers().flat_map(|spec| [spec.top_k as f32, spec.normalize.into()]);
        let linear_heads =
            self.delta_net_layers().flat_map(|spec| [spec.key_heads, spec.value_heads]);
        let Scales { embedding, residual, logits } = self.scales;
        let facets = [
            ("count of heads", sizes([self.num_heads, self.num_kv_heads])),
            (
                "count of layers or sliding window",
                sizes(self.attention_layers().map(|spec| spec.window.unwrap_or(0))),
            ),
            ("rope", self.ropes.iter().flat_map(rope).collect()),
            ("rms_norm_eps", floats([self.rms_norm_eps])),
            (
                "choice of layers with rope",
                unusual("ropes", attention(|spec| spec.rope.map_or(-1.0, |rope| rope as f32)), 0.0),
            ),
            ("clip_qkv", unusual("clip", attention(|spec| spec.clip.unwrap_or(0.0)), 0.0)),
            (
                "scale of attention scores",
                unusual("scores", attention(|spec| spec.score_scale.unwrap_or(0.0)), 0.0),
            ),
            ("multiplier or logits_scaling", unusual("scales", [embedding, residual, logits], 1.0)),
            ("kind of norm", unusual("centered", [self.zero_centered_norms.into()], 0.0)),
            ("activation", unusual("gelu", self.layers.iter().map(gelu), 0.0)),
            ("num_experts_per_tok or norm_topk_prob", unusual("routing", routing, 0.0)),
            (
                "count of linear heads",
                unusual("delta", linear_heads.map(|heads| heads as f32), 0.0),
            ),
        ];
        facets.map(|(name, bytes)| Facet { name, bytes }).into()
    }
}
