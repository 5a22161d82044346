//! From the last hidden state to picked and scored tokens.

use std::sync::OnceLock;

use rollick_core::{SampleError, Selected, StepPlan};
use rollick_model::{LinearId, VectorId};

use super::workspace::LOGIT_ROWS;
use super::{Input, Step};
use crate::pool::share;
use crate::product::Epilogue;
use crate::simd::Simd;

impl<S: Simd> Step<'_, S> {
    /// A sample with drafts has a pick in each of its rows, and keeps picking while it draws its drafts.
    /// Such a plan has at most [`LOGIT_ROWS`] rows.
    pub(super) fn select_tokens(&mut self, norm: VectorId, head: LinearId) {
        let StepPlan { picks, scores, tokens, .. } = self.plan;
        // Picks come first, then scores.
        let results: Vec<OnceLock<Result<Selected, SampleError>>> =
            vec![OnceLock::new(); picks.len() + scores.len()];
        let batches = results.len().div_ceil(LOGIT_ROWS);
        for batch in (0..batches).map(|batch| share(results.len(), batches, batch)) {
            let score = |index: usize| &scores[index - picks.len()];
            let source = |index: usize| {
                let row = picks.get(index).map_or_else(|| score(index).row, |pick| pick.row);
                self.space.rows.binary_search_by_key(&row, |row| row.index).expect("it was kept")
            };
            let sources: Vec<_> = batch.clone().map(source).collect();
            self.norm(Some(norm), batch.len(), |row| sources[row]);
            let w = &mut *self.space;
            let input = Input::For(&w.normed, &sources);
            let output = (Epilogue::Divide(w.config.scales.logits), &mut w.logits);
            self.linears.multiply((w.s, &mut w.pool), &[(head, 0..batch.len())], input, output);
            let logits = w.logits.split();
            // A sample's rows go in turn, since each pick is part of the history of the next.
            let slot = |row: usize| picks.get(batch.start + row).map(|pick| pick.slot);
            let goes_on = |row: usize| row > 0 && slot(row).is_some() && slot(row) == slot(row - 1);
            let firsts: Vec<_> = (0..batch.len()).filter(|&row| !goes_on(row)).collect();
            w.pool.run(firsts.len(), |task, thread| {
                let sampler = &mut w.scratch[thread].lock().expect("no task panicked").1;
                for row in firsts[task]..firsts.get(task + 1).copied().unwrap_or(batch.len()) {
                    // SAFETY: each task has its own rows.
                    let (index, logits) = (batch.start + row, unsafe { logits.row(row) });
                    let result = results[index].get_or_init(|| match picks.get(index) {
                        Some(pick) => {
                            let mut cursor = w.cursors[pick.slot].lock().expect("no task panicked");
                            sampler.pick(logits, cursor.as_mut().expect("the slot was initialized"))
                        }
                        None => sampler.score(logits, score(index)),
                    });
                    let draft = picks.get(index + 1).and_then(|next| tokens[next.row]);
                    if !result.as_ref().is_ok_and(|own| Some(own.token.id) == draft) {
                        break;
                    }
                }
            });
        }
        let mut results = results.into_iter().map(OnceLock::into_inner);
        let samples = picks.chunk_by(|a, b| a.slot == b.slot);
        self.output.picks =
            samples.map(|own| results.by_ref().take(own.len()).flatten().collect()).collect();
        self.output.scores = results.map(|result| result.expect("its task ran")).collect();
    }
}
