//! What a pause, a weight update or a sleep does to the samples. No plan may be in flight.

use super::{SampleId, Scheduler, Sink};
use crate::pool::BlockPool;
use crate::routes::Routes;

impl Scheduler {
    /// Forgets all KV. Samples keep their tokens, and recompute the rest when they next run.
    pub fn suspend_all(&mut self) {
        self.suspend_where(|_| true);
        self.pool.clear_cache();
    }

    /// As [`Scheduler::suspend_all`], for when the cache's memory is freed. No hold may be out.
    pub fn empty_cache(&mut self) {
        self.suspend_all();
        assert_eq!(self.pool.in_use(), 0, "a hold outlives the cache");
        self.pool = BlockPool::new(self.config.capacity.kv_blocks, self.config.max_idle_blocks);
        self.routes = Routes::new(self.config.capacity.routes_per_row);
    }

    /// Samples that have tokens and KV go on with it, but share it with no one. The rest start
    /// again, so a prompt's scores always come from the weights that picked the first token.
    pub fn weights_changed(&mut self, sink: &mut impl Sink) {
        self.suspend_where(|output| output.is_empty());
        self.pool.clear_cache();
        self.running.values_mut().for_each(|sequence| sequence.stale = true);
        for (id, sequence) in &mut self.waiting {
            if sequence.output.is_empty() && sequence.unscore() {
                sink.unscore(id.request);
            }
        }
    }

    fn suspend_where(&mut self, chosen: impl Fn(&[u32]) -> bool) {
        assert!(!self.awaits_output(), "a plan is in flight");
        self.unpin_all();
        let running = self.running.iter().filter(|(_, sequence)| chosen(&sequence.output));
        let ids: Vec<SampleId> = running.map(|(&id, _)| id).collect();
        ids.into_iter().for_each(|id| self.suspend(id));
    }
}
