//! One sample's tokens, counters and blocks.

use std::ops::Range;
use std::sync::Arc;

use crate::pool::{BlockPool, PrefixKey};
use crate::routes::Routes;
use crate::state::State;
use crate::{Adapter, BLOCK_SIZE, BlockId, Finish, FinishReason, Slot, StopReason, ValidRequest};

/// A snapshot where a prompt leaves a cached one costs a step and a state, so it must save this many
/// tokens.
const MIN_BRANCH_TOKENS: usize = 4 * BLOCK_SIZE;

/// `computed <= planned <= total()` always holds.
pub(crate) struct Sequence {
    pub request: Arc<ValidRequest>,
    pub output: Vec<u32>,
    /// Positions whose KV is in a collected step or in the cache.
    pub computed: usize,
    /// Positions whose KV is computed or in flight.
    pub planned: usize,
    /// Tokens that steps in flight may yet pick.
    pub unknown: usize,
    /// Rows still to be scored. Only a request's first sample scores the prompt.
    pub unscored: Range<usize>,
    /// Prompt tokens that came from the cache at first admission.
    pub cached: Option<usize>,
    /// Those of them that came from another engine.
    pub imported: usize,
    /// Some of its KV is from earlier weights, so no other sample may have it.
    pub stale: bool,
    pub slot: Slot,
    pub blocks: Vec<BlockId>,
    pub state: State,
    /// Its prompt's state is to go to another engine.
    pub exports: bool,
    /// The position up to which its routed experts are reported or unwanted.
    pub routed: usize,
    /// Its finish is reported. It stays only while steps in flight use its blocks.
    pub ended: bool,
    /// `keys[i]` covers the first `i` blocks.
    keys: Vec<PrefixKey>,
    published: usize,
}

/// What the prefix cache holds of a sequence.
pub(crate) struct Hit {
    /// The full blocks that match. With recurrent state, those past `position` are of no use to it.
    pub blocks: Vec<BlockId>,
    /// Where the sequence can go on from.
    pub position: usize,
    /// A block to copy, which has the tokens between the last full block and `position`.
    pub tail: Option<BlockId>,
    /// The recurrent state at `position`.
    pub snapshot: Vec<BlockId>,
}

impl Hit {
    /// The blocks that the sequence can use as they are.
    pub fn shared(&self) -> &[BlockId] {
        &self.blocks[..self.position / BLOCK_SIZE]
    }

    /// The blocks that it copies.
    pub fn sources(&self) -> impl Iterator<Item = &BlockId> {
        self.tail.iter().chain(&self.snapshot)
    }

    pub fn drop_tail(&mut self) {
        (self.tail, self.position) = (None, self.shared().len() * BLOCK_SIZE);
    }
}

impl Sequence {
    pub fn new(request: Arc<ValidRequest>, index: u32) -> Self {
        let adapter = request.adapter.as_ref().map(Adapter::digest);
        let scoring = request.scoring.as_ref().filter(|_| index == 0);
        Self {
            output: Vec::new(),
            computed: 0,
            planned: 0,
            unknown: 0,
            unscored: scoring.map_or(0..0, |scoring| scoring.start..request.prompt.len() - 1),
            cached: None,
            imported: 0,
            stale: false,
            slot: 0,
            blocks: Vec::new(),
            state: State::default(),
            exports: false,
            routed: request.routed_experts_prompt_start,
            ended: false,
            keys: vec![PrefixKey::root(request.cache_salt.as_deref(), adapter)],
            published: 0,
            request,
        }
    }

    pub fn known(&self) -> usize {
        self.request.prompt.len() + self.output.len()
    }

    pub fn total(&self) -> usize {
        self.known() + self.unknown
    }

    pub fn is_guided(&self) -> bool {
        self.request.selection.guide.is_some()
    }

    /// Has it score its prompt from the start again. False if it had not begun.
    pub fn unscore(&mut self) -> bool {
        let start = self.request.scoring.as_ref().map_or(0, |scoring| scoring.start);
        let start = start.min(self.unscored.end);
        std::mem::replace(&mut self.unscored.start, start) > start
    }

    pub fn in_flight(&self) -> bool {
        self.planned > self.computed
    }

    /// Tokens that it may still be asked to pick.
    pub fn picks_left(&self) -> usize {
        self.request.selection.max_tokens as usize - self.output.len() - self.unknown
    }

    /// Rows that could be planned now. The last generated token needs none.
    pub fn rows_left(&self) -> usize {
        let finishing = self.unknown > 0 && self.picks_left() == 0;
        let end = self.state.next_stop().unwrap_or(self.total());
        if self.ended || finishing { 0 } else { end - self.planned }
    }

    pub fn token(&self, position: usize) -> Option<u32> {
        let prompt = &self.request.prompt;
        prompt.get(position).or_else(|| self.output.get(position - prompt.len())).copied()
    }

    /// Blocks that it lacks for `positions` positions.
    pub fn blocks_short(&self, positions: usize) -> usize {
        positions.div_ceil(BLOCK_SIZE).saturating_sub(self.blocks.len())
    }

    pub fn grow(&mut self, positions: usize, pool: &mut BlockPool) {
        let short = self.blocks_short(positions);
        self.blocks.extend((0..short).map(|_| pool.allocate()));
    }

    /// Gives back its blocks, and leaves its state to the cache for its next turn.
    pub fn release(&mut self, pool: &mut BlockPool) {
        // Rows that were planned past the sample's end may or may not have run.
        if self.state.is_own() && !self.stale && self.computed < self.known() {
            let (position, key) = (self.computed, self.key_at(self.computed));
            if !position.is_multiple_of(BLOCK_SIZE) {
                pool.publish(key, self.blocks[position / BLOCK_SIZE]);
            }
            pool.publish_snapshot(key, position, &self.state.own);
        }
        // First, so that it is evicted first: a snapshot is of no use without the KV before it.
        self.state.release(pool);
        pool.release_all(std::mem::take(&mut self.blocks));
        // No sample holds the snapshot of a shared opening, so those of finished ones would push it out.
        let openings = pool.snapshot_positions(self.tail().end).filter(|end| end % BLOCK_SIZE == 0);
        for position in Vec::from_iter(openings) {
            pool.refresh_snapshot(&self.key(position / BLOCK_SIZE));
        }
        (self.computed, self.planned, self.published, self.stale) = (0, 0, 0, false);
    }

    /// The longest cached prefix that leaves every row whose logits are needed.
    pub fn lookup(&mut self, pool: &BlockPool, recurrent: bool) -> Hit {
        let mut limit =
            if self.unscored.is_empty() { self.known() - 1 } else { self.unscored.start };
        let prompt_end = self.tail().end;
        if recurrent && self.exports {
            limit = limit.min(prompt_end);
        }
        let blocks: Vec<_> =
            (1..=limit / BLOCK_SIZE).map_while(|count| pool.lookup(&self.key(count))).collect();
        let matched = blocks.len() * BLOCK_SIZE;
        let reach = limit.min(matched + BLOCK_SIZE - 1);
        let mut resume_at = |position: usize| {
            let key = self.key_at(position);
            let snapshot = if recurrent { pool.snapshot(&key)? } else { &[] };
            let tail =
                if position.is_multiple_of(BLOCK_SIZE) { None } else { Some(pool.lookup(&key)?) };
            Some((position, tail, snapshot.to_vec()))
        };
        let found = if recurrent {
            pool.snapshot_positions(reach).find_map(resume_at)
        } else {
            let ends = [prompt_end, matched].into_iter();
            ends.filter(|end| (matched..=reach).contains(end)).find_map(&mut resume_at)
        };
        let (position, tail, snapshot) = found.unwrap_or_default();
        Hit { blocks, position, tail, snapshot }
    }

    /// Where its prompt leaves a cached one, if no snapshot is near. One there serves the next prompt
    /// with the same system message, or a turn whose history a template wrote anew.
    ///
    /// Prompts that are scored from a position on are taken to branch there, as a group's samples do.
    pub fn branch(&self, hit: &Hit) -> Option<usize> {
        let shared = self.unscored.start - self.unscored.start % BLOCK_SIZE;
        if !self.unscored.is_empty() && shared > hit.position {
            return Some(shared);
        }
        let matched = hit.blocks.len() * BLOCK_SIZE;
        (hit.position + MIN_BRANCH_TOKENS..self.tail().end).contains(&matched).then_some(matched)
    }

    /// Holds `snapshot` for its export or its siblings, if that is the state of its prompt.
    pub fn keep_prompt_state(&mut self, snapshot: &[BlockId], pool: &mut BlockPool) {
        if (self.exports || self.request.n > 1) && self.planned == self.tail().end {
            pool.share_all(snapshot);
            self.state.of_prompt = snapshot.into();
        }
    }

    /// Offers the cache its state, if the planned rows end at a stop. Returns one of those blocks.
    pub fn publish_state(&mut self, pool: &mut BlockPool) -> Option<BlockId> {
        let snapshot = self.state.leave_at(self.planned)?;
        self.keep_prompt_state(&snapshot, pool);
        if !self.stale {
            pool.publish_snapshot(self.key_at(self.planned), self.planned, &snapshot);
        }
        Some(snapshot[0])
    }

    /// Offers the cache each full block whose KV is planned and whose tokens are known.
    pub fn publish_blocks(&mut self, pool: &mut BlockPool) {
        if self.stale {
            return;
        }
        let full = self.planned.min(self.known()) / BLOCK_SIZE;
        for block in self.published..full {
            pool.publish(self.key(block + 1), self.blocks[block]);
        }
        self.published = full;
    }

    /// Offers the cache the prompt's partial block, if the rows at `positions` complete it.
    pub fn publish_tail(
        &mut self,
        positions: Range<usize>,
        pool: &mut BlockPool,
    ) -> Option<BlockId> {
        let tail = self.tail();
        if self.stale || tail.is_empty() || !positions.contains(&(tail.end - 1)) {
            return None;
        }
        let block = self.blocks[tail.start / BLOCK_SIZE];
        pool.publish(self.key_at(tail.end), block).then_some(block)
    }

    /// Offers the cache the KV and the state of all of the prompt but its last token.
    pub fn publish_prompt(&mut self, blocks: &[BlockId], state: &[BlockId], pool: &mut BlockPool) {
        let end = self.tail().end;
        for (count, &block) in (1..).zip(blocks) {
            pool.publish(self.key_at(end.min(count * BLOCK_SIZE)), block);
        }
        if !state.is_empty() {
            pool.publish_snapshot(self.key_at(end), end, state);
        }
    }

    /// The positions past the full blocks that the samples of a prompt share. Each sample runs the
    /// last prompt token itself, so its first pick is like any other.
    pub fn tail(&self) -> Range<usize> {
        let end = self.request.prompt.len() - 1;
        end - end % BLOCK_SIZE..end
    }

    /// Reports the experts of the positions before `end` that have not been reported.
    pub fn report_routes(&mut self, end: usize, routes: &Routes, report: impl FnOnce(Vec<u16>)) {
        if routes.is_on() {
            report(routes.read(&self.blocks, self.routed..end));
            self.routed = self.routed.max(end);
        }
    }

    /// Takes a picked token. `by_sink` comes before any other reason to end.
    pub fn accept(&mut self, id: u32, by_sink: Option<Finish>) -> Option<Finish> {
        self.output.push(id);
        let selection = &self.request.selection;
        let stop_reason = (self.request.primary_eos != Some(id)).then_some(StopReason::Token(id));
        let by_id =
            selection.stops_at(id).then_some(Finish { reason: FinishReason::Stop, stop_reason });
        let is_full = self.output.len() == selection.max_tokens as usize;
        by_sink.or(by_id).or(is_full.then(|| FinishReason::Length.into()))
    }

    /// See [`SlotInit::group`](crate::SlotInit::group).
    pub fn group(&mut self) -> u64 {
        self.key_at(self.request.prompt.len()).short()
    }

    /// The key of its first `position` tokens.
    fn key_at(&mut self, position: usize) -> PrefixKey {
        let (key, rest) =
            (self.key(position / BLOCK_SIZE), position - position % BLOCK_SIZE..position);
        if rest.is_empty() {
            key
        } else {
            key.extend(rest.map_while(|position| self.token(position)))
        }
    }

    fn key(&mut self, blocks: usize) -> PrefixKey {
        for block in self.keys.len() - 1..blocks {
            let positions = block * BLOCK_SIZE..(block + 1) * BLOCK_SIZE;
            let key = self.keys[block].extend(positions.map_while(|position| self.token(position)));
            self.keys.push(key);
        }
        self.keys[blocks]
    }
}
