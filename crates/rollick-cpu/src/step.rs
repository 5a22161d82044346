//! The decoder's ops for one plan.

use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock};

use rollick_core::{BLOCK_SIZE, NonFinite, StepOutput, StepPlan, Token};
use rollick_model::{ModelConfig, Ops, QkNorm};

use crate::attention::{self, Attention, Query, ROWS_TOGETHER};
use crate::kv::KvCache;
use crate::matrix::Matrix;
use crate::memory::{Arena, CpuError, Grid};
use crate::pool::{Pool, share};
use crate::product::{Output, multiply};
use crate::rowwise::{rms_norm, rotate};
use crate::sampler::{Cursor, Sampler};
use crate::simd::{Simd, vectorized};

/// Logits exist for this many rows at a time, which is enough to hide the read of the head.
const LOGIT_ROWS: usize = 66;
/// Fewer rows are not worth a fork. A rotation also waits for the cache's memory.
const NORMED_ROWS: usize = 16;
const ROTATED_ROWS: usize = 4;

pub(crate) type Norm = Vec<f32>;

/// Where a row's token lies.
struct Row {
    /// Its number in the plan.
    index: usize,
    position: usize,
    blocks: Range<usize>,
}

/// Everything that steps write, made once.
pub(crate) struct Workspace<S> {
    pub s: S,
    config: ModelConfig,
    pub pool: Pool,
    pub cache: Arc<KvCache>,
    cursors: Vec<Mutex<Option<Cursor>>>,
    rows: Vec<Row>,
    angles: Grid,
    hidden: Grid,
    normed: Grid,
    qkv: Grid,
    attended: Grid,
    gated: Grid,
    logits: Grid,
    /// One for each thread.
    scratch: Vec<Mutex<(attention::Scratch, Sampler<S>)>>,
}

impl<S: Simd> Workspace<S> {
    pub fn new(
        s: S,
        config: &ModelConfig,
        pool: Pool,
        cache: KvCache,
        (slots, rows): (usize, usize),
    ) -> Result<Self, CpuError> {
        let scratch =
            || Mutex::new((attention::Scratch::default(), Sampler::new(s, config.vocab_size)));
        let arena = &mut Arena::default();
        Ok(Self {
            s,
            config: config.clone(),
            cache: Arc::new(cache),
            cursors: (0..slots).map(|_| Mutex::new(None)).collect(),
            rows: Vec::with_capacity(rows),
            angles: arena.activations(rows, config.head_dim)?,
            hidden: arena.activations(rows, config.hidden_size)?,
            normed: arena.activations(rows, config.hidden_size)?,
            qkv: arena.activations(rows, config.q_size() + 2 * config.kv_size())?,
            attended: arena.activations(rows, config.q_size())?,
            gated: arena.activations(rows, config.intermediate_size)?,
            logits: arena.activations(LOGIT_ROWS, config.vocab_size)?,
            scratch: (0..pool.threads()).map(|_| scratch()).collect(),
            pool,
        })
    }

    /// Gives the memory of the cache and the activations back to the system.
    pub fn release(&mut self, kv_blocks: usize) -> Result<(), CpuError> {
        self.cache = Arc::new(KvCache::new(self.cache.layout, kv_blocks)?);
        let Self { angles, hidden, normed, qkv, attended, gated, logits, .. } = self;
        let grids = [angles, hidden, normed, qkv, attended, gated, logits];
        let mut arena = Arena::default();
        grids.into_iter().try_for_each(|grid| grid.release(&mut arena))
    }

    pub fn begin<'a>(&'a mut self, plan: &'a StepPlan) -> Step<'a, S> {
        // SAFETY: a plan copies from cached blocks, which are complete, into its own.
        plan.copies.iter().for_each(|&copy| unsafe { self.cache.copy(copy) });
        for init in &plan.slot_inits {
            self.cursors[init.slot] = Mutex::new(Some(Cursor::new(init)));
        }
        self.rows.clear();
        for chunk in &plan.chunks {
            for (position, row) in (chunk.position..).zip(chunk.rows.clone()) {
                let angles = self.angles.row_mut(row).as_flattened_mut();
                self.config.rope.write_cos_sin(position, angles);
                self.rows.push(Row { index: row, position, blocks: chunk.blocks.clone() });
            }
        }
        Step { space: self, plan, output: StepOutput::default() }
    }

    /// `normed[i] = norm(hidden[source(i)])` for the first `rows` rows.
    fn norm(&mut self, weight: &Norm, rows: usize, source: impl Fn(usize) -> usize + Sync) {
        let (s, eps, hidden, normed) =
            (self.s, self.config.rms_norm_eps, &self.hidden, self.normed.split());
        let tasks = rows.div_ceil(NORMED_ROWS);
        self.pool.run_in_order(tasks, |task, _| {
            for row in share(rows, tasks, task) {
                // SAFETY: each task has its own rows.
                let out = unsafe { normed.part(row, 0, weight.len()) };
                out.copy_from_slice(&hidden.row(source(row)).as_flattened()[..weight.len()]);
                vectorized!(s, rms_norm(s, out, weight, eps));
            }
        });
    }
}

pub(crate) struct Step<'a, S> {
    space: &'a mut Workspace<S>,
    plan: &'a StepPlan,
    pub output: StepOutput,
}

impl<S> Step<'_, S> {
    fn rows(&self) -> usize {
        self.space.rows.len()
    }

    /// Drops the rows that need no logits. Once the last layer has their KV, nothing reads them.
    fn keep_output_rows(&mut self) {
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
    }
}

impl<S: Simd> Ops for Step<'_, S> {
    type Linear = Matrix;
    type Norm = Norm;

    fn embed(&mut self, table: &Matrix) {
        for (row, token) in self.plan.tokens.iter().enumerate() {
            let token = token.expect("with one plan in flight, every token is known");
            table.read_output(token as usize, self.space.hidden.row_mut(row).as_flattened_mut());
        }
    }

    fn qkv(&mut self, norm: &Norm, weight: &Matrix) {
        let (rows, w) = (self.rows(), &mut *self.space);
        w.norm(norm, rows, |row| row);
        multiply(w.s, &mut w.pool, weight, (&w.normed, rows), (Output::Store, &mut w.qkv));
    }

    fn rope_and_store(&mut self, layer: usize, qk_norm: Option<&QkNorm<Norm>>) {
        let Workspace { s, config, pool, cache, rows, angles, qkv, .. } = &mut *self.space;
        let (s, blocks, head_dim) = (*s, &self.plan.blocks, config.head_dim);
        let (qkv, writer) = (qkv.split(), cache.writer(layer));
        let tasks = rows.len().div_ceil(ROTATED_ROWS);
        pool.run_in_order(tasks, |task, _| {
            for row in share(rows.len(), tasks, task) {
                let Row { position, blocks: table, .. } = &rows[row];
                let block = blocks[table.start + position / BLOCK_SIZE];
                let angles = angles.row(row).as_flattened();
                // SAFETY: each task has its own rows.
                let (qk, v) =
                    unsafe { qkv.row(row) }.split_at_mut(config.q_size() + config.kv_size());
                vectorized!(s, {
                    for (index, head) in qk.chunks_exact_mut(head_dim).enumerate() {
                        let kv_head = index.checked_sub(config.num_heads);
                        if let Some(QkNorm { q, k }) = qk_norm {
                            rms_norm(
                                s,
                                head,
                                if kv_head.is_some() { k } else { q },
                                config.rms_norm_eps,
                            );
                        }
                        rotate(head, angles);
                        if let Some(kv_head) = kv_head {
                            let value = &v[kv_head * head_dim..][..head_dim];
                            // SAFETY: a plan writes each place in the cache from one row.
                            unsafe {
                                writer.store(block, position % BLOCK_SIZE, kv_head, head, value)
                            };
                        }
                    }
                });
            }
        });
    }

    fn attend(&mut self, layer: usize, window: Option<usize>) {
        if layer + 1 == self.space.config.num_layers() {
            self.keep_output_rows();
        }
        let Workspace { s, config, pool, cache, rows, qkv, attended, scratch, .. } =
            &mut *self.space;
        let (blocks, kv_heads) = (&self.plan.blocks, config.num_kv_heads);
        let (width, attended) = (config.q_size() / kv_heads, attended.split());
        let together = (rows.len() * kv_heads / (4 * pool.threads())).clamp(1, ROWS_TOGETHER);
        let runs = rows.len().div_ceil(together);
        pool.run_in_order(runs * kv_heads, |task, thread| {
            let (head, run) = (task % kv_heads, task / kv_heads);
            let query = |row: usize| {
                let end = rows[row].position + 1;
                Query {
                    heads: &qkv.row(row).as_flattened()[head * width..][..width],
                    // SAFETY: each task has its own heads of its own rows.
                    out: unsafe { attended.part(row, head * width, width) },
                    blocks: &blocks[rows[row].blocks.clone()],
                    visible: window.map_or(0, |window| end.saturating_sub(window))..end,
                }
            };
            let mut queries: Vec<_> = share(rows.len(), runs, run).map(query).collect();
            // SAFETY: the plan's stores are done, and no transfer writes a block of a plan.
            let cache = unsafe { cache.head(layer, head) };
            let attention = Attention { s: *s, cache, head_dim: config.head_dim };
            attention.run(&mut queries, &mut scratch[thread].lock().expect("no task panicked").0);
        });
    }

    fn add_attention(&mut self, weight: &Matrix) {
        let (rows, w) = (self.rows(), &mut *self.space);
        multiply(w.s, &mut w.pool, weight, (&w.attended, rows), (Output::Add, &mut w.hidden));
    }

    fn gate_up(&mut self, norm: &Norm, weight: &Matrix) {
        let (rows, w) = (self.rows(), &mut *self.space);
        w.norm(norm, rows, |row| row);
        multiply(w.s, &mut w.pool, weight, (&w.normed, rows), (Output::Gate, &mut w.gated));
    }

    fn add_mlp(&mut self, weight: &Matrix) {
        let (rows, w) = (self.rows(), &mut *self.space);
        multiply(w.s, &mut w.pool, weight, (&w.gated, rows), (Output::Add, &mut w.hidden));
    }

    fn select(&mut self, norm: &Norm, head: &Matrix) {
        let (w, StepPlan { picks, scores, .. }) = (&mut *self.space, self.plan);
        // Picks come first, then scores.
        let results: Vec<OnceLock<Result<Token, NonFinite>>> =
            vec![OnceLock::new(); picks.len() + scores.len()];
        let batches = results.len().div_ceil(LOGIT_ROWS);
        for batch in (0..batches).map(|batch| share(results.len(), batches, batch)) {
            let score = |index: usize| scores[index - picks.len()];
            let source = |index: usize| {
                let row = picks.get(index).map_or_else(|| score(index).row, |pick| pick.row);
                w.rows.binary_search_by_key(&row, |row| row.index).expect("it was kept")
            };
            let sources: Vec<_> = batch.clone().map(source).collect();
            w.norm(norm, batch.len(), |row| sources[row]);
            multiply(
                w.s,
                &mut w.pool,
                head,
                (&w.normed, batch.len()),
                (Output::Store, &mut w.logits),
            );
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
