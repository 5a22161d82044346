//! An attention layer, from its projections to the input of its last product.

use rollick_core::{BLOCK_SIZE, StepPlan};
use rollick_model::Attention;

use super::workspace::Row;
use super::{Step, Workspace, each_row};
use crate::attention::{self, Query, ROWS_TOGETHER};
use crate::pool::share;
use crate::rowwise::{Gate, gate, rms_norm, rotate};
use crate::simd::{Simd, vectorized};

/// A rotation waits for the cache's memory, so few rows are worth a fork.
const ROTATED_ROWS: usize = 4;

impl<S: Simd> Step<'_, S> {
    /// Norms, clips and rotates the heads of q and k, and stores k and v in the layer's cache.
    pub(super) fn rotate_and_store(&mut self, layer: &Attention) {
        let Workspace { s, config, pool, cache, rows, angles, qkv, .. } = &mut *self.space;
        let (s, blocks, head_dim) = (*s, &self.plan.blocks, config.head_dim);
        let (qkv, writer) = (qkv.split::<f32>(), cache.writer(layer.index));
        let norms = layer.qk_norms.map(|norms| norms.map(|norm| &self.weights[norm]));
        let (q_size, kv_size) = (config.q_size(), config.kv_size());
        each_row(
            s,
            pool,
            (rows.len(), ROTATED_ROWS),
            #[inline(always)]
            |row| {
                // SAFETY: each task has its own rows.
                let all = unsafe { qkv.part(row, 0, q_size + 2 * kv_size) };
                if let Some([q_norm, k_norm]) = norms {
                    let (q, k) = all[..q_size + kv_size].split_at_mut(q_size);
                    for (values, weight) in [(q, q_norm), (k, k_norm)] {
                        // A weight spans one head or all of them.
                        for span in values.chunks_exact_mut(weight.len()) {
                            rms_norm(s, span, weight, config.rms_norm_eps);
                        }
                    }
                }
                if let Some(bound) = layer.spec.clip {
                    all.iter_mut().for_each(|x| *x = x.clamp(-bound, bound));
                }
                let (qk, v) = all.split_at_mut(q_size + kv_size);
                if let Some(rope) = layer.spec.rope {
                    let angles = &angles.row(row).as_flattened()[rope * head_dim..]
                        [..config.ropes[rope].size()];
                    for head in qk.chunks_exact_mut(head_dim) {
                        rotate(head, angles);
                    }
                }
                let Row { position, blocks: table, .. } = &rows[row];
                let block = blocks[table.start + position / BLOCK_SIZE];
                let heads = qk[q_size..].chunks_exact(head_dim).zip(v.chunks_exact(head_dim));
                for (head, (key, value)) in heads.enumerate() {
                    // SAFETY: a plan writes each place in the cache from one row.
                    unsafe { writer.store(s, block, position % BLOCK_SIZE, head, key, value) };
                }
            },
        );
    }

    /// Drops the rows that need no logits. Once the last layer has their KV, nothing reads them.
    pub(super) fn keep_output_rows(&mut self) {
        let (Workspace { rows, hidden, qkv, .. }, StepPlan { picks, scores, .. }) =
            (&mut *self.space, self.plan);
        rows.retain(|row| {
            picks.binary_search_by_key(&row.index, |pick| pick.row).is_ok()
                || scores.binary_search_by_key(&row.index, |score| score.row).is_ok()
        });
        for (to, row) in rows.iter().enumerate().filter(|(to, row)| *to != row.index) {
            hidden.copy_row(row.index, to);
            qkv.copy_row(row.index, to);
        }
        self.linears.keep(rows);
    }

    pub(super) fn attend(&mut self, layer: &Attention) {
        let Workspace { s, config, pool, cache, rows, qkv, inner, scratch, .. } = &mut *self.space;
        let (s, blocks, kv_heads, head_dim) =
            (*s, &self.plan.blocks, config.num_kv_heads, config.head_dim);
        let (width, attended) = (config.q_size() / kv_heads, inner.split());
        let scale = layer.spec.score_scale.unwrap_or((head_dim as f32).sqrt().recip());
        let together = (rows.len() * kv_heads / (4 * pool.threads())).clamp(1, ROWS_TOGETHER);
        // Tasks are few and long, so every thread should get as many.
        let fewest = rows.len().div_ceil(together);
        let is_even = |runs: &usize| (runs * kv_heads).is_multiple_of(pool.threads());
        let runs = (fewest..=rows.len().min(2 * fewest)).find(is_even).unwrap_or(fewest);
        pool.run_in_order(runs * kv_heads, |task, thread| {
            let (head, run) = (task % kv_heads, share(rows.len(), runs, task / kv_heads));
            let part = |row: usize, start: usize| {
                &qkv.row(row).as_flattened()[start + head * width..][..width]
            };
            let query = |row: usize| {
                let end = rows[row].position + 1;
                Query {
                    heads: part(row, 0),
                    // SAFETY: each task has its own heads of its own rows.
                    out: unsafe { attended.part(row, head * width, width) },
                    blocks: &blocks[rows[row].blocks.clone()],
                    visible: layer.spec.window.map_or(0, |window| end.saturating_sub(window))..end,
                }
            };
            let mut queries: Vec<_> = run.clone().map(query).collect();
            let precision = cache.layout.precision;
            // SAFETY: the plan's stores are done, and no transfer writes a block of a plan.
            let cache = unsafe { cache.head(layer.index, head) };
            let attention = attention::Attention { s, cache, head_dim, scale };
            attention.run(
                precision,
                &mut queries,
                &mut scratch[thread].lock().expect("no task panicked").0,
            );
            for (row, query) in run.zip(queries).filter(|_| layer.spec.gated) {
                let gates = part(row, config.q_size() + 2 * config.kv_size());
                vectorized!(s, gate(s, query.out, Gate::Sigmoid, gates));
            }
        });
    }
}
