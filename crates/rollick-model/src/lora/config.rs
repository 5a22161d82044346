//! adapter_config.json

use fancy_regex::{Regex, RegexBuilder};
use serde::Deserialize;
use serde_json::{Map, Value};

/// Each changes the forward pass, or trains more than the two factors. So may any other key that
/// starts with `use_` or ends with `_config`.
const UNSUPPORTED: &[&str] = &[
    "alora_invocation_tokens",
    "bias",
    "fan_in_fan_out",
    "layer_replication",
    "lora_bias",
    "modules_to_save",
    "trainable_token_indices",
];
/// These concern only training, or show in the tensors.
const HARMLESS: &[&str] = &[
    "auto_mapping",
    "base_model_name_or_path",
    "ensure_weight_tying",
    "eva_config",
    "inference_mode",
    "layers_pattern",
    "lora_dropout",
    "megatron_config",
    "megatron_core",
    "qalora_group_size",
    "revision",
    "runtime_config",
    "task_type",
];
/// The others, such as PiSSA, subtract from the base, so their adapters need that other base.
const PLAIN_INITS: [&str; 4] = ["gaussian", "eva", "orthogonal", "nora"];
const MAX_PATTERNS: usize = 4096;
const MAX_REGEXES: usize = 256;
const MAX_REGEX_BYTES: usize = 256 << 10;

#[derive(Deserialize)]
struct Stored {
    r: usize,
    lora_alpha: f64,
    use_rslora: Option<bool>,
    rank_pattern: Option<Map<String, Value>>,
    alpha_pattern: Option<Map<String, Value>>,
    target_parameters: Option<Vec<String>>,
    peft_version: Option<String>,
}

pub(super) struct LoraConfig {
    rank: Patterned,
    alpha: Patterned,
    rank_stabilized: bool,
    target_parameters: Vec<String>,
    /// Every layer has an adapter on the modules that these pick.
    targets: Vec<Pattern>,
    /// Before 0.19, PEFT swapped the two sides of fused experts.
    pub swaps_experts: bool,
}

/// Picks modules by their names.
enum Pattern {
    /// A whole name, or its last parts.
    Ending(String),
    Regex(Regex),
}

impl Pattern {
    fn regex(key: &str, pattern: &str, start: &str) -> Result<Self, String> {
        let mut builder = RegexBuilder::new(&format!("^{start}({pattern})$"));
        let regex = builder.delegate_size_limit(MAX_REGEX_BYTES).build();
        regex.map(Self::Regex).map_err(|error| format!("{key} has {pattern:?}: {error}"))
    }

    fn matches(&self, name: &str) -> Result<bool, String> {
        match self {
            Self::Ending(end) => Ok(ends_with(name, end)),
            Self::Regex(regex) => regex.is_match(name).map_err(|error| format!("{regex}: {error}")),
        }
    }
}

/// A number, and its exceptions. The first that matches counts.
struct Patterned(f64, Vec<(Pattern, f64)>);

impl Patterned {
    fn new(
        key: &str,
        default: f64,
        exceptions: Option<Map<String, Value>>,
    ) -> Result<Self, String> {
        let is_name = |text: &str| text.chars().all(|c| c.is_alphanumeric() || "._".contains(c));
        let exceptions = exceptions.unwrap_or_default();
        if exceptions.len() > MAX_PATTERNS
            || exceptions.keys().filter(|key| !is_name(key)).count() > MAX_REGEXES
        {
            return Err(format!(
                "{key} has over {MAX_PATTERNS} entries or {MAX_REGEXES} regular expressions"
            ));
        }
        let parse = |(pattern, value): (String, Value)| {
            let value = value.as_f64().ok_or(format!("{key} has no number for {pattern:?}"))?;
            match is_name(&pattern) {
                true => Ok((Pattern::Ending(pattern), value)),
                false => Ok((Pattern::regex(key, &pattern, r"(.*\.)?")?, value)),
            }
        };
        Ok(Self(default, exceptions.into_iter().map(parse).collect::<Result<_, String>>()?))
    }

    fn of(&self, name: &str) -> Result<f64, String> {
        for (pattern, value) in &self.1 {
            if pattern.matches(name)? {
                return Ok(*value);
            }
        }
        Ok(self.0)
    }
}

fn is_set(value: &Value) -> bool {
    match value {
        Value::Null => false,
        Value::Bool(set) => *set,
        Value::Number(_) => true,
        Value::String(text) => text != "none",
        Value::Array(items) => !items.is_empty(),
        Value::Object(entries) => !entries.is_empty(),
    }
}

/// As PEFT matches a target that is not a regular expression.
fn ends_with(name: &str, target: &str) -> bool {
    name.strip_suffix(target).is_some_and(|start| start.is_empty() || start.ends_with('.'))
}

impl LoraConfig {
    pub fn parse(json: &Value) -> Result<Self, String> {
        const MERGE: &str = "merge this adapter into the weights instead";
        let entries = json.as_object().ok_or("it is not a JSON object")?;
        for (key, value) in entries.iter().filter(|(_, value)| is_set(value)) {
            match key.as_str() {
                "peft_type" if value != "LORA" => {
                    return Err(format!("peft_type is {value}, and only LORA is supported"));
                }
                "init_lora_weights"
                    if value.as_str().is_some_and(|init| !PLAIN_INITS.contains(&init)) =>
                {
                    return Err(format!(
                        "init_lora_weights is {value}, which changes the base model too; {MERGE}"
                    ));
                }
                "peft_type"
                | "init_lora_weights"
                | "r"
                | "lora_alpha"
                | "use_rslora"
                | "rank_pattern"
                | "alpha_pattern"
                | "target_parameters"
                | "peft_version"
                | "target_modules"
                | "exclude_modules"
                | "layers_to_transform" => {}
                key if HARMLESS.contains(&key) => {}
                key if UNSUPPORTED.contains(&key)
                    || key.starts_with("use_")
                    || key.ends_with("_config") =>
                {
                    return Err(format!("{} is not supported; {MERGE}", key.escape_debug()));
                }
                key => tracing::warn!("adapter_config.json has {key:?}, which has no effect"),
            }
        }
        let stored: Stored =
            serde_path_to_error::deserialize(json).map_err(|error| error.to_string())?;
        // Trainers that write the file themselves list the targets that they met in any layer.
        let every_layer = json.get("layers_to_transform") == Some(&Value::Null)
            && !is_set(&json["exclude_modules"]);
        let ending = |name: &Value| Some(Pattern::Ending(name.as_str()?.into()));
        let targets = match &json["target_modules"] {
            Value::Array(names) if every_layer => names.iter().filter_map(ending).collect(),
            Value::String(regex) if every_layer => {
                vec![Pattern::regex("target_modules", regex, "")?]
            }
            _ => Vec::new(),
        };
        let minor =
            |version: &str| version.strip_prefix("0.")?.split('.').next()?.parse::<u32>().ok();
        Ok(Self {
            rank: Patterned::new("rank_pattern", stored.r as f64, stored.rank_pattern)?,
            alpha: Patterned::new("alpha_pattern", stored.lora_alpha, stored.alpha_pattern)?,
            rank_stabilized: stored.use_rslora == Some(true),
            target_parameters: stored.target_parameters.unwrap_or_default(),
            targets,
            swaps_experts: stored
                .peft_version
                .as_deref()
                .and_then(minor)
                .is_some_and(|minor| minor < 19),
        })
    }

    /// The rank and the scale for a parameter, under its name in the trainer.
    pub fn rank_and_scale(&self, parameter: &str) -> Result<(usize, f32), String> {
        // Patterns see the name that was targeted, which is a module's or a bare parameter's.
        let bare = self.target_parameters.iter().any(|target| ends_with(parameter, target));
        let name = parameter.strip_suffix(".weight").filter(|_| !bare).unwrap_or(parameter);
        let rank = self.rank.of(name)?;
        let divisor = if self.rank_stabilized { rank.sqrt() } else { rank };
        Ok((rank as usize, (self.alpha.of(name)? / divisor) as f32))
    }

    pub fn targets(&self, module: &str) -> bool {
        self.targets.iter().any(|target| target.matches(module) == Ok(true))
    }
}
