//! CUDA graphs and launches of several steps.

use rollick::{Completion, Engine, EngineConfig, LogprobsMode, Request, SamplingParams};
use rollick_model::DType;
use serde_json::json;

use crate::plain;
use crate::sampling::{assert_follows, draws, reference};
use crate::support::{Folder, config, sample, size, up_to, use_gpu};

const VOCAB_SIZE: usize = 12;

fn llama() -> Folder {
    let sizes = json!({
        "vocab_size": VOCAB_SIZE, "num_hidden_layers": 1, "num_attention_heads": 2,
        "num_key_value_heads": 1,
    });
    Folder::random(DType::F32, sizes)
}

fn run_together(engine: &Engine, requests: &[Request]) -> Vec<Completion> {
    let pending: Vec<_> =
        requests.iter().map(|request| engine.submit(request.clone()).unwrap()).collect();
    pending.into_iter().flat_map(|pending| pending.wait().unwrap().completions).collect()
}

#[test]
#[cfg_attr(not(feature = "cuda-emulator"), ignore = "the build has no emulator")]
fn samples_follow_the_plain_forward_pass_on_each_path() {
    use_gpu();
    let folder = llama();
    let (prompt, draws) = ([3, 7, 1], draws(VOCAB_SIZE) as u32);
    let params =
        SamplingParams { temperature: 1.3, top_k: 6, top_p: 0.9, ignore_eos: true, ..up_to(2) };
    let next = |context: &[u32]| {
        let logits = plain::logits(&folder.1, context).pop().unwrap();
        reference(&logits.iter().map(|&logit| logit as f32).collect::<Vec<_>>(), &params)
    };
    // The second token is a decode step's, so the pair's distribution tests both kinds of step.
    let pairs = (0..).zip(next(&prompt)).flat_map(|(first, p)| {
        next(&[&prompt[..], &[first]].concat()).into_iter().map(move |q| p * q)
    });
    let expected: Vec<f64> = pairs.collect();

    for (path, continuous, no_graphs) in [
        ("a fixed batch in graphs", false, false),
        ("continuous", true, true),
        ("continuous in graphs", true, false),
    ] {
        let engine = folder.load(&EngineConfig { max_num_seqs: size(50), no_graphs, ..config() });
        // Under continuous batching the lengths differ, so that samples join a running batch.
        let request = |first: u32| {
            let max_tokens = Some(if continuous { 2 + first / 10 % 3 } else { 2 });
            let seed = Some(first.into());
            Request::new(
                prompt.into(),
                SamplingParams { n: 10, seed, max_tokens, ..params.clone() },
            )
        };
        let requests: Vec<_> = (0..draws).step_by(10).map(request).collect();
        let batches = requests.chunks(if continuous { requests.len() } else { 5 });
        let samples = batches.flat_map(|batch| run_together(&engine, batch));
        let pair =
            |sample: Completion| sample.tokens[0].id * VOCAB_SIZE as u32 + sample.tokens[1].id;
        assert_follows(samples.map(pair), &expected, path);
        let stats = engine.stats();
        assert!(if no_graphs {
            stats.graph_steps == 0
        } else {
            stats.graph_steps > 10 * stats.eager_steps
        });
    }
}

/// One of each kind of selection.
fn settings() -> [SamplingParams; 6] {
    let base = SamplingParams { ignore_eos: true, ..up_to(21) };
    [
        base.clone(),
        SamplingParams { temperature: 0.0, logprobs: Some(3), ..base.clone() },
        SamplingParams {
            temperature: 0.7,
            top_k: 5,
            logprobs_mode: LogprobsMode::Processed,
            ..base.clone()
        },
        SamplingParams { top_p: 0.8, return_sampling_mask: true, ..base.clone() },
        SamplingParams {
            min_p: 0.1,
            repetition_penalty: 1.2,
            frequency_penalty: 0.3,
            ..base.clone()
        },
        SamplingParams {
            allowed_token_ids: Some(vec![1, 4, 5]),
            logit_bias: [(4, 1.0)].into(),
            ..base
        },
    ]
}

#[test]
#[cfg_attr(not(feature = "cuda-emulator"), ignore = "the build has no emulator")]
fn every_sampling_setting_takes_the_graph_and_only_the_prompt_does_not() {
    use_gpu();
    let folder = llama();
    for params in settings() {
        for (no_graphs, steps) in [(false, (20, 1)), (true, (0, 21))] {
            let engine = folder.load(&EngineConfig { no_graphs, ..config() });
            sample(&engine, &[1, 2, 3], params.clone());
            assert_eq!((engine.stats().graph_steps, engine.stats().eager_steps), steps);
        }
    }
}

#[test]
#[cfg_attr(not(feature = "cuda-emulator"), ignore = "the build has no emulator")]
fn graphs_buckets_and_steps_per_launch_change_no_bit() {
    use_gpu();
    let folder = llama();
    // Prompts of 1 to 17 tokens and 21 new ones: launches cross a block's end at every offset. A few
    // samples stop inside a launch.
    let requests: Vec<_> = (0..66u32)
        .zip(settings().into_iter().cycle())
        .map(|(i, params)| {
            let stop_token_ids = if i % 7 == 6 { vec![4] } else { vec![] };
            let params = SamplingParams { seed: Some(i.into()), stop_token_ids, ..params };
            Request::new((0..1 + i % 17).map(|j| (i + j * j) % 12).collect(), params)
        })
        .collect();
    let eager = EngineConfig { no_graphs: true, decode_steps: size(1), ..config() };
    let alone = folder.load(&EngineConfig { max_num_seqs: size(1), ..eager });
    let expected = run_together(&alone, &requests);
    // The samples of one request start and end together, so their batch has exactly that size.
    let group = |n| SamplingParams { n, ignore_eos: true, ..up_to(12) };
    let expected_group = sample(&alone, &[7; 9], group(66));
    assert!(expected.iter().any(|sample| (2..8).contains(&sample.tokens.len())));

    for (no_graphs, steps) in [(false, 1), (false, 8), (true, 8)] {
        let settings = EngineConfig {
            no_graphs,
            decode_steps: size(steps),
            max_num_seqs: size(66),
            ..config()
        };
        let engine = folder.load(&settings);
        // The buckets are 1, 2, 4, 8, 16, 32, 48, 64 and 66.
        for batch in [1, 2, 3, 4, 5, 8, 9, 16, 17, 32, 33, 48, 49, 64, 65, 66] {
            assert!(
                run_together(&engine, &requests[..batch]) == expected[..batch],
                "{batch} under {settings:?}"
            );
            assert!(
                sample(&engine, &[7; 9], group(batch as u32)) == expected_group[..batch],
                "{batch} under {settings:?}"
            );
        }
        assert_eq!(engine.stats().graph_steps == 0, no_graphs);
    }
}

#[test]
#[cfg_attr(not(feature = "cuda-emulator"), ignore = "the build has no emulator")]
fn the_share_of_memory_sizes_the_cache_and_too_little_is_named() {
    use_gpu();
    let folder = llama();
    let share = |share| EngineConfig {
        gpu_memory_utilization: Some(share),
        max_num_batched_tokens: size(8),
        ..config()
    };
    let [small, middle, large] =
        [0.02, 0.04, 0.06].map(|s| folder.load(&share(s)).info().kv_cache_tokens);
    assert!(small < middle && (middle - small).abs_diff(large - middle) <= 16);
    let huge = EngineConfig { kv_cache_tokens: size(1 << 30), ..config() };
    for (settings, remedy) in
        [(share(1e-9), "raise --gpu-memory-utilization"), (huge, "lower --kv-cache-tokens")]
    {
        let message =
            rollick::load(folder.0.path().to_str().unwrap(), &settings).err().unwrap().to_string();
        assert!(message.contains("too little GPU memory") && message.contains(remedy), "{message}");
    }
}
