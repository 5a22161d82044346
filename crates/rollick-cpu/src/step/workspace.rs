//! Everything that steps write, made once.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use rollick_core::{Slot, StepPlan};
use rollick_model::ModelConfig;

use super::experts::Routing;
use crate::kv::KvCache;
use crate::memory::{Arena, CpuError, Grid};
use crate::pool::Pool;
use crate::sampler::{Cursor, Sampler};
use crate::simd::Simd;
use crate::{CpuConfig, attention};

/// Logits exist for this many rows at a time, which is enough to hide the read of the head.
pub(crate) const LOGIT_ROWS: usize = 66;

/// Where a row's token lies.
pub(super) struct Row {
    /// Its number in the plan.
    pub index: usize,
    pub position: usize,
    pub blocks: Range<usize>,
}

pub(crate) struct Workspace<S> {
    pub s: S,
    pub pool: Pool,
    pub cache: Arc<KvCache>,
    /// Zero unless routed experts are recorded.
    pub routes_per_row: usize,
    pub(super) config: ModelConfig,
    pub(super) cursors: Vec<Mutex<Option<Cursor>>>,
    pub(super) rows: Vec<Row>,
    /// A head's width for each rope.
    pub(super) angles: Grid,
    pub(super) hidden: Grid,
    pub(super) normed: Grid,
    pub(super) qkv: Grid,
    /// A DeltaNet's gates, or a router's logits.
    pub(super) gates: Grid,
    /// The input of the last product of a half of a layer.
    pub(super) inner: Grid,
    /// These two have a row for each expert of each token, sorted by expert.
    pub(super) expert_inner: Grid,
    pub(super) expert_out: Grid,
    pub(super) routing: Routing,
    pub(super) logits: Grid,
    /// One for each thread.
    pub(super) scratch: Vec<Mutex<(attention::Scratch, Sampler<S>)>>,
}

impl<S: Simd> Workspace<S> {
    pub fn new(
        s: S,
        model: &ModelConfig,
        config: &CpuConfig,
        pool: Pool,
        cache: KvCache,
    ) -> Result<Self, CpuError> {
        let scratch = || {
            Mutex::new((
                attention::Scratch::default(),
                Sampler::new(s, model.vocab_size, config.precision),
            ))
        };
        let (rows, arena) = (config.max_rows, &mut Arena::default());
        let (net, routed) = (model.delta_net_layers().next(), model.routed_layers().next());
        let [channels, net_gates, values] =
            net.map_or([0; 3], |net| [net.channels(), net.gate_size(), net.value_size()]);
        let [router, active, top_k] =
            routed.map_or([0; 3], |spec| [spec.router_size(), spec.active(), spec.top_k]);
        let qkv =
            model.attention_layers().map(|spec| model.qkv_size(&spec)).fold(channels, usize::max);
        Ok(Self {
            s,
            cache: Arc::new(cache),
            routes_per_row: usize::from(config.record_routes) * model.num_layers() * top_k,
            config: model.clone(),
            cursors: (0..config.max_num_seqs).map(|_| Mutex::new(None)).collect(),
            rows: Vec::with_capacity(rows),
            angles: arena.activations(rows, model.ropes.len() * model.head_dim)?,
            hidden: arena.activations(rows, model.hidden_size)?,
            normed: arena.activations(rows, model.hidden_size)?,
            qkv: arena.activations(rows, qkv)?,
            gates: arena.activations(rows, net_gates.max(router))?,
            inner: arena
                .activations(rows, model.max_mlp_width().max(model.q_size()).max(values))?,
            expert_inner: arena
                .activations(rows * active, routed.map_or(0, |spec| spec.max_width()))?,
            expert_out: arena.activations(rows * active, model.hidden_size)?,
            routing: Routing::default(),
            logits: arena.activations(LOGIT_ROWS, model.vocab_size)?,
            scratch: (0..pool.threads()).map(|_| scratch()).collect(),
            pool,
        })
    }

    /// Gives the memory of the cache and the activations back to the system.
    pub fn release(&mut self, kv_blocks: usize) -> Result<(), CpuError> {
        self.cache = Arc::new(KvCache::new(self.cache.layout, kv_blocks)?);
        let Self {
            angles,
            hidden,
            normed,
            qkv,
            gates,
            inner,
            expert_inner,
            expert_out,
            logits,
            ..
        } = self;
        let grids = [angles, hidden, normed, qkv, gates, inner, expert_inner, expert_out, logits];
        let mut arena = Arena::default();
        grids.into_iter().try_for_each(|grid| grid.release(&mut arena))
    }

    pub fn cursor(&mut self, slot: Slot) -> &mut Cursor {
        let cursor = self.cursors[slot].get_mut().expect("no task panicked");
        cursor.as_mut().expect("the slot was initialized")
    }

    /// Does what a plan asks for before any of its rows.
    pub fn begin(&mut self, plan: &StepPlan) {
        let Self { pool, cache, .. } = self;
        // SAFETY: a plan copies from cached blocks, which are complete, into its own.
        pool.run(plan.copies.len(), |index, _| unsafe { cache.copy(plan.copies[index]) });
        let fresh = plan.chunks.iter().filter(|chunk| chunk.position == 0);
        let fresh: Vec<_> = fresh.flat_map(|chunk| &plan.blocks[chunk.state.clone()]).collect();
        // SAFETY: a chunk's state is its own.
        pool.run(fresh.len(), |index, _| unsafe { cache.clear(*fresh[index]) });
        for init in &plan.slot_inits {
            self.cursors[init.slot] = Mutex::new(Some(Cursor::new(init)));
        }
    }

    pub(super) fn place_rows(&mut self, plan: &StepPlan) {
        let config = &self.config;
        self.rows.clear();
        for chunk in &plan.chunks {
            for (position, row) in (chunk.position..).zip(chunk.rows.clone()) {
                let angles =
                    self.angles.row_mut(row).as_flattened_mut().chunks_mut(config.head_dim);
                config
                    .ropes
                    .iter()
                    .zip(angles)
                    .for_each(|(rope, out)| rope.write_cos_sin(position, out));
                self.rows.push(Row { index: row, position, blocks: chunk.blocks.clone() });
            }
        }
    }
}
