//! From the last hidden state to picked and scored tokens.

use std::sync::OnceLock;

use rollick_core::{NonFinite, StepPlan, Token};
use rollick_model::{LinearId, VectorId};

use super::workspace::LOGIT_ROWS;
use super::{Input, Step};
use crate::pool::share;
use crate::product::Output;
use crate::simd::Simd;

impl<S: Simd> Step<'_, S> {
    pub(super) fn select_tokens(&mut self, norm: VectorId, head: LinearId) {
        let StepPlan { picks, scores, .. } = self.plan;
        // Picks come first, then scores.
        let results: Vec<OnceLock<Result<Token, NonFinite>>> =
            vec![OnceLock::new(); picks.len() + scores.len()];
        let batches = results.len().div_ceil(LOGIT_ROWS);
        for batch in (0..batches).map(|batch| share(results.len(), batches, batch)) {
            let score = |index: usize| scores[index - picks.len()];
            let source = |index: usize| {
                let row = picks.get(index).map_or_else(|| score(index).row, |pick| pick.row);
                self.space.rows.binary_search_by_key(&row, |row| row.index).expect("it was kept")
            };
            let sources: Vec<_> = batch.clone().map(source).collect();
            self.norm(Some(norm), batch.len(), |row| sources[row]);
            let w = &mut *self.space;
            let input = Input::For(&w.normed, &sources);
            let output = (Output::Divide(w.config.scales.logits), &mut w.logits);
            self.linears.multiply((w.s, &mut w.pool), &[(head, 0..batch.len())], input, output);
            let logits = w.logits.split();
            w.pool.run(batch.len(), |row, thread| {
                // SAFETY: each task has its own row.
                let (index, logits) = (batch.start + row, unsafe { logits.row(row) });
                let sampler = &mut w.scratch[thread].lock().expect("no task panicked").1;
                results[index].get_or_init(|| match picks.get(index) {
                    Some(pick) => {
                        let mut cursor = w.cursors[pick.slot].lock().expect("no task panicked");
                        sampler.pick(logits, cursor.as_mut().expect("the slot was initialized"))
                    }
                    None => sampler.score(logits, score(index).target, score(index).top_logprobs),
                });
            });
        }
        let mut results =
            results.into_iter().map(|result| result.into_inner().expect("its task ran"));
        self.output.picks = results.by_ref().take(picks.len()).map(|token| vec![token]).collect();
        self.output.scores = results.collect();
    }
}
