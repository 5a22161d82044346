//! Prompts whose KV goes to another engine, or comes from one.
//!
//! What is handed over is what the samples of a prompt share: every position but the last.
//! Imported blocks enter the prefix cache, and stay held until the request's first sample has found
//! them there.

use super::{RequestId, SampleId, Scheduler, Sink};
use crate::sequence::Hit;
use crate::{BLOCK_SIZE, BlockId};

/// References to a prompt's blocks, which nothing evicts or writes until they are given back.
#[derive(Debug)]
#[must_use = "its blocks are lost unless the scheduler gets it back"]
pub struct Hold {
    blocks: Vec<BlockId>,
    state: Vec<BlockId>,
    filled: usize,
    tokens: usize,
    routes: Vec<u16>,
}

impl Hold {
    pub fn blocks(&self) -> &[BlockId] {
        &self.blocks
    }

    /// The blocks of the recurrent state after those tokens, if the model has one.
    pub fn state(&self) -> &[BlockId] {
        &self.state
    }

    /// The routed experts of an export's tokens, if they are recorded. Only the first call has them.
    pub fn take_routes(&mut self) -> Vec<u16> {
        std::mem::take(&mut self.routes)
    }

    /// How many of the blocks already have their KV.
    pub fn filled(&self) -> usize {
        self.filled
    }

    pub fn tokens(&self) -> usize {
        self.tokens
    }

    fn missing_tokens(&self) -> usize {
        self.tokens - self.filled * BLOCK_SIZE
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Import {
    Wanted,
    Loading,
}

impl Scheduler {
    /// Has a request that was just added end with a [`Sink::export`], unless it is aborted.
    pub fn export(&mut self, id: RequestId) {
        for (_, sequence) in self.waiting.range_mut(id.samples()) {
            sequence.exports = true;
            *self.exports.entry(id).or_default() += 1;
        }
    }

    /// Has a request that was just added ask for its KV, when its turn comes, by [`Sink::import`].
    pub fn import(&mut self, id: RequestId) {
        self.imports.insert(id, Import::Wanted);
    }

    /// Lets the request run. If its blocks were `loaded`, that has the routed experts of the tokens
    /// that came. If not, the request computes them.
    pub fn end_import(&mut self, id: RequestId, hold: Hold, loaded: Option<&[u16]>) {
        self.imports.remove(&id);
        let first = self.waiting.range_mut(id.samples()).next();
        let Some(((_, sequence), routes)) = first.zip(loaded) else { return self.release(hold) };
        self.routes.write(&hold.blocks, hold.filled * BLOCK_SIZE, routes);
        sequence.publish_prompt(&hold.blocks, &hold.state, &mut self.pool);
        sequence.imported = hold.missing_tokens();
        self.counters.external_cache_hits += sequence.imported as u64;
        self.loaded.insert(id, hold);
    }

    /// Leaves a request's imported blocks to the cache, which may then evict them.
    pub(super) fn unpin(&mut self, id: RequestId) {
        self.loaded.remove(&id).into_iter().for_each(|hold| self.release(hold));
    }

    pub(super) fn unpin_all(&mut self) {
        std::mem::take(&mut self.loaded).into_values().for_each(|hold| self.release(hold));
    }

    pub fn release(&mut self, hold: Hold) {
        self.pool.release_all(hold.state);
        self.pool.release_all(hold.blocks);
    }

    /// Takes blocks for what `hit` lacks. False if the sample has nothing to wait for.
    pub(super) fn begin_import(&mut self, id: SampleId, hit: &Hit, sink: &mut impl Sink) -> bool {
        let sequence = &self.waiting[&id];
        let (tokens, filled) = (sequence.tail().end, hit.blocks.len());
        // Scoring needs every row's logits, which KV cannot give.
        if hit.position == tokens || !sequence.unscored.is_empty() {
            self.imports.remove(&id.request);
            sink.import(id.request, None);
            return false;
        }
        let mut blocks = hit.blocks.clone();
        self.pool.share_all(&blocks);
        blocks.resize_with(tokens.div_ceil(BLOCK_SIZE), || self.pool.allocate());
        let state = self.pool.allocate_many(self.config.capacity.state_blocks);
        let hold = Hold { blocks, state, filled, tokens, routes: Vec::new() };
        self.counters.external_cache_queries += hold.missing_tokens() as u64;
        self.imports.insert(id.request, Import::Loading);
        sink.import(id.request, Some(hold));
        true
    }

    /// The last sample to end exports: an earlier hold could leave its siblings no room to run.
    pub(super) fn export_if_last(&mut self, id: SampleId, sink: &mut impl Sink) {
        let Some(unfinished) = self.exports.get_mut(&id.request) else { return };
        *unfinished -= 1;
        if *unfinished > 0 {
            return;
        }
        self.exports.remove(&id.request);
        let sequence = &self.running[&id];
        if !sequence.stale {
            let tokens = sequence.tail().end;
            let blocks = sequence.blocks[..tokens.div_ceil(BLOCK_SIZE)].to_vec();
            let (state, routes) =
                (sequence.state.of_prompt.clone(), self.routes.read(&blocks, 0..tokens));
            self.pool.share_all(&blocks);
            self.pool.share_all(&state);
            sink.export(id.request, Hold { filled: blocks.len(), blocks, state, tokens, routes });
        }
    }
}
