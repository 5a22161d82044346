//! Entropy, the logprobs of chosen ids, and scores for teachers.

use rollick::{Engine, EngineConfig, LogprobsMode, Request, RequestOutput, SamplingParams};
use rollick_model::DType;
use serde_json::json;

use crate::support::{Folder, bound, config, model, sample, size, up_to};

#[test]
fn entropy_and_chosen_ids_describe_the_distribution_of_the_logprobs() {
    // Wide enough that several blocks of a GPU share the row.
    let logits: Vec<f32> = (0..3000).map(|id| ((id * 37) % 3000) as f32 / -256.0).collect();
    let engine = Folder::fixed(&logits, &[]).engine();
    let chosen = [0, 2999, 1, 0];
    for (logprobs_mode, temperature, kept) in [
        (LogprobsMode::Raw, 1.0, 3000),
        (LogprobsMode::Scaled, 0.5, 3000),
        (LogprobsMode::Processed, 0.5, 50),
    ] {
        let weight = |id: u32| match id * 37 % 3000 < kept {
            true => (f64::from(logits[id as usize]) / temperature).exp(),
            false => 0.0,
        };
        let total: f64 = (0..3000).map(weight).sum();
        let chances = (0..3000).map(|id| weight(id) / total).filter(|&own| own > 0.0);
        let entropy: f64 = chances.map(|own| -own * own.ln()).sum();
        let params = SamplingParams {
            temperature: 0.5,
            top_k: 50,
            logprobs_mode,
            logprobs: Some(2),
            return_sampling_mask: true,
            return_entropy: true,
            logprob_token_ids: chosen.into(),
            ..up_to(3)
        };
        let own = sample(&engine, &[1], params).remove(0);
        assert_eq!(own.details.len(), 3);
        for (token, details) in own.tokens.iter().zip(&own.details) {
            let most = bound(2e-6, 1e-3);
            assert!((f64::from(details.entropy.unwrap()) - entropy).abs() < most, "{details:?}");
            for (&id, &got) in chosen.iter().zip(&details.token_id_logprobs) {
                let (got, expected) = (f64::from(got), (weight(id) / total).ln());
                assert!(got == expected || (got - expected).abs() < 10.0 * most, "{id}: {got}");
            }
            assert_eq!(details.token_id_logprobs[0], token.top[0].logprob);
            assert_eq!(token.mask.len(), 50);
        }
    }
}

fn scoring(sequence: &[u32], start: u32) -> Request {
    let rows = sequence[1 + start as usize..].iter().map(|&id| vec![5, id as i32, -1]).collect();
    let params = SamplingParams {
        max_tokens: Some(0),
        prompt_logprobs: Some(1),
        prompt_logprob_start: start,
        prompt_logprob_temperature: 0.7,
        prompt_logprob_token_ids: Some(rows),
        return_entropy: true,
        ..Default::default()
    };
    Request::new(sequence.into(), params)
}

fn together(engine: &Engine, requests: Vec<Request>) -> Vec<RequestOutput> {
    engine.pause(rollick::PauseMode::Keep, false).wait().unwrap();
    let pending = Vec::from_iter(requests.into_iter().map(|own| engine.submit(own).unwrap()));
    engine.resume().wait().unwrap();
    pending.into_iter().map(|own| own.wait().unwrap()).collect()
}

#[test]
fn a_groups_scores_have_its_sampled_bits_and_its_prompt_is_computed_once() {
    let folder = Folder::random(DType::Bf16, model(json!({})));
    let prompt: Vec<u32> = (10..80).collect();
    let params = SamplingParams {
        n: 4,
        temperature: 0.7,
        logprobs_mode: LogprobsMode::Scaled,
        logprobs: Some(1),
        return_entropy: true,
        logprob_token_ids: vec![5],
        ignore_eos: true,
        ..up_to(9)
    };
    let samples = sample(&folder.engine(), &prompt, params);
    let sequences =
        Vec::from_iter(samples.iter().map(|own| [&prompt[..], &own.token_ids()].concat()));
    for rows in [512, 7] {
        let limits =
            EngineConfig { max_num_batched_tokens: size(rows), max_num_seqs: size(4), ..config() };
        let engine = folder.load(&limits);
        let outputs = together(&engine, sequences.iter().map(|own| scoring(own, 69)).collect());
        // The prompt's four whole blocks, and the rest of each sequence.
        assert_eq!(engine.stats().computed_tokens, 64 + 4 * 15, "{rows} rows");
        for (output, sample) in outputs.iter().zip(&samples) {
            assert_eq!(output.prompt_logprobs.as_ref(), Some(&sample.tokens));
            assert_eq!(output.prompt_details.len(), 9);
            for ((scored, sampled), token) in
                output.prompt_details.iter().zip(&sample.details).zip(&sample.tokens)
            {
                assert_eq!(scored.entropy, sampled.entropy);
                let expected = [sampled.token_id_logprobs[0], token.logprob, f32::NEG_INFINITY];
                assert_eq!(scored.token_id_logprobs, expected);
            }
        }
        let [all, none] =
            [0, 78].map(|start| engine.generate(scoring(&sequences[0], start)).unwrap());
        assert_eq!(all.prompt_details[69..], outputs[0].prompt_details);
        assert_eq!(none.prompt_logprobs, Some(Vec::new()));
    }
}
