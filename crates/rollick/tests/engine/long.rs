//! Contexts across several of a GPU's segments, wide vocabularies and long products: all the places
//! where a small batch and a large one split their work in different ways.

use fastrand::Rng;
use rollick::{
    Completion, Device, Engine, EngineConfig, PauseMode, Request, SamplingParams, Speculation,
};
use rollick_model::DType;
use rollick_model::testing::{hybrid, mixture};
use serde_json::{Value, json};

use crate::replay::{bits, random_request};
use crate::support::{Folder, config, on_cuda, sample, settled, size, up_to};

/// A sample starts in the third segment of 256 tokens, and ends in the fourth.
const PROMPT: usize = 759;
const NEW_TOKENS: u32 = 14;

fn folders() -> impl Iterator<Item = Folder> {
    let dense = |heads: usize, head_dim: usize| json!({"num_attention_heads": heads, "num_key_value_heads": 1, "head_dim": head_dim});
    let with = |mut model: Value, changes: Value| {
        model.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        model
    };
    let models = [
        // A group of five has more queries than a block takes.
        with(dense(14, 16), json!({"num_hidden_layers": 1})),
        with(dense(2, 96), json!({"model_type": "mistral", "sliding_window": 270})),
        with(mixture(), dense(2, 128)),
        with(hybrid(), with(dense(2, 256), json!({"num_hidden_layers": 2}))),
    ];
    let long = json!({"max_position_embeddings": 1024});
    models.into_iter().map(move |model| Folder::random(DType::Bf16, with(model, long.clone())))
}

fn prompt(seed: u64) -> Vec<u32> {
    let mut rng = Rng::with_seed(seed);
    (0..PROMPT).map(|_| rng.u32(..211)).collect()
}

fn group(n: u32, seed: u64) -> SamplingParams {
    SamplingParams { n, seed: Some(seed), ignore_eos: true, logprobs: Some(0), ..up_to(NEW_TOKENS) }
}

/// One sample at a time, and on a GPU one kernel at a time.
fn lone_engine(folder: &Folder) -> Engine {
    let (no_graphs, decode_steps) = (on_cuda(), size(1).filter(|_| on_cuda()));
    let (max_num_seqs, speculation) = (size(1), Speculation::Off);
    folder.load(&EngineConfig { max_num_seqs, no_graphs, decode_steps, speculation, ..config() })
}

fn scores(engine: &Engine, token_ids: Vec<u32>) -> Vec<rollick::Token> {
    let scoring = SamplingParams { prompt_logprobs: Some(0), ..up_to(0) };
    engine.generate(Request::new(token_ids, scoring)).unwrap().prompt_logprobs.unwrap()
}

#[test]
fn a_long_sample_is_the_same_alone_in_its_group_and_when_scored() {
    for (index, folder) in folders().enumerate() {
        // The second prompt shares two segments with the first, and its samples stay in the third.
        let (first, second) = (prompt(0), [&prompt(0)[..530], &prompt(1)[..9]].concat());
        // Samples end at different steps of a launch.
        let stopping = SamplingParams { stop_token_ids: (0..30).collect(), ..group(3, 7) };
        let requests = [Request::new(first.clone(), group(5, 0)), Request::new(second, stopping)];
        let lone = lone_engine(&folder);
        let alone: Vec<Vec<Completion>> =
            requests.iter().map(|each| lone.generate(each.clone()).unwrap().completions).collect();

        // Chunks of 100 end inside segments, and decode rows share their steps.
        let engine = folder.load(&EngineConfig { max_num_batched_tokens: size(100), ..config() });
        let pending = requests.map(|request| engine.submit(request).unwrap());
        let together = pending.map(|pending| pending.wait().unwrap().completions);
        assert!(bits(&together) == bits(&alone), "model {index}");
        assert_eq!(settled(&engine).graph_steps > 0, on_cuda());

        let whole = [first, alone[0][4].token_ids()].concat();
        let scored = scores(&engine, whole.clone());
        assert_eq!(bits(&&scored[PROMPT - 1..]), bits(&alone[0][4].tokens), "model {index}");

        // The same bits could all be wrong. A flipped expert moves a few tokens, but not the median.
        let exact = folder.load(&EngineConfig { device: Device::Cpu, precision: None, ..config() });
        let pairs = scores(&exact, whole).into_iter().zip(scored).skip(512);
        let mut errors: Vec<_> = pairs.map(|(a, b)| (a.logprob - b.logprob).abs()).collect();
        errors.sort_by(f32::total_cmp);
        assert!(errors[errors.len() / 2] < 0.02, "model {index}: {errors:?}");
    }
}

#[test]
fn short_turns_after_a_shared_prefix_each_see_their_whole_window() {
    // A task takes 16 rows, and the window's edge is near the end of the first segment.
    let model = json!({
        "model_type": "mistral", "sliding_window": 270, "num_hidden_layers": 2,
        "num_attention_heads": 4, "num_key_value_heads": 1, "max_position_embeddings": 1024,
    });
    let (folder, prefix) = (Folder::random(DType::Bf16, model), &prompt(0)[..512]);
    let requests = [1, 16, 8, 13, 16, 5].map(|len| {
        let params = SamplingParams { max_tokens: Some(2), ..group(1, 0) };
        Request::new([prefix, &prompt(len as u64)[..len]].concat(), params)
    });
    let engine = folder.engine();
    let alone = requests.clone().map(|each| engine.generate(each).unwrap().completions);

    engine.reset_prefix_cache().unwrap();
    sample(&engine, &prompt(0)[..514], up_to(1));
    engine.pause(PauseMode::Keep, false).wait().unwrap();
    let pending = requests.map(|request| engine.submit(request).unwrap());
    engine.resume().wait().unwrap();
    assert!(bits(&pending.map(|each| each.wait().unwrap().completions)) == bits(&alone));
}

#[test]
fn drafts_across_a_segments_end_change_no_bit() {
    for folder in folders().skip(1).take(2) {
        let expected = sample(&lone_engine(&folder), &prompt(0), group(2, 0));
        let engine = folder.load(&EngineConfig { speculation: Speculation::Always, ..config() });
        for _ in 0..2 {
            assert!(bits(&sample(&engine, &prompt(0), group(2, 0))) == bits(&expected));
        }
        assert!(settled(&engine).accepted_tokens[0] > 0);
    }
}

#[test]
fn a_wide_models_samples_are_the_same_alone_and_in_a_crowd() {
    let sizes = json!({
        "vocab_size": 1500, "hidden_size": 520, "intermediate_size": 520, "num_hidden_layers": 1,
        "num_attention_heads": 2, "num_key_value_heads": 1,
    });
    let (folder, rng) = (Folder::random(DType::Bf16, sizes), &mut Rng::with_seed(0));
    let mut requests: Vec<_> = (0..16).map(|_| random_request(rng)).collect();
    requests.iter_mut().for_each(|request| request.params.max_tokens = Some(6));
    let lone = lone_engine(&folder);
    let generate = |request: &Request| lone.generate(request.clone()).unwrap().completions;
    let alone: Vec<_> = requests.iter().map(generate).collect();

    let engine = folder.engine();
    let pending: Vec<_> =
        requests.iter().map(|each| engine.submit(each.clone()).unwrap()).collect();
    let together: Vec<_> =
        pending.into_iter().map(|each| each.wait().unwrap().completions).collect();
    assert!(bits(&together) == bits(&alone));

    // A sample and one draft are few enough rows to share each among blocks.
    let (speculation, decode_steps) = (Speculation::Always, size(2).filter(|_| on_cuda()));
    let drafting =
        folder.load(&EngineConfig { speculation, decode_steps, max_num_seqs: size(1), ..config() });
    for (request, expected) in requests.iter().zip(&alone).flat_map(|pair| [pair; 2]).take(12) {
        assert!(bits(&drafting.generate(request.clone()).unwrap().completions) == bits(expected));
    }
    assert!(settled(&drafting).accepted_tokens[0] > 0);
}
