//! After an update, an engine is the one that would have loaded those weights.

use std::sync::Arc;

use rollick::{Engine, EngineError, NamedTensor, WeightUpdate};
use rollick_model::DType::{self, Bf16, F16, F32};
use rollick_model::testing::mixture;
use serde_json::json;

use crate::support::{Folder, config, model, probe, tokens};

const EMBEDDING: &str = "model.embed_tokens.weight";

fn apply(engine: &Engine, update: WeightUpdate) -> Result<(), EngineError> {
    engine.update_weights(update)?.wait()
}

fn only(mut update: WeightUpdate, keep: impl Fn(&str) -> bool) -> WeightUpdate {
    update.tensors.retain(|tensor| keep(&tensor.name));
    WeightUpdate { complete: false, ..update }
}

#[track_caller]
fn assert_same(engine: &Engine, fresh: &Engine) {
    assert_eq!(tokens(engine, probe()), tokens(fresh, probe()));
    assert_eq!(engine.status().fingerprint, fresh.status().fingerprint);
}

#[test]
fn a_cached_prompt_gives_a_fresh_engines_bits_after_an_update_in_any_type() {
    let first = Folder::random(Bf16, model(json!({"model_type": "qwen3", "attention_bias": true})));
    let engine = first.engine();
    for (dtype, seed) in [(Bf16, 1), (F32, 2), (F16, 3)] {
        let (before, next) = (tokens(&engine, probe()), first.sibling(dtype, seed));
        apply(&engine, next.update(&engine, dtype.name())).unwrap();
        assert_same(&engine, &next.engine());
        assert_ne!(tokens(&engine, probe()), before);
        assert_eq!(&*engine.status().weight_version, dtype.name());
    }
}

#[test]
fn a_part_of_a_fused_matrix_can_be_updated_alone() {
    let first = Folder::random(Bf16, model(json!({"attention_bias": true, "hidden_size": 49})));
    let engine = first.engine();
    let mut mixed = first.update(&engine, "").tensors;
    let parts: [(_, DType); 9] = [
        ("experts.2.", F32),
        ("shared_expert_gate", F16),
        ("in_proj_b", F32),
        ("A_log", F32),
        ("0.self_attn.k_proj.weight", Bf16),
        ("1.self_attn.v_proj.bias", Bf16),
        ("up_proj", F32),
        ("0.mlp.gate_proj", F16),
        ("model.norm", F32),
    ];
    for (seed, (part, dtype)) in (1..).zip(parts) {
        let update =
            only(first.sibling(dtype, seed).update(&engine, part), |name| name.contains(part));
        // Each kind of model has only some of these.
        if update.tensors.is_empty() {
            continue;
        }
        mixed.retain(|tensor| !tensor.name.contains(part));
        mixed.extend(update.tensors.clone());
        apply(&engine, update).unwrap();
        let folder = first.0.path().to_str().unwrap();
        assert_same(
            &engine,
            &rollick::load_with_weights(folder, mixed.clone(), &config()).unwrap(),
        );
    }
}

#[test]
fn fused_experts_are_the_same_weights_as_separate_ones() {
    let first = Folder::random(Bf16, mixture());
    let (engine, next) = (first.engine(), first.sibling(Bf16, 1));
    let separate = next.update(&engine, "next");
    let fuse = |layer: usize, name: &str, kinds: &[&str], shape: [usize; 3]| {
        let experts = format!("model.layers.{layer}.mlp.experts");
        let names = (0..7).flat_map(|id| kinds.iter().map(move |kind| (id, kind)));
        let bytes = names.flat_map(|(id, kind)| {
            let name = format!("{experts}.{id}.{kind}.weight");
            (*separate.tensors.iter().find(|tensor| tensor.name == name).unwrap().data)
                .as_ref()
                .to_vec()
        });
        let data = Arc::new(Vec::from_iter(bytes));
        NamedTensor { name: format!("{experts}.{name}"), dtype: Bf16, shape: shape.into(), data }
    };
    let gate_up = |layer| fuse(layer, "gate_up_proj", &["gate_proj", "up_proj"], [7, 40, 48]);
    let down = |layer| fuse(layer, "down_proj", &["down_proj"], [7, 48, 20]);
    let mut fused = only(separate.clone(), |name| !name.contains(".experts."));
    fused.tensors.extend([gate_up(0), down(0), gate_up(2), down(2)]);
    apply(&engine, WeightUpdate { complete: true, ..fused }).unwrap();
    assert_same(&engine, &next.engine());

    let one_expert = only(separate.clone(), |name| name.contains("0.mlp.experts.3.down")).tensors;
    let nans = Arc::new(vec![0xff; 2 * 7 * 48 * 20]);
    for (tensors, cause) in [
        (
            [one_expert, vec![down(0)]].concat(),
            "is there twice, also as model.layers.0.mlp.experts.3",
        ),
        (vec![NamedTensor { shape: vec![7, 20, 48], ..down(0) }], "has shape [7, 20, 48]"),
        (vec![NamedTensor { data: nans, ..down(0) }], "holds a NaN"),
        (
            vec![NamedTensor { name: "model.layers.1.mlp.experts.down_proj".into(), ..down(0) }],
            "has no place",
        ),
    ] {
        let refusal = apply(&engine, WeightUpdate { tensors, ..Default::default() }).unwrap_err();
        assert!(refusal.to_string().contains(&format!("experts.down_proj {cause}")), "{refusal}");
    }
}

#[test]
fn a_tied_head_follows_an_update_under_either_name() {
    let first = Folder::random(Bf16, json!({"tie_word_embeddings": true}));
    let engine = first.engine();
    let table = |seed, name: &str| {
        let other = first.sibling(Bf16, seed);
        let update = only(other.update(&engine, "v"), |name| name == EMBEDDING);
        (NamedTensor { name: name.into(), ..update.tensors[0].clone() }, other)
    };
    for (seed, name) in [(1, EMBEDDING), (2, "lm_head.weight")] {
        let (tensor, mut other) = table(seed, name);
        apply(&engine, WeightUpdate { tensors: vec![tensor], ..Default::default() }).unwrap();
        other
            .1
            .tensors
            .extend(first.1.tensors.clone().into_iter().filter(|(name, _)| name != EMBEDDING));
        other.1.save(other.0.path());
        assert_same(&engine, &other.engine());
        assert_eq!(*engine.status().weight_version, engine.status().fingerprint);
    }
    let tensors = vec![table(3, EMBEDDING).0, table(4, "lm_head.weight").0];
    let refusal = apply(&engine, WeightUpdate { tensors, ..Default::default() }).unwrap_err();
    assert!(refusal.to_string().contains("lm_head.weight differs"), "{refusal}");
}

#[test]
fn a_faulty_tensor_is_refused_by_name_and_nothing_changes() {
    const NAME: &str = "model.layers.1.mlp.up_proj.weight";
    fn set_bytes(tensor: &mut NamedTensor, edit: impl FnOnce(&mut Vec<u8>)) {
        let mut bytes = (*tensor.data).as_ref().to_vec();
        edit(&mut bytes);
        tensor.data = Arc::new(bytes);
    }
    type Fault = fn(&mut Vec<NamedTensor>, usize);
    let faults: [(Fault, _); 6] = [
        (|all, i| _ = all.remove(i), "is missing"),
        (|all, i| all[i].name += "s", "has no place"),
        (|all, i| all.push(all[i].clone()), "twice"),
        (|all, i| all[i].shape.reverse(), "has shape [48, 72]"),
        (|all, i| set_bytes(&mut all[i], |bytes| bytes.truncate(100)), "has 100 bytes"),
        (
            |all, i| set_bytes(&mut all[i], |bytes| bytes[6910..].copy_from_slice(&[0x80, 0xff])),
            "infinity",
        ),
    ];
    let first = Folder::random(Bf16, json!({}));
    let (engine, next) = (first.engine(), first.sibling(Bf16, 1));
    for (fault, cause) in faults {
        let mut update = next.update(&engine, "next");
        let index = update.tensors.iter().position(|tensor| tensor.name == NAME).unwrap();
        fault(&mut update.tensors, index);
        let message = apply(&engine, update).unwrap_err().to_string();
        assert!(message.contains(NAME) && message.contains(cause), "{message}");
    }
    assert!(apply(&engine, WeightUpdate::default()).is_err());
    assert_same(&engine, &first.engine());
    assert_eq!(&*engine.status().weight_version, "default");
}
