//! Tiny random models on disk.

use std::collections::BTreeMap;
use std::path::Path;

use half::{bf16, f16};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Map, Value, json};

use crate::{DType, ModelConfig};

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
        let mut add = |name: String, shape: &[usize], mean: f32, spread: f32| {
            let values =
                (0..shape.iter().product()).map(|_| mean + spread * (2.0 * rng.f32() - 1.0));
            self.tensors.insert(name, (shape.to_vec(), values.collect()));
        };
        let (hidden, inner) = (config.hidden_size, config.intermediate_size);
        let (q, kv, vocab) = (config.q_size(), config.kv_size(), config.vocab_size);
        let mut norms = vec![("model.norm".to_owned(), hidden)];
        let mut linears = vec![("model.embed_tokens".to_owned(), vocab, hidden, false)];
        linears.extend((!config.tied).then(|| ("lm_head".to_owned(), vocab, hidden, false)));
        for layer in 0..config.num_layers() {
            let name = |name: &str| format!("model.layers.{layer}.{name}");
            norms
                .extend(["input_layernorm", "post_attention_layernorm"].map(|n| (name(n), hidden)));
            if config.qk_norm {
                norms.extend(
                    ["self_attn.q_norm", "self_attn.k_norm"].map(|n| (name(n), config.head_dim)),
                );
            }
            linears.extend([
                (name("self_attn.q_proj"), q, hidden, config.qkv_bias),
                (name("self_attn.k_proj"), kv, hidden, config.qkv_bias),
                (name("self_attn.v_proj"), kv, hidden, config.qkv_bias),
                (name("self_attn.o_proj"), hidden, q, config.output_bias),
                (name("mlp.gate_proj"), inner, hidden, config.mlp_bias),
                (name("mlp.up_proj"), inner, hidden, config.mlp_bias),
                (name("mlp.down_proj"), hidden, inner, config.mlp_bias),
            ]);
        }
        for (name, size) in norms {
            add(format!("{name}.weight"), &[size], 1.0, 0.3);
        }
        for (name, outputs, inputs, has_bias) in linears {
            // Large enough that attention and the next-token distribution are far from uniform.
            add(format!("{name}.weight"), &[outputs, inputs], 0.0, 2.5 / (inputs as f32).sqrt());
            if has_bias {
                add(format!("{name}.bias"), &[outputs], 0.0, 0.3);
            }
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
