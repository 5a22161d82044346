//! config.json and generation_config.json, reduced to what the decoder needs.

use std::path::Path;

use serde::Deserialize;

use crate::family::{self, Family};
use crate::{
    AttentionSpec, DeltaNetSpec, ExpertsSpec, FfnSpec, LayerSpec, MixerSpec, MlpSpec, ModelError,
    Rope, json,
};

/// A decoder-only language model.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ModelConfig {
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub num_heads: usize,
    pub num_kv_heads: usize,
    pub head_dim: usize,
    pub rms_norm_eps: f32,
    pub layers: Vec<LayerSpec>,
    pub ropes: Vec<Rope>,
    pub scales: Scales,
    pub max_position_embeddings: usize,
    pub eos_token_ids: Vec<u32>,
    pub(crate) family: &'static Family,
    pub(crate) tied: bool,
    /// A norm multiplies by one plus its weight.
    pub(crate) zero_centered_norms: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Scales {
    /// Multiplies a token's embedding.
    pub embedding: f32,
    /// Multiplies what each mixer and feed-forward network adds to the residual stream.
    pub residual: f32,
    /// Divides the logits.
    pub logits: f32,
}

impl Scales {
    pub(crate) const NONE: Self = Self { embedding: 1.0, residual: 1.0, logits: 1.0 };
}

/// Its sampling defaults are left unread on purpose: a hidden top-k ruins an RL run.
#[derive(Deserialize)]
struct GenerationFields {
    eos_token_id: Option<Ids>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a token id or a list of them")]
pub(crate) enum Ids {
    One(i32),
    Many(Vec<i32>),
}

impl Ids {
    /// A negative id is how some configs say that there is none.
    pub fn tokens(self) -> Vec<u32> {
        let ids = match self {
            Self::One(id) => vec![id],
            Self::Many(ids) => ids,
        };
        ids.into_iter().filter_map(|id| id.try_into().ok()).collect()
    }
}

impl ModelConfig {
    pub fn load(dir: &Path) -> Result<Self, ModelError> {
        let path = dir.join("config.json");
        if !path.exists() && dir.join("adapter_config.json").exists() {
            let problem = "this is a PEFT adapter; merge it into its base model and save that";
            return Err(ModelError::new(dir, problem));
        }
        let mut config =
            family::describe(json::read(&path)?).map_err(|cause| ModelError::new(&path, cause))?;
        let generation = dir.join("generation_config.json");
        if generation.exists()
            && let GenerationFields { eos_token_id: Some(ids) } = json::read(&generation)?
        {
            config.eos_token_ids = ids.tokens();
        }
        Ok(config)
    }

    /// The `model_type` of its family.
    pub fn family(&self) -> &'static str {
        self.family.model_types[0]
    }

    pub fn num_layers(&self) -> usize {
        self.layers.len()
    }

    /// The width of all query heads.
    pub fn q_size(&self) -> usize {
        self.num_heads * self.head_dim
    }

    /// The width of all key heads, or of all value heads.
    pub fn kv_size(&self) -> usize {
        self.num_kv_heads * self.head_dim
    }

    /// The width of an attention layer's queries, keys, values and gates.
    pub fn qkv_size(&self, attention: &AttentionSpec) -> usize {
        (1 + usize::from(attention.gated)) * self.q_size() + 2 * self.kv_size()
    }

    pub fn attention_layers(&self) -> impl Iterator<Item = AttentionSpec> {
        self.layers.iter().filter_map(|layer| match layer.mixer {
            MixerSpec::Attention(attention) => Some(attention),
            MixerSpec::DeltaNet(_) => None,
        })
    }

    /// They all have one shape.
    pub fn delta_net_layers(&self) -> impl Iterator<Item = DeltaNetSpec> {
        self.layers.iter().filter_map(|layer| match layer.mixer {
            MixerSpec::DeltaNet(delta_net) => Some(delta_net),
            MixerSpec::Attention(_) => None,
        })
    }

    /// They all have one shape.
    pub fn routed_layers(&self) -> impl Iterator<Item = ExpertsSpec> {
        self.layers.iter().filter_map(|layer| match layer.ffn {
            FfnSpec::Routed(experts) => Some(experts),
            FfnSpec::Dense(_) => None,
        })
    }

    /// The width of its widest dense MLP.
    pub fn max_mlp_width(&self) -> usize {
        let width = |layer: &LayerSpec| match layer.ffn {
            FfnSpec::Dense(mlp) => mlp.width,
            FfnSpec::Routed(_) => 0,
        };
        self.layers.iter().map(width).fold(0, usize::max)
    }

    /// Multiply-adds of the layers' matrix products for one token.
    pub fn layer_parameters(&self) -> usize {
        let mlp = |mlp: MlpSpec| 3 * mlp.width;
        let width = |layer: &LayerSpec| {
            let mixer = match layer.mixer {
                MixerSpec::Attention(attention) => self.qkv_size(&attention) + self.q_size(),
                MixerSpec::DeltaNet(net) => net.channels() + net.gate_size() + net.value_size(),
            };
            let ffn = match layer.ffn {
                FfnSpec::Dense(dense) => mlp(dense),
                FfnSpec::Routed(routed @ ExpertsSpec { top_k, expert, shared, .. }) => {
                    routed.router_size() + top_k * mlp(expert) + shared.map_or(0, mlp)
                }
            };
            mixer + ffn
        };
        self.hidden_size * self.layers.iter().map(width).sum::<usize>()
    }
}
