//! Updates from a GPU's memory. On the emulator that is the host's, so these tests can fill it. The
//! tests of rollick-cuda and of the Python package fill a real GPU's.

use std::sync::Arc;

use rollick::{Engine, EngineError, NamedTensor, PauseMode, SleepLevel, WeightUpdate};
use rollick_model::DType::{Bf16, F16, F32};
use serde_json::json;

use crate::support::{Folder, config, lend, model, probe, tokens, use_emulator};

const EMBEDDING: &str = "model.embed_tokens.weight";
const HEAD: &str = "lm_head.weight";

fn apply(
    engine: &Engine,
    on_host: &[NamedTensor],
    on_device: &[NamedTensor],
) -> Result<(), EngineError> {
    let gpu = engine.intake().unwrap().gpu;
    let on_device = on_device.iter().map(|tensor| lend(tensor, gpu, 0)).collect();
    let update = WeightUpdate { tensors: on_host.into(), ..Default::default() };
    engine.update_device_weights(update, on_device)?.wait()
}

#[track_caller]
fn assert_has(engine: &Engine, folder: &Folder, tensors: &[NamedTensor]) {
    let folder = folder.0.path().to_str().unwrap();
    let fresh = rollick::load_with_weights(folder, tensors.into(), &config()).unwrap();
    assert_eq!(engine.status().fingerprint, fresh.status().fingerprint);
    assert_eq!(tokens(engine, probe()), tokens(&fresh, probe()));
}

#[test]
#[cfg_attr(not(feature = "cuda-emulator"), ignore = "the build has no emulator")]
fn whole_partial_and_mixed_updates_give_a_fresh_engines_bits() {
    use_emulator();
    let first = Folder::random(Bf16, model(json!({"model_type": "qwen3", "attention_bias": true})));
    let engine = first.engine();
    let before = (engine.submit(probe()).unwrap(), tokens(&first.engine(), probe()));
    let mut all = first.sibling(F32, 1).update(&engine, "").tensors;
    apply(&engine, &[], &all).unwrap();
    assert_eq!(before.0.wait().unwrap().completions[0].tokens, before.1[0]);
    assert_has(&engine, &first, &all);
    assert_eq!(*engine.status().weight_version, engine.status().fingerprint);

    let mut next = first.sibling(F16, 2).update(&engine, "").tensors;
    fastrand::Rng::with_seed(1).shuffle(&mut next);
    next.truncate(2 * all.len() / 3);
    let (on_host, on_device) = next.split_at(next.len() / 2);
    apply(&engine, on_host, on_device).unwrap();
    all.retain(|old| next.iter().all(|new| new.name != old.name));
    assert_has(&engine, &first, &[all, next].concat());
}

#[test]
#[cfg_attr(not(feature = "cuda-emulator"), ignore = "the build has no emulator")]
fn a_sleeping_engine_takes_them_in_parts_and_may_sleep_again() {
    use_emulator();
    let first = Folder::random(Bf16, model(json!({})));
    let engine = first.engine();
    let sleep = |level| engine.sleep(level, PauseMode::Wait).wait().unwrap();
    let mut all = first.sibling(Bf16, 1).update(&engine, "").tensors;
    sleep(SleepLevel::Discard);
    apply(&engine, &all[..3], &[]).unwrap();
    apply(&engine, &[], &all[3..9]).unwrap();
    assert!(engine.status().sleeping && engine.status().fingerprint.is_empty());
    sleep(SleepLevel::Offload);
    apply(&engine, &[], &all[9..12]).unwrap();
    apply(&engine, &all[12..], &[]).unwrap();
    engine.wake_up().wait().unwrap();
    assert_has(&engine, &first, &all);

    sleep(SleepLevel::Offload);
    all = first.sibling(F32, 2).update(&engine, "").tensors;
    apply(&engine, &[], &all).unwrap();
    engine.wake_up().wait().unwrap();
    assert_has(&engine, &first, &all);
}

#[test]
#[cfg_attr(not(feature = "cuda-emulator"), ignore = "the build has no emulator")]
fn a_tied_head_must_equal_the_embedding_wherever_each_is() {
    use_emulator();
    let first = Folder::random(Bf16, json!({"tie_word_embeddings": true}));
    let engine = first.engine();
    let mut all = first.update(&engine, "").tensors;
    let place = all.iter().position(|tensor| tensor.name == EMBEDDING).unwrap();
    let table = |seed, name: &str| {
        let tensors = first.sibling(Bf16, seed).update(&engine, "").tensors;
        let found = tensors.into_iter().find(|tensor| tensor.name == EMBEDDING).unwrap();
        NamedTensor { name: name.into(), ..found }
    };
    let cases: [(&[_], &[_]); 4] = [
        (&[], &[HEAD]),
        (&[], &[HEAD, EMBEDDING]),
        (&[HEAD], &[EMBEDDING]),
        (&[EMBEDDING], &[HEAD]),
    ];
    for (seed, (on_host, on_device)) in (1..).zip(cases) {
        let apply_with = |head_seed| {
            let [on_host, on_device] = [on_host, on_device].map(|names| {
                let own = |&name: &&str| table(if name == HEAD { head_seed } else { seed }, name);
                Vec::from_iter(names.iter().map(own))
            });
            apply(&engine, &on_host, &on_device)
        };
        if seed > 1 {
            let refusal = apply_with(0).unwrap_err().to_string();
            assert!(refusal.contains("lm_head.weight differs"), "{refusal}");
        }
        apply_with(seed).unwrap();
        all[place] = table(seed, EMBEDDING);
        assert_has(&engine, &first, &all);
    }
}

#[test]
#[cfg_attr(not(feature = "cuda-emulator"), ignore = "the build has no emulator")]
fn a_bad_tensor_is_named_and_nothing_changes() {
    use_emulator();
    let first = Folder::random(Bf16, model(json!({})));
    let engine = first.engine();
    let (gpu, status) = (engine.intake().unwrap().gpu, engine.status());
    let mut others = first.sibling(Bf16, 1).update(&engine, "").tensors;
    let last = others.pop().unwrap();
    let mut bytes = (*last.data).as_ref().to_vec();
    bytes.splice(bytes.len() - 2.., [0x80, 0x7f]);
    let infinite = NamedTensor { data: Arc::new(bytes), ..last.clone() };
    let short = NamedTensor { shape: vec![1], ..last.clone() };
    for (bad, on_host, words) in [
        (Some(lend(&infinite, gpu, 0)), None, "holds a NaN or an infinity"),
        (Some(lend(&short, gpu, 0)), None, "has shape [1]"),
        (Some(lend(&last, 1, 0)), None, "is on cuda:1"),
        (Some(lend(&last, gpu, 1)), None, "is at 0x"),
        (Some(lend(&last, gpu, 0)), Some(last.clone()), "is there twice"),
        (None, Some(infinite.clone()), "holds a NaN or an infinity"),
        (None, None, "is missing"),
    ] {
        let mut tensors = Vec::from(&others[..4]);
        tensors.extend(on_host);
        let on_device = others[4..].iter().map(|tensor| lend(tensor, gpu, 0)).chain(bad).collect();
        let update = WeightUpdate { tensors, version: None, complete: true };
        let outcome = engine.update_device_weights(update, on_device).and_then(|done| done.wait());
        let refusal = outcome.unwrap_err().to_string();
        assert!(refusal.contains(&format!("{} {words}", last.name)), "{refusal}");
    }
    assert_eq!(engine.status(), status);
    assert_has(&engine, &first, &first.update(&engine, "").tensors);
}
