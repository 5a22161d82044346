//! Starting, sharing, aborting and failing.

use std::collections::HashSet;

use rollick::{EngineConfig, EngineError, FinishReason, Request, SamplingParams};
use rollick_model::DType;
use serde_json::json;

use crate::support::{Folder, config, sample, settled, size, up_to};

fn tiny() -> Folder {
    Folder::random(DType::Bf16, json!({}))
}

#[test]
fn a_group_of_256_shares_one_prefill_and_touches_only_the_blocks_it_needs() {
    let engine = tiny().load(&EngineConfig { kv_cache_tokens: size(100_000), ..config() });
    let samples =
        sample(&engine, &[5; 100], SamplingParams { n: 256, ignore_eos: true, ..up_to(3) });
    assert!(samples.iter().map(|sample| sample.token_ids()).collect::<HashSet<_>>().len() > 200);
    let stats = settled(&engine);
    assert_eq!(stats.computed_tokens, 99 + 256 * 3);
    assert_eq!((stats.kv_blocks_touched, stats.kv_blocks_held), (6 + 256, 0));
}

#[test]
fn unseeded_requests_differ_and_report_seeds_that_json_keeps() {
    let folder = tiny();
    let unseeded = || SamplingParams { seed: None, ignore_eos: true, ..up_to(20) };
    let [first, second] = [(); 2].map(|()| sample(&folder.engine(), &[1], unseeded()).remove(0));
    assert_ne!(first.tokens, second.tokens);
    assert!(first.seed < 1 << 53);
    assert_eq!(
        sample(&folder.engine(), &[1], SamplingParams { seed: Some(first.seed), ..unseeded() }),
        [first]
    );
}

fn endless() -> (rollick::Engine, Request) {
    let folder = Folder::random(DType::Bf16, json!({"max_position_embeddings": 100_000}));
    let engine = folder.load(&EngineConfig { kv_cache_tokens: size(100_000), ..config() });
    (engine, Request::new(vec![1], SamplingParams { n: 4, ignore_eos: true, ..Default::default() }))
}

#[test]
fn an_aborted_request_returns_its_tokens_so_far_and_a_dropped_one_frees_its_blocks() {
    let (engine, request) = endless();
    let (aborted, dropped) =
        (engine.submit(request.clone()).unwrap(), engine.submit(request).unwrap());
    sample(&engine, &[1], SamplingParams { ignore_eos: true, ..up_to(2) });
    drop(dropped);
    aborted.abort();
    for sample in aborted.wait().unwrap().completions {
        assert!(sample.finish_reason == FinishReason::Abort && !sample.tokens.is_empty());
    }
    assert_eq!(settled(&engine).kv_blocks_held, 0);
}

#[test]
fn dropping_the_engine_answers_those_who_wait() {
    let (engine, request) = endless();
    let pending = engine.submit(request).unwrap();
    drop(engine);
    assert_eq!(pending.wait().unwrap_err(), EngineError::Stopped);
}

#[test]
fn non_finite_logits_fail_only_their_own_request_and_leave_no_trace_in_the_cache() {
    let folder = Folder::edited(DType::Bf16, json!({}), |model| {
        model.tensors.get_mut("model.embed_tokens.weight").unwrap().1[0] = f32::NAN;
    });
    let params = SamplingParams { logit_bias: [(0, -100.0)].into(), ..up_to(20) };
    let expected = sample(&folder.engine(), &[3, 4], params.clone());
    let engine = folder.engine();
    let poisoned = engine.submit(Request::new(vec![0; 15], up_to(5))).unwrap();
    assert_eq!(sample(&engine, &[3, 4], params.clone()), expected);
    assert_eq!(poisoned.wait().unwrap_err(), EngineError::NonFinite);
    // This sample gets the blocks that the NaNs were left in.
    engine.reset_prefix_cache().unwrap();
    let again = sample(&engine, &[3, 4], SamplingParams { n: 4, ..params });
    assert_eq!(again[0], expected[0]);
}

#[test]
fn a_nan_in_any_product_or_norm_of_the_last_layer_fails_the_request() {
    let mut folder = Folder::random(DType::Bf16, json!({}));
    let clean = folder.1.tensors.clone();
    for name in clean.keys().filter(|name| name.contains("layers.1.")) {
        folder.1.tensors.clone_from(&clean);
        folder.1.tensors.get_mut(name).unwrap().1[0] = f32::NAN;
        folder.1.save(folder.0.path());
        let result = folder.engine().generate(Request::new(vec![3; 20], up_to(1)));
        assert_eq!(result.err(), Some(EngineError::NonFinite), "{name}");
    }
}

#[test]
fn a_small_cache_lowers_the_context() {
    let engine = tiny().load(&EngineConfig { kv_cache_tokens: size(40), ..config() });
    assert_eq!(engine.info().limits.max_model_len, 32);
    let params = SamplingParams { n: 3, ignore_eos: true, ..Default::default() };
    assert!(sample(&engine, &[1; 20], params).iter().all(|sample| sample.tokens.len() == 12));
}

#[test]
fn bad_settings_and_names_are_refused_with_the_cause() {
    let folder = tiny();
    let dir = folder.0.path().to_str().unwrap();
    let too_long = EngineConfig { max_model_len: size(257), ..config() };
    for (model, settings, cause) in [
        (dir, &too_long, "--max-model-len must be 1 to 256"),
        ("./no/such/folder", &EngineConfig::default(), "neither a folder nor"),
        (&format!("{dir}/config.json"), &EngineConfig::default(), "give the folder"),
    ] {
        let message = rollick::load(model, settings).err().unwrap().to_string();
        assert!(message.contains(cause), "{message}");
    }
    let stop = SamplingParams { stop: vec!["a".into()], ..up_to(1) };
    assert_eq!(folder.engine().check(Request::new(vec![1], stop)).unwrap_err().param, "stop");
}
