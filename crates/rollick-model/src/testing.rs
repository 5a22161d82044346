//! Tiny random models on disk.

use std::collections::BTreeMap;
use std::path::Path;

use half::{bf16, f16};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Map, Value, json};

use crate::names::Sources;
use crate::{DType, Decoder, Linear, ModelConfig, Vector};

/// A model's weights as shapes alone, for one that is too large to make.
pub fn shapes(config: &ModelConfig) -> Decoder<Linear<'static>, Vector<'static>> {
    Sources::new(config, !config.tied).fill(|_| None)
}

/// Overrides for a mixture of experts, with a shared one and a dense layer.
pub fn mixture() -> Value {
    json!({
        "model_type": "qwen2_moe", "num_hidden_layers": 3, "mlp_only_layers": [1], "num_experts": 7,
        "num_experts_per_tok": 3, "moe_intermediate_size": 20, "shared_expert_intermediate_size": 36,
    })
}

/// Overrides for a hybrid of DeltaNet and attention, with experts. Its state takes several blocks.
pub fn hybrid() -> Value {
    json!({
        "model_type": "qwen3_5_moe_text", "num_hidden_layers": 4, "full_attention_interval": 2,
        "linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 14,
        "linear_value_head_dim": 22, "num_experts": 5, "num_experts_per_tok": 2,
        "moe_intermediate_size": 20, "shared_expert_intermediate_size": 12,
    })
}

/// A model that a test may edit before it saves it.
pub struct TinyModel {
    pub config: Value,
    pub dtype: DType,
    /// Shapes and values, by name.
    pub tensors: BTreeMap<String, (Vec<usize>, Vec<f32>)>,
}

impl TinyModel {
    /// A two-layer Llama with `overrides` laid over its config, saved in `dir`.
    pub fn create(dir: &Path, dtype: DType, seed: u64, overrides: Value) -> Self {
        let mut config = json!({
            "model_type": "llama", "vocab_size": 211, "hidden_size": 48, "intermediate_size": 72,
            "num_hidden_layers": 2, "num_attention_heads": 6, "num_key_value_heads": 2,
            "head_dim": 16, "max_position_embeddings": 256, "eos_token_id": 2,
        });
        for (key, value) in overrides.as_object().expect("an object") {
            config[key] = value.clone();
        }
        let mut model = Self { config, dtype, tensors: BTreeMap::new() };
        model.save(dir);
        model.randomize(&ModelConfig::load(dir).expect("a valid config"), seed);
        model.save(dir);
        model
    }

    /// As [`create`](Self::create) in f32, with a tokenizer whose ids 0 to 255 are the bytes, 256
    /// is `<s>` and 257 is `</s>`.
    pub fn with_tokenizer(dir: &Path, seed: u64, mut overrides: Value) -> Self {
        std::fs::write(dir.join("tokenizer.json"), byte_level_tokenizer().to_string())
            .expect("a writable folder");
        overrides["vocab_size"] = json!(258);
        Self::create(dir, DType::F32, seed, overrides)
    }

    fn randomize(&mut self, config: &ModelConfig, seed: u64) {
        let mut rng = fastrand::Rng::with_seed(seed);
        for (name, shape) in Sources::new(config, !config.tied).tensors() {
            let (mean, spread) = match shape[..] {
                [_] if name.contains("norm") => (1.0, 0.3),
                // A state must last for many tokens, or a wrong one would not show.
                [_] if name.ends_with("A_log") => (-3.0, 2.0),
                [_] => (0.0, 0.3),
                // Large enough that attention and the next-token distribution are far from uniform.
                _ => (0.0, 2.5 / (shape[shape.len() - 1] as f32).sqrt()),
            };
            let values =
                (0..shape.iter().product()).map(|_| mean + spread * (2.0 * rng.f32() - 1.0));
            self.tensors.insert(name, (shape.clone(), values.collect()));
        }
    }

    pub fn save(&self, dir: &Path) {
        let (dtype, encode): (_, fn(&f32) -> Vec<u8>) = match self.dtype {
            DType::F32 => (Dtype::F32, |x| x.to_le_bytes().into()),
            DType::Bf16 => (Dtype::BF16, |&x| bf16::from_f32(x).to_le_bytes().into()),
            DType::F16 => (Dtype::F16, |&x| f16::from_f32(x).to_le_bytes().into()),
        };
        let encode = |(_, values): &(_, Vec<f32>)| values.iter().flat_map(encode).collect();
        let bytes: Vec<Vec<u8>> = self.tensors.values().map(encode).collect();
        let views = self.tensors.iter().zip(&bytes).map(|((name, (shape, _)), bytes)| {
            (name, TensorView::new(dtype, shape.clone(), bytes).expect("a consistent tensor"))
        });
        let file = safetensors::serialize(views, None).expect("valid tensors");
        std::fs::write(dir.join("model.safetensors"), file).expect("a writable folder");
        std::fs::write(dir.join("config.json"), self.config.to_string())
            .expect("a writable folder");
    }
}

fn byte_level_tokenizer() -> Value {
    let mut spare = '\u{100}'..;
    let bytes = (0..=255u8).map(char::from).map(|c| {
        let printable = !c.is_control() && !c.is_whitespace() && c != '\u{AD}';
        if printable { c } else { spare.next().expect("an endless range") }.to_string()
    });
    let tokens = bytes.chain(["<s>".into(), "</s>".into()]);
    let vocab: Map<_, _> = tokens.zip(0..).map(|(token, id)| (token, json!(id))).collect();
    let stage = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false});
    let sequence = json!({"Sequence": {"id": "A", "type_id": 0}});
    json!({
        "version": "1.0",
        "model": {"type": "BPE", "vocab": vocab, "merges": []},
        "pre_tokenizer": stage,
        "decoder": stage,
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [{"SpecialToken": {"id": "<s>", "type_id": 0}}, sequence],
            "pair": [sequence],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [256], "tokens": ["<s>"]}},
        },
    })
}
