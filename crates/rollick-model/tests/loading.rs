//! What loading accepts, and what it says when it refuses.

use std::fs;
use std::path::Path;

use rollick_model::testing::{TinyModel, hybrid, mixture};
use rollick_model::{DType, Model, ModelConfig, ModelError};
use serde_json::{Value, json};
use tempfile::TempDir;

fn tiny(overrides: Value) -> (TempDir, TinyModel) {
    let dir = TempDir::new().unwrap();
    let model = TinyModel::create(dir.path(), DType::Bf16, 0, overrides);
    (dir, model)
}

fn fingerprint(dir: &Path) -> Result<String, ModelError> {
    let Model { schema, weights } = Model::open(dir)?;
    Ok(schema.fingerprint(&weights.digests).unwrap())
}

#[track_caller]
fn assert_refused(dir: &Path, cause: &str) {
    let message = fingerprint(dir).unwrap_err().to_string();
    assert!(message.contains(cause), "{message}");
}

#[test]
fn an_unsupported_config_is_refused_by_name() {
    for (key, value, cause) in [
        ("model_type", json!("gpt2"), "gpt2"),
        ("architectures", json!(["LlamaForSequenceClassification"]), "SequenceClassification"),
        ("quantization_config", json!({"quant_method": "awq"}), "awq"),
        ("is_causal", json!(false), "is_causal"),
        ("hidden_act", json!("gelu"), "gelu"),
        ("rope_scaling", json!({"type": "longrope"}), "longrope"),
        ("rope_parameters", json!({"rope_type": "dynamic", "factor": 2}), "dynamic"),
        ("rope_parameters", json!({"rope_type": "llama3", "factor": 2}), "low_freq_factor"),
        ("rope_parameters", json!({"full_attention": {}}), "each layer type"),
        ("rope_theta", json!(-1), "not finite"),
        ("partial_rotary_factor", json!(0.5), "partial_rotary_factor"),
        ("num_key_value_heads", json!(4), "num_key_value_heads"),
        ("num_attention_heads", json!(0), "num_attention_heads"),
        ("num_hidden_layers", json!(1u64 << 40), "num_hidden_layers"),
        ("hidden_size", json!("48"), "hidden_size"),
        ("head_dim", json!(15), "head_dim"),
        ("vocab_size", json!(212), "lm_head.weight has shape [211, 48]"),
        ("num_hidden_layers", json!(1), "model.layers.1."),
        ("attention_bias", json!(true), "k_proj.bias is missing"),
    ] {
        let (dir, mut model) = tiny(json!({}));
        model.config[key] = value;
        model.save(dir.path());
        assert_refused(dir.path(), cause);
    }
}

fn gemma() -> Value {
    json!({"model_type": "gemma3_text", "sliding_window_pattern": 2})
}

fn olmoe() -> Value {
    json!({"model_type": "olmoe", "num_experts": 9})
}

#[test]
fn an_option_of_a_family_that_is_not_implemented_or_makes_no_sense_is_refused_by_name() {
    for (family, key, value) in [
        (gemma(), "attn_logit_softcapping", json!(50)),
        (gemma(), "final_logit_softcapping", json!(30)),
        (gemma(), "use_bidirectional_attention", json!(true)),
        (gemma(), "hidden_activation", json!("relu")),
        (gemma(), "rope_parameters", json!({"rope_theta": 5})),
        (hybrid(), "attn_output_gate", json!(false)),
        (hybrid(), "output_gate_type", json!("sigmoid")),
        (
            json!({"model_type": "mixtral", "num_experts": 2, "sliding_window": 9}),
            "layer_types",
            json!(vec!["full_attention"; 2]),
        ),
        (hybrid(), "partial_rotary_factor", json!(0.2)),
        (hybrid(), "linear_num_value_heads", json!(3)),
        (hybrid(), "layer_types", json!(vec!["linear_attention"; 4])),
        (hybrid(), "quantization_config", json!({"quant_method": "fp8"})),
        (mixture(), "num_experts_per_tok", json!(8)),
        (mixture(), "num_experts", json!(1 << 20)),
        (mixture(), "num_local_experts", json!(6)),
        (mixture(), "decoder_sparse_step", json!(0)),
        (olmoe(), "clip_qkv", json!(-1)),
        (json!({"model_type": "granite"}), "attention_multiplier", json!(0)),
        (json!({"model_type": "smollm3"}), "no_rope_layers", json!([1])),
    ] {
        let (dir, mut model) = tiny(family);
        model.config[key] = value;
        model.save(dir.path());
        assert_refused(dir.path(), key);
    }
}

#[test]
fn a_multimodal_config_means_its_text_config_and_a_rope_outside_that_is_refused() {
    let (dir, mut model) = tiny(hybrid());
    let flat = ModelConfig::load(dir.path()).unwrap();
    model.config =
        json!({"model_type": "qwen3_5_moe", "text_config": model.config, "rms_norm_eps": 1});
    model.save(dir.path());
    assert_eq!(ModelConfig::load(dir.path()).unwrap(), flat);
    model.config["rope_scaling"] = json!({"rope_type": "yarn", "factor": 4});
    model.save(dir.path());
    assert_refused(dir.path(), "rope_scaling is outside text_config");
}

#[test]
fn what_changes_the_logits_changes_the_fingerprint_and_cannot_come_by_update() {
    let granite = || json!({"model_type": "granite"});
    for (family, key, value) in [
        (mixture(), "num_experts_per_tok", json!(2)),
        (mixture(), "norm_topk_prob", json!(true)),
        (hybrid(), "partial_rotary_factor", json!(0.5)),
        (gemma(), "query_pre_attn_scalar", json!(16)),
        (gemma(), "rope_local_base_freq", json!(500)),
        (olmoe(), "clip_qkv", json!(2)),
        (granite(), "embedding_multiplier", json!(2)),
        (granite(), "residual_multiplier", json!(2)),
        (granite(), "attention_multiplier", json!(2)),
        (granite(), "logits_scaling", json!(2)),
        (json!({"model_type": "smollm3"}), "no_rope_layers", json!([1, 0])),
    ] {
        let (dir, mut model) = tiny(family);
        let (config, before) = (ModelConfig::load(dir.path()).unwrap(), fingerprint(dir.path()));
        assert!(Model::read_update(&config, dir.path(), true).is_ok());
        model.config[key] = value;
        model.save(dir.path());
        assert_ne!(fingerprint(dir.path()).unwrap(), before.unwrap(), "{key}");
        let refusal = Model::read_update(&config, dir.path(), true).err().unwrap().to_string();
        assert!(refusal.contains("no update can change"), "{refusal}");
    }
}

/// Rollout files store fingerprints.
#[test]
fn the_fingerprints_are_those_on_record() {
    let qwen2 = json!({"model_type": "qwen2", "use_sliding_window": true, "max_window_layers": 1});
    let yarn = json!({"rope_type": "yarn", "factor": 2.0});
    let models = [
        (json!({"attention_bias": true, "mlp_bias": true}), "cade7d315575ddaa2fb55bd239d89dd0"),
        (
            json!({"model_type": "mistral", "rms_norm_eps": 1e-5}),
            "8f57c05421fa807335a97556108107aa",
        ),
        (qwen2, "e6914758328f4a2824ac3ebd6725a70e"),
        (
            json!({"model_type": "qwen3", "rope_scaling": yarn, "tie_word_embeddings": true}),
            "6eeb801d9b6f6706d1e68e7754d8b7d1",
        ),
        (mixture(), "f205e3b0a375437c619581f2cca0b455"),
        (hybrid(), "c5f14f617fb147e2fae3c63ceec25260"),
        (gemma(), "cad8de9988817e22ed27bd152e36050c"),
    ];
    for (config, expected) in models {
        assert_eq!(fingerprint(tiny(config).0.path()).unwrap(), expected);
    }
}

#[test]
fn a_broken_folder_is_refused_with_the_cause() {
    let (dir, _) = tiny(json!({}));
    let (dir, weights) = (dir.path(), dir.path().join("model.safetensors"));
    let bytes = fs::read(&weights).unwrap();
    fs::write(&weights, &bytes[..bytes.len() - 1]).unwrap();
    assert_refused(dir, "truncated, in tensor \"model.norm.weight\"");
    fs::write(&weights, &bytes[..20]).unwrap();
    assert_refused(dir, "truncated, or not a safetensors file");
    fs::write(&weights, "version https://git-lfs.github.com/spec/v1\n").unwrap();
    assert_refused(dir, "git lfs pull");
    fs::remove_file(&weights).unwrap();
    assert_refused(dir, "no model.safetensors");
    let index = dir.join("model.safetensors.index.json");
    fs::write(&index, r#"{"weight_map": {"a": "part-2.safetensors"}}"#).unwrap();
    assert_refused(dir, "part-2.safetensors");
    fs::write(&index, r#"{"weight_map": {"a": "../other.safetensors"}}"#).unwrap();
    assert_refused(dir, "outside the folder");
    fs::rename(dir.join("config.json"), dir.join("adapter_config.json")).unwrap();
    assert_refused(dir, "PEFT adapter");
}

#[test]
fn generation_config_gives_the_eos_ids_and_nothing_else() {
    let (dir, _) = tiny(json!({}));
    let mut expected = ModelConfig::load(dir.path()).unwrap();
    assert_eq!(expected.eos_token_ids, [2]);
    let text = "\u{feff}{\"eos_token_id\": [7, -1, 9], \"top_k\": 1, \"temperature\": 0.1}\r\n";
    fs::write(dir.path().join("generation_config.json"), text).unwrap();
    expected.eos_token_ids = vec![7, 9];
    assert_eq!(ModelConfig::load(dir.path()).unwrap(), expected);
}

#[test]
fn the_fingerprint_follows_what_changes_the_logits() {
    let (dir, mut model) = tiny(json!({"tie_word_embeddings": true}));
    let mut after = |edit: fn(&mut TinyModel)| {
        edit(&mut model);
        model.save(dir.path());
        fingerprint(dir.path()).unwrap()
    };
    let first = after(|_| ());
    let copy_head = |model: &mut TinyModel| {
        let table = model.tensors["model.embed_tokens.weight"].clone();
        model.tensors.insert("lm_head.weight".into(), table);
    };
    assert_eq!(after(copy_head), first);
    assert_eq!(after(|model| _ = model.tensors.remove("model.embed_tokens.weight")), first);
    assert_eq!(after(|model| model.config["torch_dtype"] = json!("float32")), first);
    let other_rope = after(|model| model.config["rope_theta"] = json!(500));
    assert_ne!(other_rope, first);
    let nudge =
        |model: &mut TinyModel| model.tensors.get_mut("model.norm.weight").unwrap().1[0] += 0.1;
    assert_ne!(after(nudge), other_rope);
}

#[test]
fn a_damaged_config_or_header_loads_or_is_refused_but_never_panics() {
    let rope = json!({"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 128});
    let qwen2 = json!({
        "model_type": "qwen2", "rope_theta": 1e4, "rms_norm_eps": 1e-6,
        "use_sliding_window": true, "sliding_window": 8, "max_window_layers": 1,
        "layer_types": ["full_attention", "sliding_attention"], "tie_word_embeddings": true,
    });
    for mut config in [qwen2, mixture(), hybrid(), gemma()] {
        config["rope_scaling"] = rope.clone();
        damage(config);
    }
}

fn damage(config: Value) {
    let (dir, model) = tiny(config);
    let odd = json!([
        null,
        true,
        0,
        1,
        -1,
        3,
        0.5,
        1e-320,
        1e300,
        1 << 20,
        u64::MAX,
        "",
        "x",
        [],
        [null],
        [1, 1],
        {}
    ]);
    let keys = |object: &Value, parent| {
        Vec::from_iter(object.as_object().unwrap().keys().map(|key| format!("{parent}/{key}")))
    };
    let places =
        [keys(&model.config, ""), keys(&model.config["rope_scaling"], "/rope_scaling")].concat();
    let (mut rng, mut loaded) = (fastrand::Rng::with_seed(0), 0);
    for _ in 0..1500 {
        let mut config = model.config.clone();
        for _ in 0..rng.usize(1..4) {
            if let Some(value) = config.pointer_mut(rng.choice(&places).unwrap()) {
                *value = rng.choice(odd.as_array().unwrap()).unwrap().clone();
            }
        }
        fs::write(dir.path().join("config.json"), config.to_string()).unwrap();
        loaded += usize::from(fingerprint(dir.path()).is_ok());
    }
    assert!((30..1000).contains(&loaded), "{loaded}");

    model.save(dir.path());
    let path = dir.path().join("model.safetensors");
    let (whole, expected) = (fs::read(&path).unwrap(), fingerprint(dir.path()).unwrap());
    for _ in 0..500 {
        let mut bytes = whole.clone();
        bytes[rng.usize(..1000)] = rng.choice(*b"0189\",:[]{}\xff\0").unwrap();
        bytes.truncate(if rng.bool() { whole.len() } else { rng.usize(..whole.len()) });
        fs::write(&path, bytes).unwrap();
        assert!(fingerprint(dir.path()).ok().is_none_or(|found| found == expected));
    }
}
