//! What ends a sample.

use rollick::{FinishReason, SamplingParams, StopReason};

use crate::support::{Folder, sample, up_to};

/// Ids 1 and 2 are EOS, and nearly always drawn.
fn eager_to_stop() -> rollick::Engine {
    Folder::fixed(&[-6.0, 6.0, 6.0, -6.0], &[1, 2]).engine()
}

#[test]
fn either_eos_id_stops_and_is_kept_with_its_logprob() {
    let samples = sample(&eager_to_stop(), &[0], SamplingParams { n: 16, ..up_to(1) });
    for (id, stop_reason) in [(1, None), (2, Some(StopReason::Token(2)))] {
        let sample = samples.iter().find(|sample| sample.token_ids() == [id]).unwrap();
        assert_eq!((sample.finish_reason, &sample.stop_reason), (FinishReason::Stop, &stop_reason));
        assert!((sample.logprobs()[0] - 0.5f32.ln()).abs() < 1e-4);
    }
}

#[test]
fn without_max_tokens_a_sample_runs_to_the_context_limit() {
    let params = SamplingParams { ignore_eos: true, ..Default::default() };
    let sample = sample(&eager_to_stop(), &[0; 10], params).remove(0);
    assert_eq!((sample.tokens.len(), sample.finish_reason), (54, FinishReason::Length));
}

#[test]
fn min_tokens_masks_both_eos_ids_and_the_stop_ids() {
    let params = SamplingParams { n: 8, min_tokens: 3, stop_token_ids: vec![3], ..up_to(9) };
    for sample in sample(&eager_to_stop(), &[0], params) {
        assert!(matches!(sample.token_ids()[..], [0, 0, 0, 1 | 2]), "{sample:?}");
    }
}

#[test]
fn stop_ids_stop_even_when_eos_is_ignored() {
    let params = SamplingParams { n: 8, ignore_eos: true, stop_token_ids: vec![2], ..up_to(40) };
    for sample in sample(&eager_to_stop(), &[0], params) {
        let ids = sample.token_ids();
        assert_eq!(ids.iter().position(|&id| id == 2), Some(ids.len() - 1));
        assert_eq!(sample.stop_reason, Some(StopReason::Token(2)));
    }
}
