//! An attention layer, from its projections to the input of its last product.

use std::f32::consts::LOG2_E;

use rollick_core::BLOCK_SIZE;
use rollick_model::{Attention, QkNorm};

use super::{Epilogue, Step};
use crate::gpu::Launch;
use crate::inputs::Extent;
use crate::layout::{AttentionParams, Operand, Rope, RopeParams, TILE, padded};

/// The decode kernel's grid stops at this many blocks for each multiprocessor, which is four waves.
const BLOCKS_PER_MULTIPROCESSOR: usize = 12;
const MERGE_THREADS: usize = 128;

impl Step<'_> {
    /// Leaves the queries in their buffer, and the keys and values in the cache.
    pub(super) fn project_and_store(&mut self, layer: &Attention, input: Operand) {
        let (model, buffers, spec) = (self.model, self.buffers, layer.spec);
        let [q_norm, k_norm] =
            layer.qk_norms.map_or([0; 2], |norms| norms.map(|norm| self.weights[norm]));
        let norms_all_heads = spec.qk_norm == Some(QkNorm::Projection);
        let rope = Rope {
            angles: spec.rope.map_or(0, |rope| buffers.angles[rope]),
            q_norm,
            k_norm,
            queries: buffers.queries,
            cache: buffers.cache.layer(layer.index),
            heads: model.num_heads as u32,
            kv_heads: model.num_kv_heads as u32,
            head_dim: model.head_dim as u32,
            turned: spec.rope.map_or(0, |rope| model.ropes[rope].size() as u32),
            norms_all_heads: norms_all_heads.into(),
            eps: model.rms_norm_eps,
            clip: spec.clip.unwrap_or(f32::INFINITY),
            unused: 0,
        };
        if TILE.is_multiple_of(model.head_dim) && !norms_all_heads && !spec.gated {
            return self.multiply(layer.qkv, input, Epilogue::Rotate(rope));
        }
        self.multiply(layer.qkv, input, Epilogue::Store(buffers.qkv));
        let qkv_stride = padded(model.qkv_size(&spec)) as u32;
        self.run(
            self.each_head("rope_and_store", model.num_heads + 2 * model.num_kv_heads),
            RopeParams { rope, rows: buffers.plan.rows, qkv: buffers.qkv, qkv_stride, unused: 0 },
        );
    }

    pub(super) fn attend(&mut self, layer: &Attention) {
        let (model, buffers, spec) = (self.model, self.buffers, layer.spec);
        let gates = buffers.qkv + 4 * (model.q_size() + 2 * model.kv_size()) as u64;
        let params = AttentionParams {
            rows: buffers.plan.rows,
            tasks: buffers.plan.decode_tasks,
            members: buffers.plan.members,
            tables: buffers.plan.tables,
            queries: buffers.queries,
            cache: buffers.cache.layer(layer.index),
            gates: if spec.gated { gates } else { 0 },
            partial_sums: buffers.partial_sums,
            partial_masses: buffers.partial_masses,
            out: buffers.attended,
            heads: model.num_heads as u32,
            kv_heads: model.num_kv_heads as u32,
            head_dim: model.head_dim as u32,
            window: spec.window.unwrap_or(usize::MAX).min(1 << 30) as u32,
            gate_stride: padded(model.qkv_size(&spec)) as u32,
            out_stride: padded(model.q_size()) as u32,
            scale: LOG2_E * spec.score_scale.unwrap_or((model.head_dim as f32).sqrt().recip()),
            unused: 0,
        };
        let (decode, prefill) = match model.head_dim {
            64 => ("decode_attention_64", "prefill_attention_64"),
            96 => ("decode_attention_96", "prefill_attention_96"),
            128 => ("decode_attention_128", "prefill_attention_128"),
            _ => ("decode_attention_256", "prefill_attention_256"),
        };
        let (decode_threads, stages) = if model.head_dim > 128 { (256, 3) } else { (128, 4) };
        // A stage is the keys and values of two blocks.
        let shared_bytes = stages * 2 * (2 * BLOCK_SIZE * model.head_dim * 2);

        let Extent { decode_rows, decode_tasks, prefill_tasks, .. } = self.extent;
        if prefill_tasks > 0 {
            self.run(
                Launch::new(prefill, [prefill_tasks, model.num_kv_heads], 256, shared_bytes),
                AttentionParams { tasks: buffers.plan.prefill_tasks, ..params },
            );
        }
        if decode_tasks > 0 {
            let most =
                (BLOCKS_PER_MULTIPROCESSOR * self.multiprocessors).div_ceil(model.num_kv_heads);
            let grid = [decode_tasks.min(most), model.num_kv_heads];
            self.run(Launch::new(decode, grid, decode_threads, shared_bytes), params);
            let grid = [decode_rows, model.q_size().div_ceil(4 * MERGE_THREADS)];
            self.run(Launch::new("merge_segments", grid, MERGE_THREADS, 0), params);
        }
    }
}
