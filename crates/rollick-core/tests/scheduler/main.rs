//! The scheduler under random load, and what it shares, on the fake executor of rig.rs.

mod rig;

use std::collections::HashSet;

use fastrand::Rng;
use rollick_core::*;

use crate::rig::{Rig, VOCAB, all_routes, alone};

fn random_request(rng: &mut Rng, rig: &Rig) -> Request {
    // Prompts are prefixes of a few texts, or earlier conversations, so that they share blocks.
    let len = rng.usize(1..rig.max_model_len().min(90));
    let mut text = Rng::with_seed(rng.u64(..3));
    let mut token_ids: Vec<u32> = (0..len).map(|_| text.u32(..VOCAB as u32)).collect();
    if let Some((_, earlier)) = rng.choice(&rig.requests).filter(|_| rng.bool()) {
        token_ids = [&earlier.prompt[..], &alone(earlier, 0).0[..]].concat();
        token_ids.truncate(rig.max_model_len().min(100) - 1);
    }
    let prompt_logprobs = (rng.u8(..4) == 0).then_some(0);
    let params = SamplingParams {
        n: rng.u32(1..7),
        seed: Some(rng.u64(..50)),
        max_tokens: Some(rng.u32(u32::from(prompt_logprobs.is_none())..40)),
        ignore_eos: rng.bool(),
        prompt_logprobs,
        prompt_logprob_start: match prompt_logprobs.is_some() && rng.bool() {
            true => rng.u32(..token_ids.len() as u32),
            false => 0,
        },
        routed_experts_prompt_start: if rng.bool() {
            0
        } else {
            rng.u32(..=token_ids.len() as u32)
        },
        ..SamplingParams::default()
    };
    let cache_salt = (rng.u8(..8) == 0).then(|| "salt".into());
    Request { token_ids, params, priority: rng.i64(-1..2), cache_salt, adapter: None }
}

#[test]
fn under_random_load_no_block_leaks_and_every_sample_ends_once_with_its_own_tokens() {
    let (mut preemptions, mut hits, mut copies, mut aborts, mut failures) = (0, 0, 0, 0, 0);
    let (mut imported, mut snapshots, mut state_hits, mut state_imports) = (0, 0, 0, 0);
    let (mut kept, mut rejected) = (0, 0);
    for seed in 0..1500 {
        let rng = &mut Rng::with_seed(seed);
        let mut capacity = Capacity {
            kv_blocks: rng.usize(1..20),
            state_blocks: [0, 0, 1, 3][rng.usize(..4)],
            routes_per_row: 2 * rng.usize(..2),
            max_in_flight: rng.usize(1..4),
            decode_steps: [1, 1, 3, 8, 20][rng.usize(..5)],
            drafted_samples: 0,
        };
        if capacity.state_blocks == 0 && rng.bool() {
            capacity.drafted_samples = rng.usize(1..10);
            (capacity.max_in_flight, capacity.decode_steps) = (1, 1 + MAX_DRAFTS);
        }
        capacity.kv_blocks += capacity.reserved_blocks() * rng.usize(1..4);
        let mut rig = Rig::new(rng.usize(1..10), rng.usize(1..50), capacity);
        let mut aborted = HashSet::new();
        for _ in 0..120 {
            match rng.u8(..40) {
                0..5 => _ = rig.add(random_request(rng, &rig)),
                7..9 => {
                    let id = rig.add(random_request(rng, &rig));
                    rng.bool().then(|| rig.scheduler.export(id));
                    rng.bool().then(|| rig.scheduler.import(id));
                }
                9..12 if !rig.results.holds.is_empty() => {
                    rig.give_back(rng.usize(..rig.results.holds.len()), rng.bool());
                }
                12 => {
                    rig.quiesce();
                    if rng.u8(..4) == 0 {
                        rig.scheduler.empty_cache();
                        rig.fake.kv.clear();
                    }
                    rig.fake.version += 1;
                    rig.scheduler.weights_changed(&mut rig.results);
                }
                5 => rig.scheduler.reset_prefix_cache(),
                6 if !rig.requests.is_empty() => {
                    let id = rng.choice(&rig.requests).unwrap().0;
                    aborted.insert(id);
                    rig.scheduler.abort(id, &mut rig.results);
                }
                _ => rig.step(),
            }
        }
        let stats = rig.drain();
        assert_eq!(stats.kv_blocks_held, 0, "seed {seed}");
        assert!(!rig.scheduler.awaits_output());
        assert!(stats.state_snapshots * capacity.state_blocks <= stats.kv_blocks_touched);
        rig.scheduler.reset_prefix_cache();
        let emptied = rig.scheduler.stats();
        assert_eq!((emptied.state_snapshots, emptied.kv_blocks_held), (0, 0), "seed {seed}");

        for (id, request) in &rig.requests {
            let expected: Vec<_> = (0..request.n).map(|index| alone(request, index)).collect();
            for (index, (tokens, reason)) in (0..).zip(&expected) {
                let sample = SampleId { request: *id, index };
                let got = rig.results.tokens.remove(&sample).unwrap_or_default();
                if capacity.routes_per_row > 0 && !got.is_empty() {
                    let seen = [&request.prompt[..], &got[..got.len() - 1]].concat();
                    let expected = all_routes(&seen, request.routed_experts_prompt_start);
                    assert_eq!(rig.results.routes[&sample], expected, "seed {seed}");
                }
                match rig.results.finishes[&sample].clone().map(|finish| finish.reason) {
                    Ok(FinishReason::Abort) => {
                        assert!(aborted.contains(id) && tokens.starts_with(&got), "seed {seed}");
                        aborts += 1;
                    }
                    Err(_) => {
                        assert!(expected.iter().any(|(_, reason)| reason.is_err()), "seed {seed}");
                        failures += 1;
                    }
                    finish => {
                        assert_eq!((&got, &finish), (tokens, reason), "seed {seed}");
                        if let (0, Some(scoring)) = (index, &request.scoring) {
                            let scored = rig.results.scored.remove(id).unwrap_or_default();
                            assert_eq!(scored, request.prompt[1 + scoring.start..], "seed {seed}");
                        }
                    }
                }
            }
        }
        preemptions += stats.preemptions;
        hits += stats.prefix_cache_hits;
        copies += rig.copies;
        let accepted: u64 = stats.accepted_tokens.iter().sum();
        (kept, rejected) = (kept + accepted, rejected + stats.drafted_tokens - accepted);
        imported += stats.external_cache_hits;
        if capacity.state_blocks > 0 {
            snapshots += stats.state_snapshots;
            state_hits += stats.prefix_cache_hits;
            state_imports += stats.external_cache_hits;
        }
    }
    assert!(kept > 1000 && rejected > 1000);
    assert!(imported > 100 && snapshots > 100 && state_hits > 100 && state_imports > 100);
    assert!(preemptions > 100 && hits > 100 && copies > 100 && aborts > 100 && failures > 100);
}

fn group(prompt_len: usize, n: u32, max_tokens: u32) -> Request {
    let params = SamplingParams { n, max_tokens: Some(max_tokens), ..SamplingParams::default() };
    Request::new(vec![5; prompt_len], params)
}

fn single(prompt_len: usize, max_tokens: u32) -> Request {
    group(prompt_len, 1, max_tokens)
}

fn with_and_without_state(lens: [usize; 6], seqs: usize) -> impl Iterator<Item = (usize, Rig)> {
    lens.into_iter()
        .flat_map(move |len| [(len, Rig::roomy(seqs)), (len, Rig::recurrent(seqs, 1000))])
}

#[test]
fn a_group_larger_than_the_batch_shares_one_prefill() {
    for (prompt_len, mut rig) in with_and_without_state([1, 15, 16, 17, 18, 100], 32) {
        let mut request = group(prompt_len, 256, 0);
        request.params.prompt_logprobs = Some(0);
        rig.add(request);
        let stats = rig.drain();
        assert_eq!(stats.computed_tokens as usize, prompt_len - 1 + 256);
        assert!(stats.eager_steps <= 256 / 32 + 2, "{} steps", stats.eager_steps);
    }
}

#[test]
fn equal_requests_that_arrive_together_share_one_prefill() {
    let mut rig = Rig::roomy(8);
    (0..8).for_each(|_| _ = rig.add(single(40, 1)));
    assert_eq!(rig.drain().computed_tokens, 39 + 8);
}

#[test]
fn another_salt_or_a_reset_finds_nothing_cached() {
    let mut rig = Rig::roomy(8);
    rig.add(single(40, 1));
    rig.add(Request { cache_salt: Some("other".into()), ..single(40, 1) });
    rig.drain();
    rig.scheduler.reset_prefix_cache();
    rig.add(single(40, 1));
    assert_eq!(rig.drain().prefix_cache_hits, 0);
}

#[test]
fn generated_tokens_are_cached_for_the_next_turn() {
    let mut rig = Rig::roomy(8);
    let id = rig.add(single(15, 2));
    rig.drain();
    let answer = rig.results.tokens[&SampleId { request: id, index: 0 }].clone();
    assert_eq!(answer.len(), 2);
    rig.add(Request { token_ids: [vec![5; 15], answer, vec![9]].concat(), ..single(1, 1) });
    assert_eq!(rig.drain().prefix_cache_hits, 16);
}

#[test]
fn the_next_turn_starts_from_the_state_that_the_last_one_left() {
    let mut rig = Rig::recurrent(8, 1000);
    let mut token_ids = vec![5; 20];
    for turn in 0..5 {
        let before = rig.scheduler.stats().computed_tokens as usize;
        let id = rig.add(Request { token_ids: token_ids.clone(), ..single(1, 9) });
        let computed = rig.drain().computed_tokens as usize - before;
        let answer = &rig.results.tokens[&SampleId { request: id, index: 0 }];
        // The last answer's last token, the three new ones, and this answer but its last.
        assert_eq!(computed, if turn == 0 { 20 } else { 4 } + answer.len() - 1);
        token_ids.extend(answer.iter().chain(&[7, 8, 9]));
    }
}

#[test]
fn prompts_with_one_long_opening_compute_its_state_twice_in_all() {
    let mut rig = Rig::recurrent(32, 1000);
    for question in 6..16 {
        rig.add(Request { token_ids: [vec![5; 160], vec![question; 10]].concat(), ..single(1, 1) });
    }
    assert_eq!(rig.drain().computed_tokens, 2 * 160 + 10 * 10);
}

#[test]
fn groups_that_need_ten_times_the_cache_still_share_their_prefills() {
    let mut rig = Rig::recurrent(256, 120);
    for salt in 0..25 {
        rig.add(Request { cache_salt: Some(salt.to_string()), ..group(20, 8, 1) });
    }
    let stats = rig.drain();
    assert_eq!((stats.computed_tokens, stats.kv_blocks_held), (25 * (19 + 8), 0));
}

#[test]
fn an_opening_outlasts_the_states_that_finished_samples_leave() {
    let mut rig = Rig::recurrent(6, 1000);
    // Room for the opening and its state, but not for the states of a group too.
    rig.scheduler = Scheduler::new(SchedulerConfig { max_idle_blocks: 24, ..rig.config });
    for question in 6..16 {
        let token_ids = [vec![5; 160], vec![question; 10]].concat();
        rig.add(Request { token_ids, ..group(1, 6, 30) });
    }
    let stats = rig.drain();
    assert_eq!(stats.computed_tokens - stats.generated_tokens, 2 * 160 + 10 * 9);
}

#[test]
fn siblings_that_wait_for_room_still_find_the_state_of_their_prompt() {
    let mut rig = Rig::recurrent(8, 31);
    let mut request = group(200, 6, 40);
    request.params.ignore_eos = true;
    rig.add(request);
    let stats = rig.drain();
    assert_eq!(stats.computed_tokens - stats.generated_tokens, 199);
    assert_eq!((stats.prefix_cache_queries, stats.prefix_cache_hits), (200, 0));
}

#[test]
fn lower_priority_values_run_first() {
    let mut rig = Rig::roomy(1);
    let ids = [1, -1, 0].map(|priority| rig.add(Request { priority, ..single(3, 1) }));
    rig.drain();
    let order: Vec<_> = rig.results.finish_order.iter().map(|sample| sample.request).collect();
    assert_eq!(order, [ids[1], ids[2], ids[0]]);
}

#[test]
fn a_group_imports_its_prompt_once_and_runs_only_the_last_token() {
    for (prompt_len, mut rig) in with_and_without_state([1, 2, 16, 17, 18, 100], 8) {
        let id = rig.add(group(prompt_len, 3, 1));
        rig.scheduler.import(id);
        let stats = rig.drain();
        assert_eq!(
            (stats.external_cache_hits as usize, stats.computed_tokens),
            (prompt_len - 1, 3)
        );
    }
}

#[test]
fn a_crowded_decoder_keeps_what_it_imported_until_the_request_runs() {
    let mut rig = Rig::new(8, 64, Capacity::plain(20));
    for len in 30..80 {
        let id = rig.add(Request { cache_salt: Some(len.to_string()), ..single(len, 10) });
        rig.scheduler.import(id);
    }
    while !rig.scheduler.is_idle() {
        rig.step();
        while !rig.results.holds.is_empty() {
            rig.give_back(0, true);
        }
    }
    let stats = rig.drain();
    assert_eq!((stats.computed_tokens, stats.preemptions), (stats.generated_tokens, 0));
}

#[test]
fn a_lone_sample_that_outgrows_its_room_takes_that_of_a_waiting_import() {
    let mut rig = Rig::new(8, 64, Capacity::plain(10));
    let limits = Limits { vocab_size: VOCAB as usize, max_model_len: 160, eos_token_ids: vec![] };
    let seeded = |seed| {
        let params = SamplingParams { seed: Some(seed), ignore_eos: true, ..single(16, 70).params };
        Request { params, ..single(16, 70) }
    };
    let is_long = |request: &Request| {
        alone(&request.clone().validate(&limits, 0).unwrap(), 0).1 == Ok(FinishReason::Length)
    };
    rig.add((0..).map(seeded).find(is_long).unwrap());
    (0..2).for_each(|_| rig.step());
    let id = rig.add(Request { cache_salt: Some("other".into()), ..single(90, 1) });
    rig.scheduler.import(id);
    // The transfer ends only once the sample has grown, so the import's request finds no room.
    (0..20).for_each(|_| rig.step());
    rig.give_back(0, true);
    let stats = rig.drain();
    assert_eq!((stats.preemptions, stats.kv_blocks_held), (1, 0));
}
