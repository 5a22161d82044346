//! Divides the time of each step among the kinds of work in its plan.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use rollick_core::{Slot, Stats, StepPlan};

use crate::TimeSpent;

/// The tail begins when the batch has shrunk by this factor.
const TAIL_FACTOR: usize = 8;

/// The rows of a plan, by the kind of work.
#[derive(Default)]
struct Rows {
    prefill: usize,
    decode: usize,
    preemption: usize,
    tail: usize,
}

/// What a sample must compute before it decodes.
#[derive(Clone, Copy)]
struct Start {
    positions: usize,
    /// It has computed them once before.
    again: bool,
}

#[derive(Default)]
pub(super) struct Stopwatch {
    pub spent: TimeSpent,
    starts: HashMap<Slot, Start>,
    in_flight: VecDeque<Rows>,
    /// The most samples that ran at once since the engine was idle.
    peak: usize,
}

impl Stopwatch {
    /// `stats` is the scheduler's, with the plan made.
    pub fn planned(&mut self, plan: &StepPlan, stats: &Stats) {
        for init in &plan.slot_inits {
            let again = !init.output.is_empty();
            // The last token that it had picked was never a row.
            let positions = init.prompt.len() + init.output.len() - usize::from(again);
            self.starts.insert(init.slot, Start { positions, again });
        }
        let mut rows = Rows::default();
        for chunk in &plan.chunks {
            let Start { positions, again } = self.starts[&chunk.slot];
            let early = positions.saturating_sub(chunk.position).min(chunk.rows.len());
            *if again { &mut rows.preemption } else { &mut rows.prefill } += early;
            rows.decode += chunk.rows.len() * plan.steps - early;
        }
        self.peak = self.peak.max(stats.running);
        if stats.waiting == 0 && stats.running * TAIL_FACTOR <= self.peak {
            rows.tail = std::mem::take(&mut rows.decode);
        }
        self.in_flight.push_back(rows);
    }

    /// Charges `elapsed` to the oldest plan.
    pub fn collected(&mut self, elapsed: Duration) {
        let Rows { prefill, decode, preemption, tail } =
            self.in_flight.pop_front().expect("a plan is in flight");
        let all = (prefill + decode + preemption + tail) as f64;
        let share = |rows: usize| elapsed.mul_f64(rows as f64 / all);
        self.spent.prefill += share(prefill);
        self.spent.decode += share(decode);
        self.spent.preemption += share(preemption);
        self.spent.tail += share(tail);
    }

    pub fn idle(&mut self) {
        self.peak = 0;
    }
}

#[cfg(test)]
mod tests {
    use rollick_core::{Chunk, Limits, Request, SlotInit};

    use super::*;

    /// Each chunk is a slot, a position and a count of rows. Each row takes a second.
    fn step(watch: &mut Stopwatch, inits: &[SlotInit], chunks: &[[usize; 3]], waiting: usize) {
        let chunk = |&[slot, position, rows]: &[usize; 3]| Chunk {
            slot,
            position,
            rows: 0..rows,
            blocks: 0..0,
            state: 0..0,
            adapter: None,
        };
        let plan = StepPlan {
            slot_inits: inits.into(),
            chunks: chunks.iter().map(chunk).collect(),
            steps: 1,
            ..Default::default()
        };
        let mut stats = Stats::default();
        (stats.running, stats.waiting) = (chunks.len(), waiting);
        watch.planned(&plan, &stats);
        watch.collected(Duration::from_secs(chunks.iter().map(|chunk| chunk[2] as u64).sum()));
    }

    fn init(slot: Slot, prompt: usize, output: usize) -> SlotInit {
        let limits = Limits { vocab_size: 2, max_model_len: 99, eos_token_ids: vec![] };
        let request = Request::new(vec![0; prompt], Default::default());
        let request = request.validate(&limits, 0).unwrap();
        let (selection, prompt) = (request.selection.clone(), request.prompt.clone());
        SlotInit { slot, selection, seed: 0, group: 0, prompt, output: vec![0; output] }
    }

    fn seconds(watch: &Stopwatch) -> [f64; 4] {
        let TimeSpent { prefill, decode, preemption, tail } = watch.spent;
        [prefill, decode, preemption, tail].map(|time| time.as_secs_f64().round())
    }

    #[test]
    fn a_mixed_step_is_divided_by_its_rows() {
        let mut watch = Stopwatch::default();
        step(&mut watch, &[init(0, 5, 0), init(1, 20, 0)], &[[0, 0, 5], [1, 0, 11]], 0);
        assert_eq!(seconds(&watch), [16.0, 0.0, 0.0, 0.0]);
        step(&mut watch, &[], &[[0, 5, 1], [1, 11, 9]], 0);
        assert_eq!(seconds(&watch), [25.0, 1.0, 0.0, 0.0]);
        // It comes back with 7 tokens, and the cache still has 16 positions.
        step(&mut watch, &[init(1, 20, 7)], &[[0, 6, 1], [1, 16, 11]], 0);
        assert_eq!(seconds(&watch), [25.0, 3.0, 10.0, 0.0]);
    }

    #[test]
    fn the_tail_is_a_batch_that_has_shrunk_with_nothing_to_fill_it() {
        let mut watch = Stopwatch::default();
        let inits: Vec<_> = (0..8).map(|slot| init(slot, 1, 0)).collect();
        step(&mut watch, &inits, &(0..8).map(|slot| [slot, 0, 1]).collect::<Vec<_>>(), 0);
        step(&mut watch, &[], &[[0, 1, 1], [1, 1, 1]], 0);
        step(&mut watch, &[], &[[0, 2, 1]], 1);
        assert_eq!(seconds(&watch), [8.0, 3.0, 0.0, 0.0]);
        step(&mut watch, &[], &[[0, 3, 1]], 0);
        assert_eq!(seconds(&watch), [8.0, 3.0, 0.0, 1.0]);
        // A lone sample is nobody's tail.
        watch.idle();
        step(&mut watch, &[init(0, 1, 0)], &[[0, 0, 1]], 0);
        step(&mut watch, &[], &[[0, 1, 1]], 0);
        assert_eq!(seconds(&watch), [9.0, 4.0, 0.0, 1.0]);
    }
}
