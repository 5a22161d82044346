//! A hybrid's recurrent states, and a mixture's routed experts, through the cache.

use rollick::{Engine, EngineConfig, EngineError, Request, SamplingParams};
use rollick_model::DType;
use rollick_model::testing::hybrid;
use serde_json::json;

use crate::support::{Folder, config, on_cuda, probe, sample, settled, size, up_to};

fn refusal(folder: &Folder, config: &EngineConfig) -> String {
    rollick::load(folder.0.path().to_str().unwrap(), config).err().unwrap().to_string()
}

fn computed(engine: &Engine) -> usize {
    settled(engine).computed_tokens as usize
}

#[test]
fn a_group_shares_one_prefill_and_the_next_turn_goes_on_from_a_sample() {
    let folder = Folder::random(DType::Bf16, hybrid());
    let (engine, prompt) = (folder.engine(), probe().token_ids);
    let group = sample(&engine, &prompt, SamplingParams { n: 8, ..probe().params });
    assert_eq!(computed(&engine), 39 + 8 * 5);

    let token_ids = [prompt, group[3].token_ids(), vec![7, 8]].concat();
    let next_turn = Request { token_ids, ..probe() };
    let (warm, cold) = (engine.generate(next_turn.clone()), folder.engine().generate(next_turn));
    let (warm, cold) = (warm.unwrap(), cold.unwrap());
    assert_eq!((warm.cached_tokens, cold.cached_tokens), (40 + 4, 0));
    assert_eq!(warm.completions, cold.completions);
}

#[test]
fn routed_experts_start_where_the_request_says() {
    let folder = Folder::random(DType::Bf16, hybrid());
    let engine = folder.engine();
    let routed = |start, params: SamplingParams| {
        let params = SamplingParams { routed_experts_prompt_start: start, ..params };
        sample(&engine, &probe().token_ids, params).remove(0).routed_experts.unwrap()
    };
    let all = routed(0, probe().params);
    assert_eq!(all.shape(), [40 + 5 - 1, 4, 2]);
    for start in [1, 39, 40] {
        assert_eq!(routed(start, probe().params).ids, all.ids[start as usize * 8..]);
    }
    assert_eq!(routed(40, up_to(1)).shape(), [0, 4, 2]);
    let scoring = SamplingParams { prompt_logprobs: Some(0), ..up_to(0) };
    assert_eq!(routed(0, scoring).ids, all.ids[..39 * 8]);
}

#[test]
fn a_router_that_is_not_finite_fails_the_request() {
    let folder = Folder::edited(DType::F32, hybrid(), |model| {
        let router = &mut model.tensors.get_mut("model.layers.1.mlp.gate.weight").unwrap().1;
        *router.last_mut().unwrap() = f32::NAN;
    });
    assert_eq!(folder.engine().generate(probe()).unwrap_err(), EngineError::NonFinite);
}

#[test]
fn a_cache_must_have_room_beside_the_states() {
    let folder = Folder::random(DType::Bf16, hybrid());
    let least = 3 * folder.engine().info().state_cache_tokens + 32;
    let with = |tokens| EngineConfig { kv_cache_tokens: size(tokens), ..config() };
    assert!(refusal(&folder, &with(least - 1)).contains(&format!("at least {least}")));
    assert_eq!(folder.load(&with(least)).info().limits.max_model_len, 16);
}

#[test]
fn what_a_model_or_a_device_cannot_do_is_refused_by_name() {
    let dense = Folder::random(DType::Bf16, json!({}));
    let recording = EngineConfig { enable_return_routed_experts: true, ..config() };
    assert!(refusal(&dense, &recording).contains("this llama model has none"));
    let params = SamplingParams { routed_experts_prompt_start: 1, ..up_to(1) };
    let error = dense.engine().check(Request::new(vec![1, 2], params)).unwrap_err();
    assert!(error.to_string().contains("--enable-return-routed-experts"), "{error}");

    if !on_cuda() {
        return;
    }
    for (mut model, name, size) in [
        (hybrid(), "linear_key_head_dim", 129),
        (
            json!({"model_type": "qwen3_moe", "num_experts": 40, "moe_intermediate_size": 4}),
            "num_experts_per_tok",
            33,
        ),
    ] {
        model[name] = json!(size);
        let message = refusal(&Folder::random(DType::Bf16, model), &config());
        assert!(message.contains(&format!("{name} {size} is not supported on a GPU")), "{message}");
    }
}
