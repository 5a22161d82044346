//! The scheduler against a fake executor whose "KV" is a hash of the tokens so far. A row that
//! reads a wrong, stale or unwritten slot is caught at once. So is one whose recurrent state stands
//! anywhere but just before it.

use std::cell::LazyCell;
use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use rollick_core::*;

pub const VOCAB: u64 = 24;
const EOS: u32 = 0;
/// Picking this id stands for completing a stop string, which only the host can see.
const STOP_STRING: u32 = 1;
/// Picking this id under one seed in seven stands for non-finite logits.
const POISON: u32 = 2;

fn next_token(noise: Noise) -> Result<Selected, SampleError> {
    let id = (noise.draw() % VOCAB) as u32;
    let poisoned = id == POISON && noise.seed % 7 == 6;
    if poisoned { Err(SampleError::NonFinite) } else { Ok(Token { id, ..Token::default() }.into()) }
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
pub struct Fake {
    pub kv: HashMap<(BlockId, usize), (u64, u64)>,
    slots: HashMap<Slot, FakeSlot>,
    /// Stands for the weights, and is part of all KV.
    pub version: u64,
    /// It takes a plan of several steps as room for drafts, and keeps some of them.
    speculates: bool,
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
        let speculates = self.speculates && plan.steps > 1;
        let steps = |slot: &FakeSlot| 1 + hash(&slot.tokens) as usize % plan.steps;
        let steps: HashMap<_, _> = (self.slots.iter())
            .map(|(&id, slot)| (id, if speculates { steps(slot) } else { plan.steps }))
            .collect();
        let drafts = if speculates { self.store_wrong_drafts(plan) } else { Vec::new() };
        for step in 0..plan.steps {
            self.forward(plan, step, &steps, &mut routes);
            for (pick, tokens) in plan.picks.iter().zip(&mut picks) {
                let slot = self.slots.get_mut(&pick.slot).unwrap();
                if !slot.over && step < steps[&pick.slot] {
                    let token = next_token(Noise::new(slot.init.seed, slot.tokens.clone()));
                    slot.tokens.extend(token.as_ref().map(|own| own.token.id));
                    let selection = &slot.init.selection;
                    let generated = slot.tokens.len() - slot.init.prompt.len();
                    slot.over = token.as_ref().map_or(true, |own| selection.stops_at(own.token.id))
                        || generated == selection.max_tokens as usize;
                    tokens.push(token);
                }
            }
        }
        let score = |score: &Score| Ok(Token { id: score.target, ..Token::default() }.into());
        let scores = plan.scores.iter().map(score).collect();
        StepOutput { picks, scores, routes: routes.concat(), drafts, graphed: false }
    }

    /// Fills all the room that each sample has for drafts with KV that no row may read.
    fn store_wrong_drafts(&mut self, plan: &StepPlan) -> Vec<usize> {
        let store = |chunk: &Chunk| {
            let FakeSlot { init, tokens, .. } = &self.slots[&chunk.slot];
            let left = init.selection.max_tokens as usize - (tokens.len() - init.prompt.len());
            let drafts = plan.steps.min(left) - 1;
            for position in (chunk.position + 1..).take(drafts) {
                self.kv.insert(place(&plan.blocks[chunk.blocks.clone()], position), (0, 0));
            }
            drafts
        };
        plan.chunks.iter().map(store).collect()
    }

    fn forward(
        &mut self,
        plan: &StepPlan,
        step: usize,
        steps: &HashMap<Slot, usize>,
        routed: &mut [[u16; 2]],
    ) {
        let is_live = |chunk: &&Chunk| !self.slots[&chunk.slot].over && step < steps[&chunk.slot];
        let live = || plan.chunks.iter().filter(is_live);
        let place = |chunk: &Chunk, position| place(&plan.blocks[chunk.blocks.clone()], position);
        for chunk in live() {
            let tokens = &self.slots[&chunk.slot].tokens;
            for (position, row) in (chunk.position + step..).zip(chunk.rows.clone()) {
                match plan.tokens[row].filter(|_| step == 0) {
                    Some(token) => assert_eq!(token, tokens[position]),
                    None => assert_eq!(position + 1, tokens.len()),
                }
                let (earlier, next) = (
                    LazyCell::new(|| hash(&tokens[..position])),
                    (hash(&tokens[..=position]), self.version),
                );
                self.kv.insert(place(chunk, position), next);
                routed[step * plan.tokens.len() + row] = routes(&tokens[..=position]);
                // Each block of a state uses another place, so that their order matters.
                for (index, &block) in plan.blocks[chunk.state.clone()].iter().enumerate() {
                    let before = self.kv.insert((block, index), next);
                    if position > 0 {
                        let (state, version) = before.unwrap();
                        assert_eq!(state, *earlier);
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
pub struct Results {
    pub scored: HashMap<RequestId, Vec<u32>>,
    pub tokens: HashMap<SampleId, Vec<u32>>,
    pub routes: HashMap<SampleId, Vec<u16>>,
    pub finishes: HashMap<SampleId, Result<Finish, SampleError>>,
    pub finish_order: Vec<SampleId>,
    /// Prompt tokens from the cache, over all samples.
    pub cached: usize,
    /// True for an import.
    pub holds: Vec<(RequestId, Hold, bool)>,
}

impl Sink for Results {
    fn prompt_token(&mut self, request: RequestId, Selected { token, .. }: Selected) {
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

    fn token(&mut self, sample: SampleId, Selected { token, .. }: Selected) -> Option<Finish> {
        assert!(!self.finishes.contains_key(&sample), "a token after the finish");
        self.tokens.entry(sample).or_default().push(token.id);
        (token.id == STOP_STRING).then(|| FinishReason::Stop.into())
    }

    fn finish(&mut self, sample: SampleId, finish: Result<Finish, SampleError>, cached: usize) {
        self.cached += cached;
        assert!(self.finishes.insert(sample, finish).is_none(), "a second finish");
        self.finish_order.push(sample);
    }
}

pub struct Rig {
    pub config: SchedulerConfig,
    pub scheduler: Scheduler,
    pub fake: Fake,
    plans: VecDeque<StepPlan>,
    pub results: Results,
    pub requests: Vec<(RequestId, Arc<ValidRequest>)>,
    pub copies: usize,
}

impl Rig {
    pub fn new(max_num_seqs: usize, max_num_batched_tokens: usize, capacity: Capacity) -> Self {
        let config =
            SchedulerConfig { max_num_seqs, max_num_batched_tokens, max_idle_blocks: 8, capacity };
        let (plans, results, requests) = Default::default();
        let fake = Fake { speculates: capacity.drafted_samples > 0, ..Fake::default() };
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

    pub fn roomy(max_num_seqs: usize) -> Self {
        Self::new(max_num_seqs, 64, Capacity::plain(1000))
    }

    pub fn recurrent(max_num_seqs: usize, kv_blocks: usize) -> Self {
        Self::new(max_num_seqs, 64, Capacity { state_blocks: 5, ..Capacity::plain(kv_blocks) })
    }

    pub fn max_model_len(&self) -> usize {
        self.config.capacity.max_context()
    }

    pub fn add(&mut self, request: Request) -> RequestId {
        let max_model_len = self.max_model_len();
        let limits = Limits { vocab_size: VOCAB as usize, max_model_len, eos_token_ids: vec![EOS] };
        let request = Arc::new(request.validate(&limits, 0).unwrap());
        let id = RequestId { priority: request.priority, arrival: self.requests.len() as u64 };
        self.scheduler.add(id, &request);
        self.requests.push((id, request));
        id
    }

    /// Plans as far ahead as allowed, then runs the oldest plan as late as possible.
    pub fn step(&mut self) {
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
    pub fn give_back(&mut self, index: usize, loaded: bool) {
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

    pub fn quiesce(&mut self) {
        while let Some(plan) = self.plans.pop_front() {
            self.scheduler.update(self.fake.run(&plan), &mut self.results);
        }
        while !self.results.holds.is_empty() {
            self.give_back(0, false);
        }
    }

    pub fn drain(&mut self) -> Stats {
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

pub fn all_routes(tokens: &[u32], first: usize) -> Vec<u16> {
    (first..tokens.len()).flat_map(|position| routes(&tokens[..=position])).collect()
}

/// What a sample gives when it runs alone.
pub fn alone(request: &ValidRequest, index: u32) -> (Vec<u32>, Result<FinishReason, SampleError>) {
    let mut noise = Noise::new(request.sample_seed(index), request.prompt.iter().copied());
    let mut tokens = Vec::new();
    for _ in 0..request.selection.max_tokens {
        let Ok(Selected { token: Token { id, .. }, .. }) = next_token(noise) else {
            return (tokens, Err(SampleError::NonFinite));
        };
        tokens.push(id);
        noise.advance(id);
        if id == STOP_STRING || request.selection.stops_at(id) {
            return (tokens, Ok(FinishReason::Stop));
        }
    }
    (tokens, Ok(FinishReason::Length))
}
