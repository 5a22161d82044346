//! Launches that give each sample several tokens: by several steps, or by drafts.

use super::{Launch, Scheduler};
use crate::StepOutput;
use crate::sequence::Sequence;

impl Scheduler {
    /// Turns a launch of decode rows alone into several steps, if there are blocks for them.
    pub(super) fn extend_decode(&mut self, launch: &mut Launch) -> usize {
        let crowded = (1..launch.parts.len()).contains(&self.config.capacity.drafted_samples);
        let needs_host = launch.is_guided && self.config.capacity.drafted_samples == 0;
        if crowded
            || needs_host
            || !launch.parts.iter().all(|part| part.positions == 1 && part.picks == 1)
        {
            return 1;
        }
        let most = self.config.capacity.decode_steps - 1;
        let extra = |sequence: &Sequence| sequence.picks_left().min(most);
        let sequences = launch.parts.iter().map(|part| &self.running[&part.sample]);
        let short: usize = sequences.map(|s| s.blocks_short(s.planned + extra(s))).sum();
        if short > self.pool.available() {
            return 1;
        }
        let mut steps = 1;
        for part in &mut launch.parts {
            let sequence = self.running.get_mut(&part.sample).expect("the sample runs");
            let extra = extra(sequence);
            sequence.planned += extra;
            sequence.unknown += extra;
            sequence.grow(sequence.planned, &mut self.pool);
            (part.positions, part.picks) = (1 + extra, 1 + extra);
            steps = steps.max(1 + extra);
        }
        steps
    }

    /// Takes back the positions that were set aside for drafts, and that no kept draft has.
    ///
    /// What a rejected draft left there is past the sample's end, so no key ever covers it, and the
    /// next step writes over it.
    pub(super) fn settle_drafts(&mut self, launch: &mut Launch, output: &StepOutput) {
        for ((part, tokens), &drafted) in
            launch.parts.iter_mut().zip(&output.picks).zip(&output.drafts)
        {
            let sequence = self.running.get_mut(&part.sample).expect("a sample in flight runs");
            let unused = part.picks - tokens.len();
            sequence.planned -= unused;
            sequence.unknown -= unused;
            (part.positions, part.picks) = (tokens.len(), tokens.len());
            let counters = &mut self.counters;
            counters.computed_tokens -= unused as u64;
            counters.drafts += u64::from(drafted > 0);
            counters.drafted_tokens += drafted as u64;
            counters.accepted_tokens[..tokens.len() - 1].iter_mut().for_each(|count| *count += 1);
        }
    }
}
