//! Continuous batching: which rows run next, and what their results mean.
//!
//! There is no prefill or decode phase. A step spends a token budget on running samples, in order
//! of priority and arrival, and then on waiting ones. Samples of one prompt find each other's KV
//! in the prefix cache, whether or not they came in one request.

mod admission;
mod decode;
mod handoff;
mod interrupt;

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::ops::{Bound, RangeInclusive};
use std::sync::Arc;

pub use self::handoff::Hold;
use self::handoff::Import;
use crate::pool::BlockPool;
use crate::routes::Routes;
use crate::sequence::Sequence;
use crate::{
    BLOCK_SIZE, BlockCopy, BlockId, Capacity, Chunk, Finish, FinishReason, MAX_DRAFTS, Pick,
    SampleError, Selected, Slot, StepOutput, StepPlan, ValidRequest,
};

/// Names a request. Its order is the order of service.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestId {
    pub priority: i64,
    pub arrival: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SampleId {
    pub request: RequestId,
    pub index: u32,
}

impl RequestId {
    fn samples(self) -> RangeInclusive<SampleId> {
        SampleId { request: self, index: 0 }..=SampleId { request: self, index: u32::MAX }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct SchedulerConfig {
    pub max_num_seqs: usize,
    pub max_num_batched_tokens: usize,
    /// How many unused cached blocks justify touching more memory.
    pub max_idle_blocks: usize,
    /// Its context must hold the longest valid request.
    pub capacity: Capacity,
}

/// Where results go. Each sample gets exactly one `finish`, and nothing after it.
pub trait Sink {
    /// The sample has begun to run, or resumed after a preemption.
    fn admitted(&mut self, _sample: SampleId) {}

    /// The next scored token of the prompt, from the first that is scored on.
    fn prompt_token(&mut self, request: RequestId, token: Selected);

    /// The prompt's scores so far are void, and will come again.
    fn unscore(&mut self, request: RequestId);

    /// Blocks to fill before [`Scheduler::end_import`], or `None` if the request needs none.
    fn import(&mut self, request: RequestId, hold: Option<Hold>);

    /// The prompt's KV. It comes just before the request's last `finish`.
    fn export(&mut self, request: RequestId, hold: Hold);

    /// The experts of the sample's next positions, if they are recorded. It comes before each token,
    /// with all positions up to the one that gave it.
    fn routes(&mut self, _sample: SampleId, _ids: Vec<u16>) {}

    /// Returns how the sample is to end here, if its text or a limit on results ends it.
    fn token(&mut self, sample: SampleId, token: Selected) -> Option<Finish>;

    /// `cached` prompt tokens came from the prefix cache.
    fn finish(&mut self, sample: SampleId, finish: Result<Finish, SampleError>, cached: usize);
}

/// Gauges of now, and counters since the start.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    pub running: usize,
    pub waiting: usize,
    /// Blocks that samples and transfers use, not those that are only cached.
    pub kv_blocks_held: usize,
    /// Blocks that have been written since the start or the last sleep.
    pub kv_blocks_touched: usize,
    /// Recurrent states in the prefix cache.
    pub state_snapshots: usize,
    /// Steps that replayed a graph, and the rest.
    pub graph_steps: u64,
    pub eager_steps: u64,
    /// Rows planned, recomputed ones included.
    pub computed_tokens: u64,
    /// Of the requests that have begun, each prompt once, cached or not.
    pub prompt_tokens: u64,
    pub generated_tokens: u64,
    pub preemptions: u64,
    /// Prompt tokens looked up in the prefix cache, once for each request, and those found.
    pub prefix_cache_queries: u64,
    pub prefix_cache_hits: u64,
    /// Tokens whose KV was asked of another engine, and those that came.
    pub external_cache_queries: u64,
    pub external_cache_hits: u64,
    /// How often a sample had drafts checked, and how many tokens those were.
    pub drafts: u64,
    pub drafted_tokens: u64,
    /// Those that were kept, by their place in the draft.
    pub accepted_tokens: [u64; MAX_DRAFTS],
}

impl Stats {
    /// The room that samples and transfers take in the KV cache.
    pub fn kv_tokens_in_use(&self) -> usize {
        self.kv_blocks_held * BLOCK_SIZE
    }
}

/// What the scheduler remembers of a plan until its output comes.
#[derive(Default)]
struct Launch {
    parts: Vec<Part>,
    /// It has a reference to each source.
    copies: Vec<BlockCopy>,
    rows: usize,
    steps: usize,
    /// A guide needs one of its picks before the next mask can be made.
    is_guided: bool,
}

/// One sample's share of a launch.
struct Part {
    sample: SampleId,
    first_row: usize,
    positions: usize,
    scores: usize,
    picks: usize,
}

/// A plan in the making.
#[derive(Default)]
struct Draft {
    plan: StepPlan,
    launch: Launch,
    /// Partial blocks and snapshots that this plan writes. They can be copied only in a later one.
    unwritten: Vec<BlockId>,
}

pub struct Scheduler {
    config: SchedulerConfig,
    pool: BlockPool,
    routes: Routes,
    waiting: BTreeMap<SampleId, Sequence>,
    running: BTreeMap<SampleId, Sequence>,
    free_slots: Vec<Slot>,
    in_flight: VecDeque<Launch>,
    /// With the count of their unfinished samples.
    exports: HashMap<RequestId, usize>,
    imports: HashMap<RequestId, Import>,
    loaded: BTreeMap<RequestId, Hold>,
    counters: Stats,
}

impl Scheduler {
    pub fn new(config: SchedulerConfig) -> Self {
        Self {
            config,
            pool: BlockPool::new(config.capacity.kv_blocks, config.max_idle_blocks),
            routes: Routes::new(config.capacity.routes_per_row),
            waiting: BTreeMap::new(),
            running: BTreeMap::new(),
            free_slots: (0..config.max_num_seqs).rev().collect(),
            in_flight: VecDeque::new(),
            exports: HashMap::new(),
            imports: HashMap::new(),
            loaded: BTreeMap::new(),
            counters: Stats::default(),
        }
    }

    pub fn add(&mut self, id: RequestId, request: &Arc<ValidRequest>) {
        for index in 0..request.n {
            self.waiting
                .insert(SampleId { request: id, index }, Sequence::new(request.clone(), index));
        }
    }

    /// Ends the request's unfinished samples. An unknown id is no error.
    pub fn abort(&mut self, id: RequestId, sink: &mut impl Sink) {
        self.end_request(id, Ok(FinishReason::Abort.into()), sink);
    }

    pub fn reset_prefix_cache(&mut self) {
        self.pool.clear_cache();
    }

    pub fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.running.is_empty()
    }

    pub fn stats(&self) -> Stats {
        Stats {
            running: self.running.len(),
            waiting: self.waiting.len(),
            kv_blocks_held: self.pool.in_use(),
            kv_blocks_touched: self.pool.touched(),
            state_snapshots: self.pool.snapshots(),
            ..self.counters
        }
    }

    /// The next plan, or `None` if the executor is full or no row can run until an output or a
    /// [`Hold`] comes back.
    pub fn schedule(&mut self, sink: &mut impl Sink) -> Option<StepPlan> {
        let is_full = self.in_flight.len() == self.config.capacity.max_in_flight;
        if is_full || self.in_flight.iter().any(|launch| launch.is_guided) {
            return None;
        }
        let mut draft = Draft::default();
        // A last sample that preempted itself may fit once waiting imports give way.
        if self.continue_running(&mut draft) || self.running.is_empty() {
            self.admit_waiting(&mut draft, sink);
        }
        if draft.plan.chunks.is_empty() {
            return None;
        }
        draft.plan.steps = self.extend_decode(&mut draft.launch);
        for (chunk, part) in draft.plan.chunks.iter_mut().zip(&draft.launch.parts) {
            let start = draft.plan.blocks.len();
            draft.plan.blocks.extend(&self.running[&part.sample].blocks);
            chunk.blocks = start..draft.plan.blocks.len();
            self.counters.computed_tokens += part.positions as u64;
        }
        draft.launch.steps = draft.plan.steps;
        draft.launch.rows = draft.plan.tokens.len();
        draft.launch.copies.clone_from(&draft.plan.copies);
        self.in_flight.push_back(draft.launch);
        Some(draft.plan)
    }

    /// Whether a plan awaits [`Scheduler::update`].
    pub fn awaits_output(&self) -> bool {
        !self.in_flight.is_empty()
    }

    /// Takes the output of the oldest plan.
    pub fn update(&mut self, output: StepOutput, sink: &mut impl Sink) {
        let mut launch = self.in_flight.pop_front().expect("a plan is in flight");
        let passes = if output.drafts.is_empty() { launch.steps } else { 1 };
        self.settle_drafts(&mut launch, &output);
        let Stats { graph_steps, eager_steps, .. } = &mut self.counters;
        *if output.graphed { graph_steps } else { eager_steps } += passes as u64;
        if self.routes.is_on() {
            self.store_routes(&launch, &output.routes);
        }
        launch.copies.iter().for_each(|copy| self.pool.release(copy.from));
        let (mut picks, mut scores) = (output.picks.into_iter(), output.scores.into_iter());
        for part in launch.parts {
            let scores = scores.by_ref().take(part.scores).collect();
            let picks = if part.picks > 0 { picks.next().expect("a result") } else { Vec::new() };
            match self.take_results(&part, scores, picks, sink) {
                Ok(None) => {}
                Ok(Some(finish)) => {
                    self.export_if_last(part.sample, sink);
                    self.end_running(part.sample, Ok(finish), sink);
                }
                Err(error) => self.end_request(part.sample.request, Err(error), sink),
            }
            self.retire_if_done(part.sample);
        }
    }

    /// For all parts before any is reported, since one may share the blocks that another writes.
    fn store_routes(&mut self, launch: &Launch, ids: &[u16]) {
        launch.copies.iter().for_each(|&copy| self.routes.copy(copy));
        let width = self.config.capacity.routes_per_row;
        let stride = if launch.steps > 1 { launch.rows } else { 1 };
        for part in &launch.parts {
            let sequence = &self.running[&part.sample];
            for index in 0..part.positions {
                let ids = &ids[(part.first_row + index * stride) * width..][..width];
                self.routes.write(&sequence.blocks, sequence.computed + index, ids);
            }
        }
    }

    fn budget(&self, draft: &Draft) -> usize {
        self.config.max_num_batched_tokens - draft.plan.tokens.len()
    }

    /// Plans the running samples. False if blocks ran short, so that no more should be admitted.
    fn continue_running(&mut self, draft: &mut Draft) -> bool {
        let mut roomy = true;
        let mut after = Bound::Unbounded;
        while let Some((&id, sequence)) = self.running.range((after, Bound::Unbounded)).next() {
            let rows = sequence.rows_left().min(self.budget(draft));
            if rows > 0 && sequence.blocks_short(sequence.planned + rows) > self.pool.available() {
                roomy = false;
                if self.preempt_last() {
                    continue;
                }
                // Planning no more lets the victim's steps drain.
                break;
            }
            self.plan_rows(id, rows, draft);
            after = Bound::Excluded(id);
        }
        roomy
    }

    /// Sends the last running sample back to wait, unless a step in flight uses its blocks.
    fn preempt_last(&mut self) -> bool {
        let last = self.running.last_key_value().filter(|(_, last)| !last.in_flight());
        let Some((&id, _)) = last else { return false };
        self.suspend(id);
        self.counters.preemptions += 1;
        true
    }

    fn suspend(&mut self, id: SampleId) {
        let mut sequence = self.running.remove(&id).expect("the sample runs");
        sequence.release(&mut self.pool);
        self.free_slots.push(sequence.slot);
        self.waiting.insert(id, sequence);
    }

    fn plan_rows(&mut self, id: SampleId, rows: usize, draft: &mut Draft) {
        if rows == 0 {
            return;
        }
        let sequence = self.running.get_mut(&id).expect("the sample runs");
        let (plan, slot) = (&mut draft.plan, sequence.slot);
        let (first_row, start, end) =
            (plan.tokens.len(), sequence.planned, sequence.planned + rows);
        sequence.grow(end, &mut self.pool);
        plan.copies.extend(sequence.state.take_copies());
        let state = plan.blocks.len()..plan.blocks.len() + sequence.state.own.len();
        plan.blocks.extend(&sequence.state.own);
        plan.tokens.extend((start..end).map(|position| sequence.token(position)));
        let rows = first_row..plan.tokens.len();

        let scored = sequence.unscored.start.max(start)..sequence.unscored.end.min(end);
        if let ValidRequest { scoring: Some(scoring), prompt, .. } = &*sequence.request {
            let score = |position| scoring.score(prompt, position, first_row + position - start);
            plan.scores.extend(scored.clone().map(score));
        }
        sequence.unscored.start += scored.len();
        let picks = usize::from(end == sequence.total() && sequence.picks_left() > 0);
        if picks > 0 {
            plan.picks.push(Pick { row: rows.end - 1, slot });
            draft.launch.is_guided |= sequence.is_guided();
        }
        sequence.unknown += picks;
        sequence.planned = end;
        sequence.publish_blocks(&mut self.pool);
        draft.unwritten.extend(sequence.publish_tail(start..end, &mut self.pool));
        draft.unwritten.extend(sequence.publish_state(&mut self.pool));
        let (positions, scores) = (rows.len(), scored.len());
        draft.launch.parts.push(Part { sample: id, first_row, positions, scores, picks });
        let adapter = sequence.request.adapter.clone();
        plan.chunks.push(Chunk { slot, position: start, rows, blocks: 0..0, state, adapter });
    }

    /// Passes one sample's results to the sink, up to the token that ends it.
    fn take_results(
        &mut self,
        part: &Part,
        scores: Vec<Result<Selected, SampleError>>,
        picks: Vec<Result<Selected, SampleError>>,
        sink: &mut impl Sink,
    ) -> Result<Option<Finish>, SampleError> {
        let sequence = self.running.get_mut(&part.sample).expect("a sample in flight runs");
        sequence.computed += part.positions;
        sequence.unknown -= part.picks;
        if sequence.ended {
            return Ok(None);
        }
        for token in scores {
            sink.prompt_token(part.sample.request, token?);
        }
        let complete = picks.len() == part.picks;
        for token in picks {
            let token = token?;
            // Every token so far went on to be a row; the one being picked may not.
            sequence.publish_blocks(&mut self.pool);
            self.counters.generated_tokens += 1;
            sequence
                .report_routes(sequence.known(), &self.routes, |ids| sink.routes(part.sample, ids));
            let id = token.token.id;
            if let Some(finish) = sequence.accept(id, sink.token(part.sample, token)) {
                return Ok(Some(finish));
            }
        }
        assert!(complete, "the executor dropped tokens of a sample that goes on");
        let scores_only = sequence.request.selection.max_tokens == 0;
        if !scores_only || sequence.computed < sequence.known() {
            return Ok(None);
        }
        // As for a sample, the last token's row is left out: nothing came of it.
        sequence
            .report_routes(sequence.tail().end, &self.routes, |ids| sink.routes(part.sample, ids));
        Ok(Some(FinishReason::Length.into()))
    }

    fn end_request(
        &mut self,
        id: RequestId,
        finish: Result<Finish, SampleError>,
        sink: &mut impl Sink,
    ) {
        self.exports.remove(&id);
        self.imports.remove(&id);
        self.unpin(id);
        for (sample, sequence) in self.waiting.extract_if(id.samples(), |_, _| true) {
            sink.finish(sample, finish.clone(), sequence.cached.unwrap_or(0));
        }
        let running: Vec<_> = self.running.range(id.samples()).map(|(&sample, _)| sample).collect();
        for sample in running {
            self.end_running(sample, finish.clone(), sink);
            self.retire_if_done(sample);
        }
    }

    fn end_running(
        &mut self,
        id: SampleId,
        finish: Result<Finish, SampleError>,
        sink: &mut impl Sink,
    ) {
        let sequence = self.running.get_mut(&id).expect("the sample runs");
        if !std::mem::replace(&mut sequence.ended, true) {
            sink.finish(id, finish, sequence.cached.unwrap_or(0));
        }
    }

    fn retire_if_done(&mut self, id: SampleId) {
        let done = |_: &SampleId, sequence: &mut Sequence| sequence.ended && !sequence.in_flight();
        for (_, mut sequence) in self.running.extract_if(id..=id, done) {
            sequence.release(&mut self.pool);
            self.free_slots.push(sequence.slot);
        }
    }
}
