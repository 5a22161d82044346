//! One pass in which each sample has a row for its last token and for each of its drafts.

use std::time::Instant;

use rollick_core::{Chunk, Pick, StepOutput, StepPlan};

use super::costs::Load;
use crate::simd::Simd;
use crate::step::{self, Weights, Workspace};

/// A sample's part in a pass.
pub(super) struct Rows {
    /// Its chunk in the scheduler's plan.
    pub chunk: usize,
    /// How far past that chunk's position its first row is.
    pub ahead: usize,
    pub tokens: Vec<u32>,
}

/// Each sample's picks end with the first that is not its next draft. Also returns the seconds taken.
pub(super) fn run<S: Simd>(
    space: &mut Workspace<S>,
    (weights, copy): (&Weights, Option<&Weights>),
    plan: &StepPlan,
    samples: &[Rows],
) -> (StepOutput, Load, f64) {
    let mut own = StepPlan { blocks: plan.blocks.clone(), steps: 1, ..StepPlan::default() };
    for Rows { chunk, ahead, tokens } in samples {
        let (chunk, first) = (&plan.chunks[*chunk], own.tokens.len());
        let rows = first..first + tokens.len();
        own.tokens.extend(tokens.iter().copied().map(Some));
        own.picks.extend(rows.clone().map(|row| Pick { row, slot: chunk.slot }));
        own.chunks.push(Chunk { position: chunk.position + ahead, rows, ..chunk.clone() });
    }
    let start = Instant::now();
    let output = step::run(space, weights, copy, &own);
    (output, Load::of(&own), start.elapsed().as_secs_f64())
}

/// From the routes of a pass's rows to those of as many steps, a row for each sample in each.
pub(super) fn routes_by_step(routes: &[u16], width: usize, samples: &[Rows]) -> Vec<u16> {
    let steps = samples.iter().map(|sample| sample.tokens.len()).max().unwrap_or(0);
    let (mut by_step, mut rows) =
        (vec![0; steps * samples.len() * width], routes.chunks(width.max(1)));
    for (index, sample) in samples.iter().enumerate() {
        for (step, ids) in rows.by_ref().take(sample.tokens.len()).enumerate() {
            by_step[(step * samples.len() + index) * width..][..width].copy_from_slice(ids);
        }
    }
    by_step
}
