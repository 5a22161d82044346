//! The families. Each is one file, which says how its config.json differs from Llama's.

mod gemma3;
mod granite;
mod granitemoe;
mod llama;
mod mistral;
mod mixtral;
mod olmo2;
mod olmoe;
mod qwen2;
mod qwen2_moe;
mod qwen3;
mod qwen3_5;
mod qwen3_moe;
mod qwen3_next;
mod smollm3;

use std::fmt;

use serde_json::{Map, Value};

use crate::ModelConfig;
use crate::fields::{Fields, Result, parse};

static FAMILIES: [Family; 16] = [
    gemma3::FAMILY,
    granite::FAMILY,
    granitemoe::FAMILY,
    llama::FAMILY,
    mistral::FAMILY,
    mixtral::FAMILY,
    olmo2::FAMILY,
    olmoe::FAMILY,
    qwen2::FAMILY,
    qwen2_moe::FAMILY,
    qwen3::FAMILY,
    qwen3_5::DENSE,
    qwen3_5::MIXTURE,
    qwen3_moe::FAMILY,
    qwen3_next::FAMILY,
    smollm3::FAMILY,
];

pub(crate) struct Family {
    pub model_types: &'static [&'static str],
    /// The classes of transformers that may have saved it.
    architectures: &'static [&'static str],
    /// What its config class in transformers gives a key that config.json leaves out.
    pub defaults: fn() -> Value,
    describe: fn(&Fields) -> Result<ModelConfig>,
    /// Parts of its tensors' names, and what names.rs calls them. They are replaced in order.
    pub renames: &'static [(&'static str, &'static str)],
    /// How the names start of tensors that no text passes through.
    pub unused: &'static [&'static str],
}

pub(crate) fn describe(config: Map<String, Value>) -> Result<ModelConfig> {
    let mut config = Value::Object(config);
    // First, so that another family is refused by name and not for the fields that it lacks.
    let family = find(&config)?;
    if family.is_multimodal() && config["text_config"].is_object() {
        config = text_config(config)?;
    }
    if let Some(quantization) = config.get("quantization_config").filter(|value| !value.is_null()) {
        return Err(format!(
            "quantized weights (quantization_config, method {}) are not supported; use an f32, \
             bf16 or f16 checkpoint",
            quantization["quant_method"]
        ));
    }
    (family.describe)(&Fields::new(family, config))
}

/// The language model's part of a multimodal config, with the keys that may stand outside it.
fn text_config(mut outer: Value) -> Result<Value> {
    let mut text = outer["text_config"].take();
    for key in ["eos_token_id", "quantization_config"] {
        if text[key].is_null() {
            text[key] = outer[key].take();
        }
    }
    // The causal class reads the inner flag, and the multimodal class the outer one.
    if outer["tie_word_embeddings"] == true {
        text["tie_word_embeddings"] = true.into();
    }
    let misplaced = |key: &&str| !outer[key].is_null() && outer[key] != text[key];
    match ["rope_scaling", "rope_parameters"].into_iter().find(misplaced) {
        Some(key) => {
            Err(format!("{key} is outside text_config, where the text model does not see it"))
        }
        None => Ok(text),
    }
}

fn find(config: &Value) -> Result<&'static Family> {
    let model_type: Option<String> = parse("model_type", &config["model_type"])?;
    let model_type = model_type.ok_or("missing field `model_type`")?;
    let Some(family) = FAMILIES.iter().find(|family| family.model_types.contains(&&*model_type))
    else {
        let known = FAMILIES.each_ref().map(|family| family.model_types[0]).join(", ");
        return Err(format!("model type {model_type:?} is not supported; these are: {known}"));
    };
    let architectures: Option<Vec<String>> = parse("architectures", &config["architectures"])?;
    // FSDP prefixes the class name when it saves a model.
    let known = |name: &String| {
        let name = name.trim_start_matches("FSDP");
        family.architectures.iter().any(|class| name.eq_ignore_ascii_case(class))
    };
    match architectures.into_iter().flatten().find(|name| !known(name)) {
        Some(name) => Err(format!(
            "architecture {name:?} is not supported; only the {model_type} causal language model is"
        )),
        None => Ok(family),
    }
}

impl Family {
    fn is_multimodal(&self) -> bool {
        self.architectures.iter().any(|class| class.ends_with("ForConditionalGeneration"))
    }
}

impl PartialEq for Family {
    fn eq(&self, other: &Self) -> bool {
        self.model_types == other.model_types
    }
}

impl fmt::Debug for Family {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.model_types[0])
    }
}
