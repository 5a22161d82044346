//! One sample's tokens, counters and blocks.

use std::ops::Range;
use std::sync::Arc;

use crate::pool::{BlockPool, PrefixKey};
use crate::{BLOCK_SIZE, BlockId, Finish, FinishReason, Slot, StopReason, ValidRequest};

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
    /// Its finish is reported. It stays only while steps in flight use its blocks.
    pub ended: bool,
    /// `keys[i]` covers the first `i` blocks.
    keys: Vec<PrefixKey>,
    published: usize,
}

/// What the prefix cache holds of a sequence.
pub(crate) struct Hit {
    pub blocks: Vec<BlockId>,
    /// A block to copy, which continues `blocks` up to the prompt's last token.
    pub tail: Option<BlockId>,
}

impl Sequence {
    pub fn new(request: Arc<ValidRequest>, index: u32) -> Self {
        let scores = index == 0 && request.prompt_logprobs.is_some();
        Self {
            output: Vec::new(),
            computed: 0,
            planned: 0,
            unknown: 0,
            unscored: 0..if scores { request.prompt.len() - 1 } else { 0 },
            cached: None,
            imported: 0,
            stale: false,
            slot: 0,
            blocks: Vec::new(),
            ended: false,
            keys: vec![PrefixKey::root(request.cache_salt.as_deref())],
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
        if self.ended || finishing { 0 } else { self.total() - self.planned }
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

    /// Gives back its blocks, last first so that the cache evicts a chain from its end.
    pub fn release(&mut self, pool: &mut BlockPool) {
        self.blocks.drain(..).rev().for_each(|id| pool.release(id));
        (self.computed, self.planned, self.published, self.stale) = (0, 0, 0, false);
    }

    /// The longest cached prefix that leaves every row whose logits are needed.
    pub fn lookup(&mut self, pool: &BlockPool) -> Hit {
        let limit = if self.unscored.is_empty() { self.known() - 1 } else { self.unscored.start };
        let blocks: Vec<_> =
            (1..=limit / BLOCK_SIZE).map_while(|count| pool.lookup(&self.key(count))).collect();
        let tail = self.tail();
        let continues = tail.start == blocks.len() * BLOCK_SIZE && tail.end <= limit;
        let tail = (continues && !tail.is_empty()).then(|| pool.lookup(&self.tail_key())).flatten();
        Hit { blocks, tail }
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
        pool.publish(self.tail_key(), block).then_some(block)
    }

    /// Offers the cache blocks that hold all of the prompt but its last token.
    pub fn publish_prompt(&mut self, blocks: &[BlockId], pool: &mut BlockPool) {
        let full = self.tail().start / BLOCK_SIZE;
        for (index, &block) in blocks.iter().enumerate() {
            pool.publish(if index < full { self.key(index + 1) } else { self.tail_key() }, block);
        }
    }

    /// The positions past the full blocks that the samples of a prompt share. Each sample runs the
    /// last prompt token itself, so its first pick is like any other.
    pub fn tail(&self) -> Range<usize> {
        let end = self.request.prompt.len() - 1;
        end - end % BLOCK_SIZE..end
    }

    /// Takes a picked token. `stop_string` is the one that it completed, if any.
    pub fn accept(&mut self, id: u32, stop_string: Option<String>) -> Option<Finish> {
        self.output.push(id);
        let selection = &self.request.selection;
        let stop_reason = if stop_string.is_some() {
            stop_string.map(StopReason::Text)
        } else if selection.stops_at(id) {
            (self.request.primary_eos != Some(id)).then_some(StopReason::Token(id))
        } else {
            let full = self.output.len() == selection.max_tokens as usize;
            return full.then(|| FinishReason::Length.into());
        };
        Some(Finish { reason: FinishReason::Stop, stop_reason })
    }

    fn tail_key(&mut self) -> PrefixKey {
        let tail = self.tail();
        self.key(tail.start / BLOCK_SIZE).extend(self.request.prompt[tail].iter().copied())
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
