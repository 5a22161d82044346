//! Which waiting samples begin to run, and what they start from.

use std::ops::Bound;

use super::handoff::Import;
use super::{Draft, SampleId, Scheduler, Sink};
use crate::sequence::Hit;
use crate::state::State;
use crate::{BlockCopy, BlockId, SlotInit};

impl Scheduler {
    pub(super) fn admit_waiting(&mut self, draft: &mut Draft, sink: &mut impl Sink) {
        let state_blocks = self.config.capacity.state_blocks;
        // Samples that wait for a sibling's prefill or for a transfer keep their claim on a slot.
        let mut reserved = 0;
        let mut after = Bound::Unbounded;
        while self.budget(draft) > 0 && self.free_slots.len() > reserved {
            let Some((&id, sequence)) = self.waiting.range_mut((after, Bound::Unbounded)).next()
            else {
                break;
            };
            after = Bound::Excluded(id);
            let import = self.imports.get(&id.request).copied();
            let past_request = Bound::Excluded(*id.request.samples().end());
            if import == Some(Import::Loading) {
                (reserved, after) = (reserved + 1, past_request);
                continue;
            }
            let mut hit = sequence.lookup(&self.pool, state_blocks > 0);
            if hit.sources().any(|block| draft.unwritten.contains(block)) {
                reserved += 1;
                continue;
            }
            let idle = |block: &&BlockId| self.pool.is_idle(**block);
            let shared = hit.shared().len() - hit.shared().iter().filter(idle).count();
            let idle_sources = hit.sources().filter(idle).count();
            // `max_tokens` is not reserved, but each running sample keeps one block to grow into.
            let mut needed = sequence.blocks_short(sequence.known()) - shared + self.running.len();
            let mut stops = Vec::new();
            if state_blocks > 0 {
                stops.extend(Some(sequence.tail().end).filter(|&end| hit.position < end));
                // The samples that it overtakes will each need a state too.
                needed += (1 + stops.len() + reserved) * state_blocks + idle_sources;
            }
            // Each import keeps a block to grow into, and one more for the copy of its last block.
            let company = self.running.len() + reserved;
            let margin = if import.is_some() && company > 0 { 2 * reserved + 1 } else { 0 };
            let Some(room) = self.pool.available().checked_sub(needed + margin) else {
                if company > 0 || self.loaded.is_empty() {
                    break;
                }
                // Nothing else would ever make room.
                self.unpin_all();
                after = Bound::Unbounded;
                continue;
            };
            if (1..=room).contains(&state_blocks) {
                stops.splice(..0, sequence.branch(&hit));
            }
            if import.is_some() && self.begin_import(id, &hit, sink) {
                (reserved, after) = (reserved + 1, past_request);
                continue;
            }
            if state_blocks == 0 && needed + idle_sources > self.pool.available() {
                hit.drop_tail();
            }
            self.admit(id, hit, &stops, draft);
            self.unpin(id.request);
            sink.admitted(id);
        }
    }

    /// The sample leaves a snapshot of its state at each of `stops`.
    fn admit(&mut self, id: SampleId, hit: Hit, stops: &[usize], draft: &mut Draft) {
        let mut sequence = self.waiting.remove(&id).expect("the sample waits");
        let pool = &mut self.pool;
        hit.shared().iter().chain(hit.sources()).for_each(|&block| pool.share(block));
        sequence.blocks = hit.shared().into();
        sequence.grow(sequence.known(), pool);
        (sequence.computed, sequence.planned) = (hit.position, hit.position);
        if let Some(from) = hit.tail {
            draft.plan.copies.push(BlockCopy { from, to: sequence.blocks[hit.shared().len()] });
        }
        let state_blocks = self.config.capacity.state_blocks;
        sequence.state = State::new(state_blocks, hit.snapshot.clone(), stops, pool);
        sequence.keep_prompt_state(&hit.snapshot, pool);
        // The other samples find the first one's prompt, which says nothing about the cache.
        if sequence.cached.is_none() && id.index == 0 {
            self.counters.prompt_tokens += sequence.known() as u64;
            self.counters.prefix_cache_queries += sequence.known() as u64;
            self.counters.prefix_cache_hits +=
                sequence.computed.saturating_sub(sequence.imported) as u64;
        }
        sequence.cached.get_or_insert(sequence.computed);
        sequence.slot = self.free_slots.pop().expect("a slot is free");
        draft.plan.slot_inits.push(SlotInit {
            slot: sequence.slot,
            selection: sequence.request.selection.clone(),
            seed: sequence.request.sample_seed(id.index),
            group: sequence.group(),
            prompt: sequence.request.prompt.clone(),
            output: sequence.output.clone(),
        });
        let rows = sequence.rows_left().min(self.budget(draft));
        self.running.insert(id, sequence);
        self.plan_rows(id, rows, draft);
    }
}
