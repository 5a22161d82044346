//! Reads config.json for a family: single keys, and the groups of keys that families share.

use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::config::Ids;
use crate::family::Family;
use crate::rope::RopeFields;
use crate::{AttentionSpec, ExpertsSpec, LayerSpec, MixerSpec, MlpSpec, ModelConfig, Rope, Scales};

/// Far above any real model's, and low enough that no product of sizes overflows.
const MAX_DIMENSION: usize = 1 << 20;
const MAX_LAYERS: usize = 1 << 10;
pub(crate) const MAX_HEAD_DIM: usize = 1 << 10;
const MAX_EXPERTS: usize = 1 << 12;
/// Each expert's tensors are listed before any is looked for.
const MAX_EXPERTS_IN_ALL: usize = 1 << 17;

/// The error is what is wrong with the config, in words.
pub(crate) type Result<T> = std::result::Result<T, String>;

pub(crate) struct Fields {
    family: &'static Family,
    given: Value,
    defaults: Value,
}

pub(crate) fn parse<T: DeserializeOwned>(key: &str, value: &Value) -> Result<T> {
    serde_path_to_error::deserialize(value).map_err(|error| match error.path().iter().len() {
        0 => format!("{key}: {}", error.inner()),
        _ => format!("{key}.{error}"),
    })
}

impl Fields {
    pub fn new(family: &'static Family, given: Value) -> Self {
        Self { family, given, defaults: (family.defaults)() }
    }

    /// The config's own value. Null is as good as absent.
    pub fn given<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        parse(key, &self.given[key])
    }

    /// The config's value, or else the family's default.
    pub fn optional<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        Ok(self.given(key)?.or(parse(key, &self.defaults[key])?))
    }

    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        self.optional(key)?.ok_or_else(|| format!("missing field `{key}`"))
    }

    pub fn flag(&self, key: &str) -> Result<bool> {
        Ok(self.optional(key)?.unwrap_or(false))
    }

    pub fn size(&self, key: &str) -> Result<usize> {
        self.size_up_to(key, MAX_DIMENSION)
    }

    pub fn size_up_to(&self, key: &str, most: usize) -> Result<usize> {
        check_size(key, self.get(key)?, most)
    }

    pub fn positive(&self, key: &str) -> Result<f32> {
        match self.get::<f32>(key)? {
            value if value > 0.0 && value.is_finite() => Ok(value),
            value => Err(format!("{key} is {value}, and must be a positive number")),
        }
    }

    /// Refuses an option that is set to anything but `usual`.
    pub fn only(&self, key: &str, usual: impl Into<Value>) -> Result<()> {
        match (&self.given[key], usual.into()) {
            (value, usual) if value.is_null() || *value == usual => Ok(()),
            (value, usual) => Err(format!("{key} is {value}, and only {usual} is supported")),
        }
    }

    pub fn num_layers(&self) -> Result<usize> {
        self.size_up_to("num_hidden_layers", MAX_LAYERS)
    }

    pub fn head_dim(&self) -> Result<usize> {
        let even_split = self.size("hidden_size")? / self.size("num_attention_heads")?;
        match self.optional("head_dim")?.unwrap_or(even_split) {
            size if size == 0 || size % 2 == 1 => {
                Err(format!("head_dim is {size}, and rope needs a positive even one"))
            }
            size => check_size("head_dim", size, MAX_HEAD_DIM),
        }
    }

    /// Llama's attention, with the biases that `attention_bias` asks for.
    pub fn attention(&self) -> Result<AttentionSpec> {
        let bias = self.flag("attention_bias")?;
        Ok(AttentionSpec { qkv_bias: bias, output_bias: bias, ..AttentionSpec::PLAIN })
    }

    /// Refuses any other activation under `key`.
    pub fn silu(&self, key: &str) -> Result<()> {
        match self.given::<String>(key)?.as_deref() {
            None | Some("silu" | "swish") => Ok(()),
            Some(name) => Err(format!("{key} {name:?} is not supported; only silu is")),
        }
    }

    /// A SiLU MLP as wide as `key` says.
    pub fn mlp(&self, key: &str) -> Result<MlpSpec> {
        self.silu("hidden_act")?;
        self.size(key).map(MlpSpec::silu)
    }

    /// Routed experts as wide as `key` says, normalized if `norm_topk_prob` is set.
    pub fn experts(&self, key: &str) -> Result<ExpertsSpec> {
        // transformers 4 and 5 save the count under different names.
        let (name, count) = match (
            self.given::<usize>("num_experts")?,
            self.given::<usize>("num_local_experts")?,
        ) {
            (Some(one), Some(other)) if one != other => {
                return Err(format!("num_experts is {one}, but num_local_experts is {other}"));
            }
            (None, Some(count)) => ("num_local_experts", count),
            _ => ("num_experts", self.get("num_experts")?),
        };
        let count =
            check_size(name, count, MAX_EXPERTS.min(MAX_EXPERTS_IN_ALL / self.num_layers()?))?;
        Ok(ExpertsSpec {
            count,
            top_k: self.size_up_to("num_experts_per_tok", count)?,
            expert: self.mlp(key)?,
            normalize: self.flag("norm_topk_prob")?,
            shared: None,
        })
    }

    /// For each layer, whether `layer_types` calls it `other` and not `full_attention`. Without that
    /// list, `default` says.
    pub fn layers_of_type(
        &self,
        other: &str,
        default: impl Fn(usize) -> bool,
    ) -> Result<Vec<bool>> {
        let layers = self.num_layers()?;
        let Some(types) = self.given::<Vec<String>>("layer_types")? else {
            return Ok((0..layers).map(default).collect());
        };
        if types.len() != layers {
            return Err(format!("layer_types has {} entries for {layers} layers", types.len()));
        }
        let is_other = |kind: &String| match kind.as_str() {
            "full_attention" => Ok(false),
            kind if kind == other => Ok(true),
            kind => Err(format!("layer type {kind:?} is not supported")),
        };
        types.iter().map(is_other).collect()
    }

    /// Each layer's window. With `sliding_window` set and `on`, the layers that `slides` picks have
    /// one, unless `layer_types` picks others.
    pub fn windows(&self, on: bool, slides: impl Fn(usize) -> bool) -> Result<Vec<Option<usize>>> {
        let window = self.sliding_window(on)?;
        let sliding =
            self.layers_of_type("sliding_attention", |layer| window.is_some() && slides(layer))?;
        if window.is_none() && sliding.contains(&true) {
            return Err("layer_types has a sliding layer, but no window is on".into());
        }
        Ok(sliding.into_iter().map(|sliding| window.filter(|_| sliding)).collect())
    }

    /// The window of a family in which all layers slide or none does.
    pub fn window(&self, on: bool) -> Result<Option<usize>> {
        let window = self.sliding_window(on)?;
        match self.windows(on, |_| true)?.iter().all(|own| *own == window) {
            true => Ok(window),
            false => Err("layer_types has a full layer, but this family slides in all".into()),
        }
    }

    fn sliding_window(&self, on: bool) -> Result<Option<usize>> {
        // Here null is off, and only an absent key takes the default.
        let key = "sliding_window";
        let window: Option<usize> = parse(key, self.given.get(key).unwrap_or(&self.defaults[key]))?;
        match window.filter(|_| on) {
            Some(0) => Err("sliding_window is 0; null turns it off".into()),
            window => Ok(window),
        }
    }

    /// The rope that `fields` describe, and the context that it serves.
    pub fn rope(&self, mut fields: RopeFields, theta: f64) -> Result<(Rope, usize)> {
        let trained = self.given("original_max_position_embeddings")?;
        fields.original_max_position_embeddings =
            trained.or(fields.original_max_position_embeddings);
        let (key, head_dim) = ("partial_rotary_factor", self.head_dim()?);
        let factor = fields.partial_rotary_factor.or(self.optional(key)?).unwrap_or(1.0);
        // In a family without a default for it, transformers turns the whole head regardless.
        if factor != 1.0 && self.defaults[key].is_null() {
            return Err(format!("{key} {factor} is not supported; only 1 is"));
        }
        let turned = (head_dim as f64 * factor) as usize;
        if !(2..=head_dim).contains(&turned) || turned % 2 == 1 {
            return Err(format!("{key} {factor} does not give an even part of {head_dim} values"));
        }
        fields.build(theta, turned, self.size_up_to("max_position_embeddings", usize::MAX)?)
    }

    /// A model with one rope, whose layers `layer` describes.
    pub fn model(&self, layer: impl Fn(usize) -> LayerSpec) -> Result<ModelConfig> {
        let plain = RopeFields::default();
        let parameters: RopeFields = self.given("rope_parameters")?.unwrap_or_default();
        // A `rope_scaling` added to a newer config wins, as in transformers.
        let scaling = self.given("rope_scaling")?.filter(|scaling| *scaling != plain);
        let fields = scaling.unwrap_or_else(|| parameters.clone());
        let usual =
            parse::<Option<f64>>("rope_theta", &self.defaults["rope_theta"])?.unwrap_or(1e4);
        let theta = fields.rope_theta.or(self.given("rope_theta")?).or_else(|| {
            parameters.rope_theta.inspect(|theta| {
                tracing::warn!(
                    "config.json has a rope_scaling beside rope_parameters. Rollick keeps rope_theta \
                     {theta}, but transformers falls back to {usual}, so a trainer would disagree; \
                     merge the two into rope_parameters"
                );
            })
        });
        let (rope, context) = self.rope(fields, theta.unwrap_or(usual))?;
        self.model_with_ropes(vec![rope], context, layer)
    }

    pub fn model_with_ropes(
        &self,
        ropes: Vec<Rope>,
        context: usize,
        layer: impl Fn(usize) -> LayerSpec,
    ) -> Result<ModelConfig> {
        let num_heads = self.size("num_attention_heads")?;
        let num_kv_heads = self.optional("num_key_value_heads")?.unwrap_or(num_heads);
        if num_kv_heads == 0 || num_heads % num_kv_heads != 0 {
            return Err(format!(
                "num_key_value_heads ({num_kv_heads}) does not divide num_attention_heads \
                 ({num_heads})"
            ));
        }
        self.only("is_causal", true)?;
        let layers: Vec<_> = (0..self.num_layers()?).map(layer).collect();
        // A recurrent state is kept in the blocks of the KV cache.
        if !layers.iter().any(|layer| matches!(layer.mixer, MixerSpec::Attention(_))) {
            return Err("layer_types has no full_attention layer, and one is needed".into());
        }
        Ok(ModelConfig {
            vocab_size: self.size("vocab_size")?,
            hidden_size: self.size("hidden_size")?,
            num_heads,
            num_kv_heads,
            head_dim: self.head_dim()?,
            rms_norm_eps: self.optional("rms_norm_eps")?.unwrap_or(1e-6),
            layers,
            ropes,
            scales: Scales::NONE,
            max_position_embeddings: context,
            eos_token_ids: self.optional("eos_token_id")?.map(Ids::tokens).unwrap_or_default(),
            family: self.family,
            tied: self.flag("tie_word_embeddings")?,
            zero_centered_norms: false,
        })
    }
}

fn check_size(key: &str, size: usize, most: usize) -> Result<usize> {
    match size {
        0 => Err(format!("{key} is 0, and must be positive")),
        size if size > most => Err(format!("{key} is {size}, over the limit of {most}")),
        size => Ok(size),
    }
}
