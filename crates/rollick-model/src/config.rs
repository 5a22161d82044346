//! config.json and generation_config.json, reduced to what the decoder needs.

use std::num::NonZeroUsize;
use std::path::Path;

use serde::Deserialize;
use serde_json::Value;

use crate::rope::RopeFields;
use crate::{ModelError, Rope, json};

/// Far above any real model's, and low enough that no product of sizes overflows.
const MAX_DIMENSION: usize = 1 << 20;
const MAX_LAYERS: usize = 1 << 10;
const MAX_HEAD_DIM: usize = 1 << 10;

/// A decoder-only transformer with RMS norms, rotary positions and a gated SiLU MLP.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ModelConfig {
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub num_heads: usize,
    pub num_kv_heads: usize,
    pub head_dim: usize,
    pub rms_norm_eps: f32,
    pub rope: Rope,
    pub max_position_embeddings: usize,
    /// For each layer, how many positions a token sees, its own included. `None` is all.
    pub windows: Vec<Option<usize>>,
    pub eos_token_ids: Vec<u32>,
    pub(crate) tied: bool,
    pub(crate) qkv_bias: bool,
    pub(crate) output_bias: bool,
    pub(crate) mlp_bias: bool,
    pub(crate) qk_norm: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Family {
    Llama,
    Mistral,
    Qwen2,
    Qwen3,
}

/// Read first, so that another family is refused by name and not for the fields that it lacks.
#[derive(Deserialize)]
struct Identity {
    model_type: String,
    architectures: Option<Vec<String>>,
    quantization_config: Option<Value>,
}

#[derive(Deserialize)]
struct Fields {
    vocab_size: NonZeroUsize,
    hidden_size: NonZeroUsize,
    intermediate_size: NonZeroUsize,
    num_hidden_layers: NonZeroUsize,
    num_attention_heads: NonZeroUsize,
    num_key_value_heads: Option<NonZeroUsize>,
    head_dim: Option<NonZeroUsize>,
    hidden_act: Option<String>,
    max_position_embeddings: Option<NonZeroUsize>,
    rms_norm_eps: Option<f32>,
    tie_word_embeddings: Option<bool>,
    attention_bias: Option<bool>,
    mlp_bias: Option<bool>,
    is_causal: Option<bool>,
    original_max_position_embeddings: Option<f64>,
    rope_theta: Option<f64>,
    rope_scaling: Option<RopeFields>,
    rope_parameters: Option<RopeFields>,
    partial_rotary_factor: Option<f64>,
    /// Absent is 4,096 and null is off.
    #[serde(default = "default_window")]
    sliding_window: Option<usize>,
    use_sliding_window: Option<bool>,
    max_window_layers: Option<usize>,
    layer_types: Option<Vec<String>>,
    eos_token_id: Option<Ids>,
}

fn default_window() -> Option<usize> {
    Some(4096)
}

/// Its sampling defaults are left unread on purpose: a hidden top-k ruins an RL run.
#[derive(Deserialize)]
struct GenerationFields {
    eos_token_id: Option<Ids>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a token id or a list of them")]
enum Ids {
    One(i32),
    Many(Vec<i32>),
}

impl Ids {
    /// A negative id is how some configs say that there is none.
    fn tokens(self) -> Vec<u32> {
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
        let refuse = |problem| ModelError::new(&path, problem);
        let family = json::read::<Identity>(&path)?.family().map_err(refuse)?;
        let mut fields: Fields = json::read(&path)?;
        let generation = dir.join("generation_config.json");
        if generation.exists() {
            let GenerationFields { eos_token_id } = json::read(&generation)?;
            fields.eos_token_id = eos_token_id.or(fields.eos_token_id);
        }
        fields.resolve(family).map_err(refuse)
    }

    pub fn num_layers(&self) -> usize {
        self.windows.len()
    }

    /// The width of all query heads.
    pub fn q_size(&self) -> usize {
        self.num_heads * self.head_dim
    }

    /// The width of all key heads, or of all value heads.
    pub fn kv_size(&self) -> usize {
        self.num_kv_heads * self.head_dim
    }

    /// Multiply-adds of the layers' matrix products for one token.
    pub fn layer_parameters(&self) -> usize {
        let width = 2 * self.q_size() + 2 * self.kv_size() + 3 * self.intermediate_size;
        self.num_layers() * self.hidden_size * width
    }
}

impl Identity {
    fn family(&self) -> Result<Family, String> {
        let family = match self.model_type.as_str() {
            "llama" => Family::Llama,
            "mistral" => Family::Mistral,
            "qwen2" => Family::Qwen2,
            "qwen3" => Family::Qwen3,
            other => {
                return Err(format!(
                    "model type {other:?} is not supported; these are: llama, mistral, qwen2, qwen3"
                ));
            }
        };
        // FSDP prefixes the class name when it saves a model.
        let known = |name: &&String| {
            let class = format!("{}forcausallm", self.model_type);
            name.trim_start_matches("FSDP").eq_ignore_ascii_case(&class)
        };
        if let Some(name) = self.architectures.iter().flatten().find(|name| !known(name)) {
            return Err(format!(
                "architecture {name:?} is not supported; only the {} causal language model is",
                self.model_type
            ));
        }
        if let Some(quantization) = &self.quantization_config {
            return Err(format!(
                "quantized weights (quantization_config, method {}) are not supported; use an f32, \
                 bf16 or f16 checkpoint",
                quantization["quant_method"]
            ));
        }
        Ok(family)
    }
}

impl Fields {
    /// Fills in what transformers' config class of the family would.
    fn resolve(self, family: Family) -> Result<ModelConfig, String> {
        let (hidden_size, num_heads) = (self.hidden_size.get(), self.num_attention_heads.get());
        let num_kv_heads = self.num_key_value_heads.map_or(num_heads, NonZeroUsize::get);
        let default_head_dim = if family == Family::Qwen3 { 128 } else { hidden_size / num_heads };
        let head_dim = self.head_dim.map_or(default_head_dim, NonZeroUsize::get);
        for (name, size, most) in [
            ("vocab_size", self.vocab_size.get(), MAX_DIMENSION),
            ("hidden_size", hidden_size, MAX_DIMENSION),
            ("intermediate_size", self.intermediate_size.get(), MAX_DIMENSION),
            ("num_attention_heads", num_heads, MAX_DIMENSION),
            ("num_hidden_layers", self.num_hidden_layers.get(), MAX_LAYERS),
            ("head_dim", head_dim, MAX_HEAD_DIM),
        ] {
            if size > most {
                return Err(format!("{name} is {size}, over the limit of {most}"));
            }
        }
        if head_dim == 0 || head_dim % 2 == 1 {
            return Err(format!("head_dim is {head_dim}, and rope needs a positive even one"));
        }
        if num_heads % num_kv_heads != 0 {
            return Err(format!(
                "num_key_value_heads ({num_kv_heads}) does not divide num_attention_heads \
                 ({num_heads})"
            ));
        }
        if let Some(name) = self.hidden_act.as_deref().filter(|&n| n != "silu" && n != "swish") {
            return Err(format!("hidden_act {name:?} is not supported; only silu is"));
        }
        if self.is_causal == Some(false) {
            return Err("is_causal is false, and only causal attention is supported".into());
        }
        let (rope, max_position_embeddings) = self.rope(family, head_dim)?;
        let windows = self.windows(family)?;
        let attention_bias =
            matches!(family, Family::Llama | Family::Qwen3) && self.attention_bias == Some(true);
        Ok(ModelConfig {
            vocab_size: self.vocab_size.get(),
            hidden_size,
            intermediate_size: self.intermediate_size.get(),
            num_heads,
            num_kv_heads,
            head_dim,
            rms_norm_eps: self.rms_norm_eps.unwrap_or(1e-6),
            rope,
            max_position_embeddings,
            windows,
            eos_token_ids: self.eos_token_id.map(Ids::tokens).unwrap_or_default(),
            tied: self.tie_word_embeddings == Some(true),
            qkv_bias: attention_bias || family == Family::Qwen2,
            output_bias: attention_bias,
            mlp_bias: family == Family::Llama && self.mlp_bias == Some(true),
            qk_norm: family == Family::Qwen3,
        })
    }

    fn rope(&self, family: Family, head_dim: usize) -> Result<(Rope, usize), String> {
        let plain = RopeFields::default();
        let parameters = self.rope_parameters.as_ref().unwrap_or(&plain);
        // A `rope_scaling` added to a newer config wins, as in transformers.
        let fields = self.rope_scaling.as_ref().filter(|&f| *f != plain).unwrap_or(parameters);
        let mut fields = fields.clone();
        fields.original_max_position_embeddings =
            self.original_max_position_embeddings.or(fields.original_max_position_embeddings);
        let theta = fields.rope_theta.or(self.rope_theta).or_else(|| {
            parameters.rope_theta.inspect(|theta| {
                tracing::warn!(
                    "config.json has a rope_scaling beside rope_parameters. Rollick keeps rope_theta \
                     {theta}, but transformers falls back to 10000, so a trainer would disagree; \
                     merge the two into rope_parameters"
                );
            })
        });
        let partial = fields.partial_rotary_factor.or(self.partial_rotary_factor);
        if let Some(factor) = partial.filter(|&factor| factor != 1.0) {
            return Err(format!("partial_rotary_factor {factor} is not supported; only 1 is"));
        }
        let default_context = match family {
            Family::Llama => 2048,
            Family::Qwen2 | Family::Qwen3 => 32_768,
            Family::Mistral => 131_072,
        };
        let context = self.max_position_embeddings.map_or(default_context, NonZeroUsize::get);
        fields.build(theta.unwrap_or(10_000.0), head_dim, context)
    }

    fn windows(&self, family: Family) -> Result<Vec<Option<usize>>, String> {
        let layers = self.num_hidden_layers.get();
        let (window, first_sliding) = match family {
            Family::Llama => return Ok(vec![None; layers]),
            Family::Mistral => (self.sliding_window, 0),
            Family::Qwen2 | Family::Qwen3 => (
                self.sliding_window.filter(|_| self.use_sliding_window == Some(true)),
                self.max_window_layers.unwrap_or(28),
            ),
        };
        if window == Some(0) {
            return Err("sliding_window is 0; null turns it off".into());
        }
        let Some(types) = &self.layer_types else {
            return Ok((0..layers)
                .map(|layer| window.filter(|_| layer >= first_sliding))
                .collect());
        };
        if types.len() != layers {
            return Err(format!("layer_types has {} entries for {layers} layers", types.len()));
        }
        let window_of = |kind: &String| match kind.as_str() {
            "full_attention" => Ok(None),
            "sliding_attention" if window.is_some() => Ok(window),
            "sliding_attention" => {
                Err("layer_types has a sliding layer, but no window is on".into())
            }
            _ => Err(format!("layer type {kind:?} is not supported")),
        };
        types.iter().map(window_of).collect()
    }
}
