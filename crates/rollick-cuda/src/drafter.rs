//! Drafts by lookup. The host finds them, and one step on the device checks them and keeps the
//! right ones.

use rollick_core::{BLOCK_SIZE, Chunk, Lookup, MAX_DRAFTS, Slot, StepOutput, StepPlan};

use crate::CudaConfig;

pub(crate) struct Drafter {
    lookup: Lookup,
    min_match: usize,
    max_rows: usize,
    max_model_len: usize,
    /// The slot of each pick of the one plan in flight.
    picked: Vec<Slot>,
}

impl Drafter {
    pub fn new(config: &CudaConfig) -> Option<Self> {
        Some(Self {
            lookup: Lookup::default(),
            min_match: config.min_draft_match?,
            max_rows: config.max_drafted_rows(),
            max_model_len: config.max_model_len,
            picked: Vec::new(),
        })
    }

    /// The drafts for each chunk, or nothing if the plan is to take its steps one by one.
    pub fn draft(&mut self, plan: &StepPlan) -> Vec<Vec<u32>> {
        plan.slot_inits.iter().for_each(|init| self.lookup.begin(init));
        self.picked = plan.picks.iter().map(|pick| pick.slot).collect();
        let mut room = self.max_rows.saturating_sub(plan.tokens.len());
        let mut draft = |chunk: &Chunk| {
            let end = (chunk.blocks.len() * BLOCK_SIZE).min(self.max_model_len);
            let most = (plan.steps - 1).min(MAX_DRAFTS).min(room).min(end - 1 - chunk.position);
            let guesses = if most > 0 { self.lookup.guess(chunk.slot, &[], most) } else { vec![] };
            let likely = guesses.iter().take_while(|guess| guess.matched >= self.min_match);
            let tokens: Vec<_> = likely.map(|guess| guess.token).collect();
            room -= tokens.len();
            tokens
        };
        let drafts: Vec<_> = plan.chunks.iter().map(&mut draft).collect();
        if drafts.iter().all(Vec::is_empty) { Vec::new() } else { drafts }
    }

    pub fn learn(&mut self, output: &StepOutput) {
        for (&slot, tokens) in self.picked.iter().zip(&output.picks) {
            tokens.iter().flatten().for_each(|own| self.lookup.push(slot, own.token.id));
        }
    }
}
