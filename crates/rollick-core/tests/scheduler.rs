//! The scheduler against a fake executor whose "KV" is a hash of the tokens so far. A row that
//! reads a wrong, stale or unwritten slot is caught at once. So is one whose recurrent state stands
//! anywhere but just before it.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;

use fastrand::Rng;
use rollick_core::*;

const VOCAB: u64 = 24;
const EOS: u32 = 0;
/// Picking this id stands for completing a stop string, which only the host can see.
const STOP_STRING: u32 = 1;
/// Picking this id under one seed in seven stands for non-finite logits.
const POISON: u32 = 2;

fn next_token(noise: Noise) -> Result<Token, NonFinite> {
    let id = (noise.draw() % VOCAB) as u32;
    let poisoned = id == POISON && noise.seed % 7 == 6;
    if poisoned { Err(NonFinite) } else { Ok(Token { id, ..Token::default() }) }
}

/// The "experts" of the last of these tokens.
fn routes(tokens: &[u32]) -> [u16; 2] {
    let hash = hash(tokens);
    [hash as u16, (hash >> 16) as u16]
}

fn hash(tokens: &[u32]) -> u64 {
    Noise::new(0, tokens.iter().copied()).context
}

struct FakeSlot {
    init: SlotInit,
    tokens: Vec<u32>,
    over: bool,
    /// It may read KV of the version that it started on, and of later ones.
    version: u64,
}

#[derive(Default)]
struct Fake {
    kv: HashMap<(BlockId, usize), (u64, u64)>,
    slots: HashMap<Slot, FakeSlot>,
    /// Stands for the weights, and is part of all KV.
    version: u64,
}

fn place(blocks: &[BlockId], position: usize) -> (BlockId, usize) {
    (blocks[position / BLOCK_SIZE], position % BLOCK_SIZE)
}

impl Fake {
    fn run(&mut self, plan: &StepPlan) -> StepOutput {
        for copy in &plan.copies {
            assert!(plan.copies.iter().all(|other| other.to != copy.from));
            for offset in 0..BLOCK_SIZE {
                let value = self.kv.get(&(copy.from, offset)).copied().unwrap_or_default();
                self.kv.insert((copy.to, offset), value);
            }
        }
        for init in &plan.slot_inits {
            let tokens = [&init.prompt[..], &init.output].concat();
            self.slots.insert(
                init.slot,
                FakeSlot { init: init.clone(), tokens, over: false, version: self.version },
            );
        }
        let mut picks = vec![Vec::new(); plan.picks.len()];
        let mut routes = vec![[0; 2]; plan.steps * plan.tokens.len()];
        for step in 0..plan.steps {
            self.forward(plan, step, &mut routes);
            for (pick, tokens) in plan.picks.iter().zip(&mut picks) {
                let slot = self.slots.get_mut(&pick.slot).unwrap();
                if !slot.over {
                    let token = next_token(Noise::new(slot.init.seed, slot.tokens.clone()));
                    slot.tokens.extend(token.as_ref().map(|token| token.id));
                    let selection = &slot.init.selection;
                    let generated = slot.tokens.len() - slot.init.prompt.len();
                    slot.over = token.as_ref().map_or(true, |token| selection.stops_at(token.id))
                        || generated == selection.max_tokens as usize;
                    tokens.push(token);
                }
            }
        }
        let score = |score: &Score| Ok(Token { id: score.target, ..Token::default() });
        let scores = plan.scores.iter().map(score).collect();
        StepOutput { picks, scores, routes: routes.concat(), graphed: false }
    }

    fn forward(&mut self, plan: &StepPlan, step: usize, routed: &mut [[u16; 2]]) {
        let live = || plan.chunks.iter().filter(|chunk| !self.slots[&chunk.slot].over);
        let place = |chunk: &Chunk, position| place(&plan.blocks[chunk.blocks.clone()], position);
        for chunk in live() {
            let tokens = &self.slots[&chunk.slot].tokens;
            for (position, row) in (chunk.position + step..).zip(chunk.rows.clone()) {
                match plan.tokens[row].filter(|_| step == 0) {
                    Some(token) => assert_eq!(token, tokens[position]),
                    None => assert_eq!(position + 1, tokens.len()),
                }
                self.kv.insert(place(chunk, position), (hash(&tokens[..=position]), self.version));
                routed[step * plan.tokens.len() + row] = routes(&tokens[..=position]);
                // Each block of a state uses another place, so that their order matters.
                for (index, &block) in plan.blocks[chunk.state.clone()].iter().enumerate() {
                    let next = (hash(&tokens[..=position]), self.version);
                    let before = self.kv.insert((block, index), next);
                    if position > 0 {
                        let (state, version) = before.unwrap();
                        assert_eq!(state, hash(&tokens[..position]));
                        assert!(version >= self.slots[&chunk.slot].version);
                    }
                }
            }
        }
        for chunk in live() {
            let mut noise = Noise::new(0, []);
            for position in 0..chunk.position + step + chunk.rows.len() {
                noise.advance(self.slots[&chunk.slot].tokens[position]);
                let (hash, version) = self.kv[&place(chunk, position)];
                assert!(hash == noise.context && version >= self.slots[&chunk.slot].version);
            }
        }
    }
}

#[derive(Default)]
struct Results {
    scored: HashMap<RequestId, Vec<u32>>,
    tokens: HashMap<SampleId, Vec<u32>>,
    routes: HashMap<SampleId, Vec<u16>>,
    finishes: HashMap<SampleId, Result<Finish, NonFinite>>,
    finish_order: Vec<SampleId>,
    /// True for an import.
    holds: Vec<(RequestId, Hold, bool)>,
}

impl Sink for Results {
    fn prompt_token(&mut self, request: RequestId, token: Token) {
        self.scored.entry(request).or_default().push(token.id);
    }

    fn unscore(&mut self, request: RequestId) {
        self.scored.remove(&request);
    }

    fn import(&mut self, request: RequestId, hold: Option<Hold>) {
        self.holds.extend(hold.map(|hold| (request, hold, true)));
    }

    fn export(&mut self, request: RequestId, hold: Hold) {
        self.holds.push((request, hold, false));
    }

    fn routes(&mut self, sample: SampleId, ids: Vec<u16>) {
        self.routes.entry(sample).or_default().extend(ids);
    }

    fn token(&mut self, sample: SampleId, token: Token) -> Option<String> {
        assert!(!self.finishes.contains_key(&sample), "a token after the finish");
        self.tokens.entry(sample).or_default().push(token.id);
        (token.id == STOP_STRING).then(|| "stop".into())
    }

    fn finish(&mut self, sample: SampleId, finish: Result<Finish, NonFinite>, _: usize) {
        assert!(self.finishes.insert(sample, finish).is_none(), "a second finish");
        self.finish_order.push(sample);
    }
}

struct Rig {
    config: SchedulerConfig,
    scheduler: Scheduler,
    fake: Fake,
    plans: VecDeque<StepPlan>,
    results: Results,
    requests: Vec<(RequestId, Arc<ValidRequest>)>,
    copies: usize,
}

impl Rig {
    fn new(max_num_seqs: usize, max_num_batched_tokens: usize, capacity: Capacity) -> Self {
        let config =
            SchedulerConfig { max_num_seqs, max_num_batched_tokens, max_idle_blocks: 8, capacity };
        let (fake, plans, results, requests) = Default::default();
        Self {
            config,
            scheduler: Scheduler::new(config),
            fake,
            plans,
            results,
            requests,
            copies: 0,
        }
    }

    fn roomy(max_num_seqs: usize) -> Self {
        Self::new(max_num_seqs, 64, Capacity::plain(1000))
    }

    fn recurrent(max_num_seqs: usize, kv_blocks: usize) -> Self {
        Self::new(max_num_seqs, 64, Capacity { state_blocks: 5, ..Capacity::plain(kv_blocks) })
    }

    fn max_model_len(&self) -> usize {
        self.config.capacity.max_context()
    }

    fn add(&mut self, request: Request) -> RequestId {
        let max_model_len = self.max_model_len();
        let limits = Limits { vocab_size: VOCAB as usize, max_model_len, eos_token_ids: vec![EOS] };
        let request = Arc::new(request.validate(&limits, 0).unwrap());
        let id = RequestId { priority: request.priority, arrival: self.requests.len() as u64 };
        self.scheduler.add(id, &request);
        self.requests.push((id, request));
        id
    }

    /// Plans as far ahead as allowed, then runs the oldest plan as late as possible.
    fn step(&mut self) {
        while let Some(plan) = self.scheduler.schedule(&mut self.results) {
            assert!(plan.tokens.len() <= self.config.max_num_batched_tokens);
            assert!(plan.chunks.iter().all(|chunk| chunk.slot < self.config.max_num_seqs));
            assert!(plan.blocks.iter().all(|&id| (id as usize) < self.config.capacity.kv_blocks));
            self.copies += plan.copies.len();
            self.plans.push_back(plan);
        }
        match self.plans.pop_front() {
            Some(plan) => self.scheduler.update(self.fake.run(&plan), &mut self.results),
            None if !self.results.holds.is_empty() => self.give_back(0, true),
            None => assert!(self.scheduler.is_idle(), "work is stuck"),
        }
    }

    /// Checks what an export holds, or fills an import's blocks: with rubbish unless `loaded`.
    fn give_back(&mut self, index: usize, loaded: bool) {
        let (id, mut hold, imports) = self.results.holds.swap_remove(index);
        let prompt = &self.requests[id.arrival as usize].1.prompt;
        assert_eq!(hold.tokens(), prompt.len() - 1);
        for position in 0..hold.tokens() {
            let kv = (hash(&prompt[..=position]), self.fake.version);
            let place = place(hold.blocks(), position);
            if !imports {
                assert_eq!(self.fake.kv[&place], kv);
            } else if position >= hold.filled() * BLOCK_SIZE {
                self.fake.kv.insert(place, if loaded { kv } else { (0, 0) });
            }
        }
        let Capacity { state_blocks, routes_per_row, .. } = self.config.capacity;
        assert_eq!(hold.state().len(), if hold.tokens() > 0 { state_blocks } else { 0 });
        let state = (hash(&prompt[..hold.tokens()]), self.fake.version);
        for (index, &block) in hold.state().iter().enumerate() {
            if imports {
                self.fake.kv.insert((block, index), if loaded { state } else { (0, 0) });
            } else {
                assert_eq!(self.fake.kv[&(block, index)], state);
            }
        }
        let first = if imports { hold.filled() * BLOCK_SIZE } else { 0 };
        let routed = all_routes(&prompt[..hold.tokens()], first);
        let routed = &routed[..if routes_per_row > 0 { routed.len() } else { 0 }];
        if imports {
            self.scheduler.end_import(id, hold, loaded.then_some(routed));
        } else {
            assert_eq!(hold.take_routes(), routed);
            self.scheduler.release(hold);
        }
    }

    fn quiesce(&mut self) {
        while let Some(plan) = self.plans.pop_front() {
            self.scheduler.update(self.fake.run(&plan), &mut self.results);
        }
        while !self.results.holds.is_empty() {
            self.give_back(0, false);
        }
    }

    fn drain(&mut self) -> Stats {
        for _ in 0..100_000 {
            if self.scheduler.is_idle() {
                self.quiesce();
                return self.scheduler.stats();
            }
            self.step();
        }
        panic!("the work never ends");
    }
}

fn all_routes(tokens: &[u32], first: usize) -> Vec<u16> {
    (first..tokens.len()).flat_map(|position| routes(&tokens[..=position])).collect()
}

/// What a sample gives when it runs alone.
fn alone(request: &ValidRequest, index: u32) -> (Vec<u32>, Result<FinishReason, NonFinite>) {
    let mut noise = Noise::new(request.sample_seed(index), request.prompt.iter().copied());
    let mut tokens = Vec::new();
    for _ in 0..request.selection.max_tokens {
        let Ok(Token { id, .. }) = next_token(noise) else { return (tokens, Err(NonFinite)) };
        tokens.push(id);
        noise.advance(id);
        if id == STOP_STRING || request.selection.stops_at(id) {
            return (tokens, Ok(FinishReason::Stop));
        }
    }
    (tokens, Ok(FinishReason::Length))
}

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
        routed_experts_prompt_start: if rng.bool() {
            0
        } else {
            rng.u32(..=token_ids.len() as u32)
        },
        ..SamplingParams::default()
    };
    let cache_salt = (rng.u8(..8) == 0).then(|| "salt".into());
    Request { token_ids, params, priority: rng.i64(-1..2), cache_salt }
}

#[test]
fn under_random_load_no_block_leaks_and_every_sample_ends_once_with_its_own_tokens() {
    let (mut preemptions, mut hits, mut copies, mut aborts, mut failures) = (0, 0, 0, 0, 0);
    let (mut imported, mut snapshots, mut state_hits, mut state_imports) = (0, 0, 0, 0);
    for seed in 0..1200 {
        let rng = &mut Rng::with_seed(seed);
        let mut capacity = Capacity {
            kv_blocks: rng.usize(1..20),
            state_blocks: [0, 0, 1, 3][rng.usize(..4)],
            routes_per_row: 2 * rng.usize(..2),
            max_in_flight: rng.usize(1..4),
            decode_steps: [1, 1, 3, 8, 20][rng.usize(..5)],
        };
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
                    Err(NonFinite) => {
                        assert!(expected.iter().any(|(_, reason)| reason.is_err()), "seed {seed}");
                        failures += 1;
                    }
                    finish => {
                        assert_eq!((&got, &finish), (tokens, reason), "seed {seed}");
                        if index == 0 && request.prompt_logprobs.is_some() {
                            let scored = rig.results.scored.remove(id).unwrap_or_default();
                            assert_eq!(scored, request.prompt[1..], "seed {seed}");
                        }
                    }
                }
            }
        }
        preemptions += stats.preemptions;
        hits += stats.prefix_cache_hits;
        copies += rig.copies;
        imported += stats.external_cache_hits;
        if capacity.state_blocks > 0 {
            snapshots += stats.state_snapshots;
            state_hits += stats.prefix_cache_hits;
            state_imports += stats.external_cache_hits;
        }
    }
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
    assert_eq!(rig.drain().prefix_cache_hits, 5 * 199);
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
