//! What needs the random bits in hand. The distribution itself is tested through the engine.

use std::sync::Arc;

use rollick_core::{Limits, SamplingParams, SlotInit};

use super::*;
use crate::Isa;
use crate::simd::with_simd;

fn select(logits: &[f32], params: &SamplingParams, random: u64) -> Result<Token, SampleError> {
    let limits = Limits { vocab_size: logits.len(), max_model_len: 8, eos_token_ids: vec![] };
    // So that its bits are compared across instruction sets too.
    let params = SamplingParams { return_entropy: true, ..params.clone() };
    let selection = Arc::new(params.select(&limits, 1).unwrap());
    let cursor = Cursor::new(&SlotInit {
        slot: 0,
        selection,
        seed: 0,
        group: 0,
        prompt: [0].into(),
        output: vec![],
    });
    let mut results = Isa::all().into_iter().map(|isa| {
        let mut padded = vec![[f32::NAN; LANES]; logits.len() / LANES + 2];
        padded.as_flattened_mut()[..logits.len()].copy_from_slice(logits);
        with_simd!(isa, |s| Sampler::new(s, logits.len(), Precision::Exact).select(
            &mut padded,
            &cursor,
            &Allowed::default(),
            random
        ))
    });
    let portable = results.next().unwrap();
    results.for_each(|result| assert_eq!(result, portable));
    portable.map(|selected| selected.token)
}

#[test]
fn the_smallest_and_largest_draws_stay_in_the_support() {
    let logits = [-1.0, 2.0, 0.5, 3.0, 1.0, -2.0];
    let top_3 = SamplingParams { top_k: 3, ..Default::default() };
    assert_eq!([0, u64::MAX].map(|random| select(&logits, &top_3, random).unwrap().id), [1, 4]);
    let all = SamplingParams::default();
    assert_eq!([0, u64::MAX].map(|random| select(&logits, &all, random).unwrap().id), [0, 5]);
}

#[test]
fn a_tail_of_rare_tokens_gets_its_whole_share_of_the_draws() {
    let mut logits = vec![-18.0; 130_001];
    logits[0] = 0.0;
    let tail = 130_000.0 * (-18f64).exp();
    let tail = tail / (1.0 + tail);
    let at =
        |share: f64| select(&logits, &Default::default(), ((1.0 - share) * 2f64.powi(64)) as u64);
    assert_eq!(at(tail * 1.001).unwrap().id, 0);
    assert!(at(tail * 0.999).unwrap().id > 0);
    assert!(at(tail * 0.5).unwrap().id.abs_diff(65_000) < 10);
}

#[test]
fn non_finite_logits_are_refused() {
    for bad in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
        assert_eq!(select(&[0.0, 1.0, bad], &Default::default(), 0), Err(SampleError::NonFinite));
    }
}

#[test]
fn thresholds_equal_those_of_a_sort() {
    let mut rng = fastrand::Rng::with_seed(0);
    for _ in 0..300 {
        // Coarse logits tie often, as those of a bf16 model do.
        let (spread, grain) = ([0.01, 3.0, 30.0][rng.usize(..3)], [2.0, 1e6][rng.usize(..2)]);
        let logit = |rng: &mut fastrand::Rng| ((rng.f32() - 0.5) * spread * grain).round() / grain;
        let logits: Vec<f32> = (0..rng.usize(1..700)).map(|_| logit(&mut rng)).collect();
        let (top_k, top_p) = (rng.u32(1..800), rng.f32().max(0.01));

        let mut sorted = logits.clone();
        sorted.sort_by(|a, b| b.total_cmp(a));
        let kth = sorted[sorted.len().min(top_k as usize) - 1];
        let weight = |x: &f32| f64::from(x - sorted[0]).exp();
        let total: f64 = sorted.iter().filter(|&&x| x >= kth).map(weight).sum();
        let above = |own: f32| sorted.iter().filter(|&&x| x > own).map(weight).sum::<f64>();
        let kept = |&id: &u32| {
            logits[id as usize] >= kth && above(logits[id as usize]) < f64::from(top_p) * total
        };

        let params =
            SamplingParams { top_k, top_p, return_sampling_mask: true, ..Default::default() };
        let token = select(&logits, &params, rng.u64(..)).unwrap();
        assert_eq!(token.mask, (0..logits.len() as u32).filter(kept).collect::<Vec<_>>());
        assert!(token.mask.contains(&token.id));
    }
}

#[test]
fn a_nucleus_that_float_sums_would_misplace_is_exact() {
    // Each tail token is lost in a float sum beside the sixteen first ones.
    let logits: Vec<f32> =
        (0..40_000).map(|id| if id < 16 { 0.0 } else { -17.0 - (id % 2) as f32 * 3.0 }).collect();
    let kept = |top_p| {
        let params = SamplingParams {
            top_p,
            temperature: 1.13,
            return_sampling_mask: true,
            ..Default::default()
        };
        select(&logits, &params, 0).unwrap().mask.len()
    };
    let total = |floor| {
        logits.iter().filter(|&&x| x >= floor).map(|&x| (f64::from(x) / 1.13).exp()).sum::<f64>()
    };
    let share = (total(-17.0) / total(-20.0)) as f32;
    assert_eq!([0.999, share - 1e-6, share + 1e-6].map(kept), [16, 20_008, 40_000]);
}
