//! The selector on fixed logits, against a reference that sorts and works in f64.

use rollick::{Device, Engine, LogprobsMode, SamplingParams, Token};

use crate::support::{Folder, bound, device, sample, up_to};

/// The emulator runs a thread at a time, so it gets fewer draws, and fewer yet of a wide vocabulary.
pub fn draws(vocab_size: usize) -> usize {
    match (device(), vocab_size) {
        (Device::CudaEmulator { .. }, ..1000) => 4000,
        (Device::CudaEmulator { .. }, _) => 400,
        _ => 20_000,
    }
}

/// The probability of each id under the temperature and truncation of `params`.
pub fn reference(logits: &[f32], params: &SamplingParams) -> Vec<f64> {
    let scaled: Vec<f64> =
        logits.iter().map(|&x| f64::from(x) / f64::from(params.temperature)).collect();
    let mut order: Vec<usize> = (0..logits.len()).collect();
    order.sort_by(|&a, &b| scaled[b].total_cmp(&scaled[a]));
    let softmax = |kept: &[usize]| {
        let mut p = vec![0.0; logits.len()];
        kept.iter().for_each(|&id| p[id] = (scaled[id] - scaled[kept[0]]).exp());
        let total: f64 = p.iter().sum();
        p.into_iter().map(|p| p / total).collect::<Vec<_>>()
    };
    let cut_with_ties = |order: &mut Vec<usize>, count: usize| {
        let last = scaled[order[count.min(order.len()) - 1]];
        order.retain(|&id| scaled[id] >= last);
    };
    if params.top_k > 0 {
        cut_with_ties(&mut order, params.top_k as usize);
    }
    if params.top_p < 1.0 {
        let (p, mut sum) = (softmax(&order), 0.0);
        let short = order.iter().take_while(|&&id| {
            sum += p[id];
            sum < f64::from(params.top_p)
        });
        let count = short.count() + 1;
        cut_with_ties(&mut order, count);
    }
    let (p, best) = (softmax(&order), order[0]);
    order.retain(|&id| p[id] >= f64::from(params.min_p) * p[best]);
    softmax(&order)
}

/// Draws over many seeds and positions.
fn draw(engine: &Engine, params: &SamplingParams) -> Vec<Token> {
    let params = SamplingParams {
        n: draws(engine.info().limits.vocab_size) as u32 / 4,
        max_tokens: Some(4),
        seed: Some(99),
        ..params.clone()
    };
    sample(engine, &[0], params).into_iter().flat_map(|completion| completion.tokens).collect()
}

/// Tokens expected under 50 times are pooled, likeliest first, until the pool is not.
#[track_caller]
pub fn assert_follows(ids: impl Iterator<Item = u32>, p: &[f64], what: &str) {
    let (mut counts, draws) = (vec![0.0; p.len()], draws(p.len()) as f64);
    for id in ids {
        assert!(p[id as usize] > 0.0, "{what}: id {id} is outside the support");
        counts[id as usize] += 1.0;
    }
    assert_eq!(counts.iter().sum::<f64>(), draws);
    let mut order: Vec<usize> = (0..p.len()).collect();
    order.sort_by(|&a, &b| p[b].total_cmp(&p[a]));
    let mut pools = vec![(0.0, 0.0)];
    let mut left = 1.0;
    for id in order {
        if pools.last().unwrap().0 * draws >= 50.0 && left * draws >= 50.0 {
            pools.push((0.0, 0.0));
        }
        let pool = pools.last_mut().unwrap();
        *pool = (pool.0 + p[id], pool.1 + counts[id]);
        left -= p[id];
    }
    assert!(pools.len() > 1, "{what}: nothing to compare");
    for (p, count) in pools {
        let errors = (count / draws - p).abs() / (p * (1.0 - p) / draws).sqrt();
        assert!(
            errors < 4.0,
            "{what}: {count} draws at p = {p} is {errors:.1} standard errors off"
        );
    }
}

fn check_distributions(logits: &[f32], top_k: u32, min_p: f32) {
    let engine = Folder::fixed(logits, &[]).engine();
    let plain = SamplingParams { logprobs_mode: LogprobsMode::Processed, ..Default::default() };
    for (what, params) in [
        ("plain", plain.clone()),
        ("temperature", SamplingParams { temperature: 0.6, ..plain.clone() }),
        ("top-k", SamplingParams { top_k, ..plain.clone() }),
        ("top-p", SamplingParams { top_p: 0.8, ..plain.clone() }),
        ("min-p", SamplingParams { min_p, ..plain.clone() }),
        (
            "all",
            SamplingParams { temperature: 1.4, top_k, top_p: 0.9, min_p: 2.0 * min_p, ..plain },
        ),
    ] {
        let (p, tokens) = (reference(logits, &params), draw(&engine, &params));
        assert_follows(tokens.iter().map(|token| token.id), &p, what);
        let error = |token: &Token| (f64::from(token.logprob) - p[token.id as usize].ln()).abs();
        let worst = tokens.iter().map(error).fold(0.0, f64::max);
        assert!(worst < bound(1e-5, 1e-3), "{what}: a logprob is off by {worst}");
    }
}

const LOGITS: [f32; 10] = [0.5, 2.0, -1.0, 1.5, 1.0, -3.0, 0.0, 1.0, -0.5, 2.5];

#[test]
fn draws_follow_the_distribution_on_a_small_vocabulary() {
    check_distributions(&LOGITS, 4, 0.15);
}

#[test]
fn draws_follow_the_distribution_on_50_000_tokens() {
    // A power law, scattered over the ids.
    let logits: Vec<f32> =
        (0..50_000).map(|id| 6.0 - 1.1 * ((id * 7919 % 50_000 + 1) as f32).ln()).collect();
    check_distributions(&logits, 500, 0.002);
}

#[test]
fn one_seed_draws_independently_for_different_prompts() {
    let engine = Folder::fixed(&LOGITS, &[]).engine();
    let submit = |number: u32| {
        let digits = (0..5).map(|place| number / 10u32.pow(place) % 10).collect();
        engine.submit(rollick::Request::new(digits, up_to(1))).unwrap()
    };
    let pending: Vec<_> = (0..draws(LOGITS.len()) as u32).map(submit).collect();
    let ids =
        pending.into_iter().map(|pending| pending.wait().unwrap().completions[0].tokens[0].id);
    assert_follows(ids, &reference(&LOGITS, &Default::default()), "one seed");
}

fn first_token(engine: &Engine, prompt: &[u32], params: SamplingParams) -> Token {
    sample(engine, prompt, params).remove(0).tokens.remove(0)
}

#[track_caller]
fn assert_close(got: f32, probability: f64) {
    assert!(
        (f64::from(got) - probability.ln()).abs() < bound(1e-5, 1e-3),
        "{got} is not ln {probability}"
    );
}

#[test]
fn bias_comes_before_the_penalty_and_the_penalty_before_the_warpers() {
    let engine = Folder::fixed(&[4.0, 3.0, 2.5, -1.0], &[]).engine();
    let penalized =
        SamplingParams { repetition_penalty: 2.0, return_sampling_mask: true, ..up_to(1) };
    // Id 0 falls from 4 to 2. Each warper would have kept it, had it come first.
    for (params, mask) in [
        (SamplingParams { top_k: 2, ..penalized.clone() }, vec![1, 2]),
        (SamplingParams { top_p: 0.4, ..penalized.clone() }, vec![1]),
        (SamplingParams { min_p: 0.5, ..penalized.clone() }, vec![1, 2]),
        // (4 + 1.5) / 2 stays under 3, where 4 / 2 + 1.5 would not.
        (SamplingParams { top_k: 1, logit_bias: [(0, 1.5)].into(), ..penalized }, vec![1]),
    ] {
        assert_eq!(first_token(&engine, &[0], params).mask, mask);
    }
}

#[test]
fn penalties_count_the_right_tokens_and_come_before_the_temperature() {
    let logits = [4.0, 3.0, -1.0, 0.5];
    let params = SamplingParams {
        temperature: 0.5,
        repetition_penalty: 1.5,
        presence_penalty: 0.3,
        frequency_penalty: 0.4,
        logprobs_mode: LogprobsMode::Processed,
        ..up_to(12)
    };
    let tokens = sample(&Folder::fixed(&logits, &[]).engine(), &[0, 2, 2], params).remove(0).tokens;
    let mut counts = [0.0f32; 4];
    for token in tokens {
        let edited: [f32; 4] = std::array::from_fn(|id| {
            let seen = counts[id] > 0.0 || id == 0 || id == 2;
            let factor = if !seen {
                1.0
            } else if logits[id] < 0.0 {
                1.5
            } else {
                1.0 / 1.5
            };
            logits[id] * factor - 0.4 * counts[id] - 0.3 * counts[id].min(1.0)
        });
        let p = reference(&edited, &SamplingParams { temperature: 0.5, ..Default::default() });
        assert_close(token.logprob, p[token.id as usize]);
        counts[token.id as usize] += 1.0;
    }
}

#[test]
fn raw_logprobs_ignore_every_parameter_and_processed_ones_follow_the_mask() {
    let engine = Folder::fixed(&LOGITS, &[]).engine();
    let params = SamplingParams {
        temperature: 0.6,
        top_p: 0.8,
        logit_bias: [(5, -1.0)].into(),
        logprobs: Some(5),
        return_sampling_mask: true,
        ..up_to(1)
    };
    let raw = first_token(&engine, &[0], params.clone());
    let p = reference(&LOGITS, &Default::default());
    assert_close(raw.logprob, p[raw.id as usize]);
    assert_eq!(raw.top.iter().map(|top| top.id).collect::<Vec<_>>(), [9, 1, 3, 4, 7]);
    raw.top.iter().for_each(|top| assert_close(top.logprob, p[top.id as usize]));
    assert_eq!(raw.rank as usize, LOGITS.iter().filter(|&&x| x >= LOGITS[raw.id as usize]).count());

    let processed = first_token(
        &engine,
        &[0],
        SamplingParams { logprobs_mode: LogprobsMode::Processed, ..params },
    );
    assert_eq!(
        (processed.id, &processed.mask[..], processed.top.len()),
        (raw.id, &[1, 3, 9][..], 3)
    );
    let weight = |&id: &u32| (f64::from(LOGITS[id as usize]) / 0.6).exp();
    assert_close(
        processed.logprob,
        weight(&processed.id) / processed.mask.iter().map(weight).sum::<f64>(),
    );
}

#[test]
fn scaled_logprobs_follow_the_temperature_and_nothing_else() {
    let engine = Folder::fixed(&LOGITS, &[]).engine();
    for temperature in [0.0, 0.6, 1.0] {
        let plain = SamplingParams { temperature, logprobs: Some(10), ..up_to(1) };
        let divisor = if temperature > 0.0 { temperature } else { 1.0 };
        let p = reference(&LOGITS, &SamplingParams { temperature: divisor, ..Default::default() });
        for params in [
            SamplingParams { top_p: 0.8, ..plain.clone() },
            SamplingParams { top_k: 2, repetition_penalty: 2.0, ..plain.clone() },
            plain,
        ] {
            let params = SamplingParams { logprobs_mode: LogprobsMode::Scaled, ..params };
            let token = first_token(&engine, &[9], params);
            assert_close(token.logprob, p[token.id as usize]);
            assert_eq!(token.top.len(), 10);
            token.top.iter().for_each(|top| assert_close(top.logprob, p[top.id as usize]));
        }
    }
}

#[test]
fn argmax_takes_the_lowest_id_of_a_tie_for_every_sample() {
    let engine = Folder::fixed(&[1.0, 3.0, 3.0, 0.0], &[]).engine();
    for temperature in [0.0, -1.0] {
        let samples = sample(&engine, &[0], SamplingParams { n: 3, temperature, ..up_to(2) });
        assert_eq!(
            samples.iter().map(|sample| sample.token_ids()).collect::<Vec<_>>(),
            [[1, 1]; 3]
        );
    }
}

#[test]
fn extreme_parameters_give_finite_logprobs_and_sensible_tokens() {
    let engine = Folder::fixed(&LOGITS, &[]).engine();
    let tiny = f32::from_bits(1);
    let base = SamplingParams { n: 64, logprobs: Some(1024), ..up_to(1) };
    let all: Vec<u32> = (0..10).collect();
    for (params, support) in [
        (SamplingParams { temperature: tiny, ..base.clone() }, vec![9]),
        (SamplingParams { temperature: f32::MAX, ..base.clone() }, all.clone()),
        (
            SamplingParams { temperature: f32::MAX, top_k: 2, min_p: tiny, ..base.clone() },
            vec![1, 9],
        ),
        (SamplingParams { top_p: tiny, ..base.clone() }, vec![9]),
        (SamplingParams { top_p: 1f32.next_down(), top_k: u32::MAX, ..base.clone() }, all),
        (SamplingParams { min_p: 1.0, ..base.clone() }, vec![9]),
        (SamplingParams { repetition_penalty: tiny, ..base.clone() }, vec![0]),
        (
            SamplingParams {
                repetition_penalty: f32::MAX,
                allowed_token_ids: Some(vec![5]),
                ..base.clone()
            },
            vec![5],
        ),
        (
            SamplingParams { logit_bias: [(2, f32::MAX), (9, f32::MIN)].into(), ..base.clone() },
            vec![2],
        ),
        (
            SamplingParams { allowed_token_ids: Some(vec![2, 8]), top_k: 5, top_p: 0.99, ..base },
            vec![2, 8],
        ),
    ] {
        for logprobs_mode in [LogprobsMode::Raw, LogprobsMode::Processed] {
            for sample in
                sample(&engine, &[0, 5], SamplingParams { logprobs_mode, ..params.clone() })
            {
                let token = &sample.tokens[0];
                assert!(support.contains(&token.id), "{params:?}");
                let mut logprobs = token.top.iter().map(|top| top.logprob).chain([token.logprob]);
                assert!(
                    logprobs.all(|logprob| logprob.is_finite() && logprob <= 0.0),
                    "{params:?}"
                );
            }
        }
    }
}
