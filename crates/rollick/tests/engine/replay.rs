//! The replay promise: nothing but the weights, prompt, parameters and seed changes a bit.

use fastrand::Rng;
use rollick::Speculation::{Always, AlwaysWrong, Auto, Lookup, Off};
use rollick::{
    Completion, Device, Engine, EngineConfig, LogprobsMode, Request, SamplingParams, Token,
};
use rollick_model::DType;
use rollick_model::testing::{hybrid, mixture};
use serde_json::json;

use crate::support::{Folder, cache_for, config, on_cuda, sample, settled, size, skip, up_to};

pub fn models() -> impl Iterator<Item = Folder> {
    let others = [(DType::Bf16, mixture()), (DType::F32, hybrid())].into_iter();
    dense_models().into_iter().chain(others.map(|(dtype, config)| Folder::random(dtype, config)))
}

/// Every stored type and tile shape, with sizes that are no multiple of a vector.
fn dense_models() -> [Folder; 4] {
    [
        Folder::random(DType::Bf16, json!({"attention_bias": true, "mlp_bias": true})),
        Folder::random(
            DType::F16,
            json!({"model_type": "qwen3", "num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 40}),
        ),
        Folder::random(
            DType::F32,
            json!({"model_type": "mistral", "sliding_window": 21, "num_attention_heads": 2, "hidden_size": 50}),
        ),
        Folder::random(
            DType::Bf16,
            json!({"model_type": "qwen2", "tie_word_embeddings": true, "num_attention_heads": 7,
                   "num_key_value_heads": 1, "head_dim": 6}),
        ),
    ]
}

fn either<T>(rng: &mut Rng, a: T, b: T) -> T {
    if rng.bool() { a } else { b }
}

pub fn random_request(rng: &mut Rng) -> Request {
    // Prefixes of two texts, so that requests share blocks.
    let mut text = Rng::with_seed(rng.u64(..2));
    let prompt = (0..rng.usize(1..90)).map(|_| text.u32(..211)).collect();
    let top_p = either(rng, 1.0, 0.9);
    let temperature = [0.0, 0.7, 1.0, 1.0][rng.usize(..4)];
    let params = SamplingParams {
        n: rng.u32(1..5),
        seed: Some(either(rng, u64::MAX, 5)),
        max_tokens: Some(rng.u32(3..38)),
        min_tokens: either(rng, 0, 3),
        temperature,
        top_k: either(rng, 0, 30),
        top_p,
        min_p: either(rng, 0.0, 0.02),
        repetition_penalty: either(rng, 1.0, 1.3),
        presence_penalty: either(rng, 0.0, 0.5),
        frequency_penalty: either(rng, 0.0, 0.2),
        logit_bias: either(rng, [].into(), [(9, 2.0)].into()),
        logprobs: Some(rng.u32(..4)),
        prompt_logprobs: (rng.u8(..4) == 0).then_some(2),
        logprobs_mode: either(rng, LogprobsMode::Raw, LogprobsMode::Processed),
        return_sampling_mask: top_p < 1.0 && temperature > 0.0,
        ..Default::default()
    };
    Request::new(prompt, params)
}

/// Debug output tells every two floats apart, 0 and -0 too.
pub fn bits(value: &impl std::fmt::Debug) -> String {
    format!("{value:?}")
}

/// Each sample by itself, from its own seed and an empty cache.
fn alone(engine: &Engine, request: &Request) -> (Vec<Completion>, Option<Vec<Token>>) {
    let mut outputs: Vec<_> = (0..request.params.n)
        .map(|index| {
            engine.reset_prefix_cache().unwrap();
            let seed = request.params.seed.map(|seed| seed.wrapping_add(index.into()));
            let params = SamplingParams { n: 1, seed, ..request.params.clone() };
            engine.generate(Request { params, ..request.clone() }).unwrap()
        })
        .collect();
    let completions = outputs.iter_mut().map(|output| output.completions.remove(0)).collect();
    (completions, outputs.remove(0).prompt_logprobs)
}

#[test]
fn no_batch_cache_state_or_engine_setting_changes_a_bit() {
    samples_are_the_same_in_any_company(false);
}

#[test]
fn no_adapter_in_the_batch_changes_a_bit_of_another_sample() {
    samples_are_the_same_in_any_company(true);
}

fn samples_are_the_same_in_any_company(enable_lora: bool) {
    // The emulator is slow: it takes adapters on one dense model, and shares out the rounds.
    let emulated = matches!(config().device, Device::CudaEmulator { .. });
    for (seed, folder) in (0..).zip(models()).skip(if emulated && enable_lora { 3 } else { 0 }) {
        let rng = &mut Rng::with_seed(seed);
        let load = |config: &EngineConfig| {
            // A GPU launches blocks for the highest rank allowed, whatever is loaded.
            let max_lora_rank = size(23).filter(|_| enable_lora);
            let engine =
                folder.load(&EngineConfig { enable_lora, max_lora_rank, ..config.clone() });
            for (name, rank, part) in [("0", 16, ""), ("1", 5, ".v_proj"), ("2", 23, "mlp")] {
                let lora = || folder.lora(rank, rank as usize, |name| name.contains(part));
                _ = enable_lora.then(|| engine.load_adapter(name, lora()).unwrap());
            }
            engine
        };
        // Adapter 3 is the base.
        let mut requests: Vec<_> = (0..14).map(|index| (index % 4, random_request(rng))).collect();
        let on = |engine: &Engine, (adapter, request): &(usize, Request)| Request {
            adapter: engine.adapter(&adapter.to_string()).ok(),
            ..request.clone()
        };
        let off = EngineConfig { speculation: Off, ..config() };
        // An engine that never had an adapter vouches for the base.
        let (quiet, plain) = (load(&off), folder.load(&off));
        let expect = |request: &(usize, Request)| {
            let engine = if request.0 == 3 { &plain } else { &quiet };
            bits(&alone(engine, &on(engine, request)))
        };
        let mut expected: Vec<_> = requests.iter().map(expect).collect();

        let (mut preemptions, mut hits) = (0, 0);
        for round in (0..8).filter(|round| !emulated || round / 2 % 2 == seed as usize % 2) {
            let tight = round % 2 == 0;
            let config = EngineConfig {
                device: if round % 4 < 2 || on_cuda() {
                    config().device
                } else {
                    Device::CpuPortable
                },
                decode_steps: size([1, 3, 8][round / 2 % 3]).filter(|_| on_cuda()),
                no_graphs: round % 4 >= 2 && on_cuda(),
                threads: size(1 + round % 3),
                max_num_seqs: size(rng.usize(3..40)),
                max_num_batched_tokens: size([1, 7, 16, 33, 300][rng.usize(..5)]),
                kv_cache_tokens: cache_for(&quiet, if tight { rng.usize(128..260) } else { 4096 }),
                speculation: if on_cuda() {
                    [Off, Off, Always, Off, Off, Lookup, Off, Off][round]
                } else {
                    [Always, Off, AlwaysWrong, Auto, Lookup][round % 5]
                },
                ..config()
            };
            let engine = load(&config);
            let order = rng.u64(..);
            Rng::with_seed(order).shuffle(&mut requests);
            Rng::with_seed(order).shuffle(&mut expected);
            let pending: Vec<_> = requests
                .iter()
                .map(|request| engine.submit(on(&engine, request)).unwrap())
                .collect();
            for (pending, expected) in pending.into_iter().zip(&expected) {
                let output = pending.wait().unwrap();
                let got = bits(&(output.completions, output.prompt_logprobs));
                assert!(got == *expected, "model {seed}, {config:?}:\n{got}\n{expected}");
            }
            let stats = settled(&engine);
            assert_eq!(stats.kv_blocks_held, 0);
            preemptions += stats.preemptions;
            hits += stats.prefix_cache_hits;
        }
        assert!(
            preemptions > 0 && hits > 0,
            "model {seed}: {preemptions} preemptions, {hits} hits"
        );
    }
}

#[test]
fn scoring_prompt_and_completion_returns_the_sampled_raw_logprobs() {
    for (seed, folder) in (0..).zip(models()) {
        let (engine, rng) = (folder.engine(), &mut Rng::with_seed(seed));
        for _ in 0..10 {
            let Request { token_ids, params, .. } = random_request(rng);
            let params = SamplingParams {
                logprobs_mode: LogprobsMode::Raw,
                return_sampling_mask: false,
                ..params
            };
            let scoring = SamplingParams { prompt_logprobs: params.logprobs, ..up_to(0) };
            for completion in sample(&engine, &token_ids, params) {
                let whole = [token_ids.clone(), completion.token_ids()].concat();
                let scored =
                    engine.generate(Request::new(whole, scoring.clone())).unwrap().prompt_logprobs;
                assert_eq!(
                    bits(&&scored.unwrap()[token_ids.len() - 1..]),
                    bits(&completion.tokens)
                );
            }
        }
    }
}

#[test]
fn continuing_from_a_prefix_of_a_completion_gives_the_same_rest() {
    for (seed, folder) in (0..).zip(models()) {
        let (engine, rng) = (folder.engine(), &mut Rng::with_seed(seed));
        for _ in 0..10 {
            let Request { token_ids, params, .. } = random_request(rng);
            // These three count output tokens, and the cut turns some of those into prompt.
            let params = SamplingParams {
                n: 1,
                min_tokens: 0,
                presence_penalty: 0.0,
                frequency_penalty: 0.0,
                ..params
            };
            let whole = sample(&engine, &token_ids, params.clone()).remove(0);
            let cut = rng.usize(..whole.tokens.len());
            let prompt = [&token_ids[..], &whole.token_ids()[..cut]].concat();
            let max_tokens = params.max_tokens.map(|most| most - cut as u32);
            engine.reset_prefix_cache().unwrap();
            let rest = sample(&engine, &prompt, SamplingParams { max_tokens, ..params }).remove(0);
            assert_eq!(bits(&rest.tokens), bits(&&whole.tokens[cut..]));
        }
    }
}

/// Stored rollouts replay only while this holds. If a change moves the bits, give the back end a new
/// numerics id along with the new digest.
#[test]
fn the_numerics_id_names_these_bits() {
    let mut digest = blake3::Hasher::new();
    let mut numerics = String::new();
    for (seed, folder) in (0..).zip(dense_models()) {
        let (engine, rng) = (folder.engine(), &mut Rng::with_seed(seed));
        numerics = engine.info().numerics.to_string();
        for _ in 0..8 {
            let completions = engine.generate(random_request(rng)).unwrap().completions;
            for token in completions.iter().flat_map(|completion| &completion.tokens) {
                digest.update(&token.id.to_le_bytes()).update(&token.logprob.to_le_bytes());
            }
        }
    }
    let digest = &digest.finalize().to_hex()[..16];
    match &*numerics {
        "cpu-1" => assert_eq!(digest, "5c2f0c9b3727eb73"),
        "cpu-fast-1" => assert_eq!(digest, "4e18e27c0436dc34"),
        "cuda-2-emulator" => assert_eq!(digest, "ea6615f5726e4fc9"),
        _ if matches!(config().device, Device::Cuda(_)) => {
            skip(&format!("{numerics} has no digest on record; it is {digest}"))
        }
        _ => panic!("record {digest} for {numerics}"),
    }
}
