//! A DeltaNet layer, from its projections to the input of its last product.

use rollick_model::DeltaNet;

use super::Step;
use crate::gpu::Launch;
use crate::kv_cache::StateLayout;
use crate::layout::{DeltaParams, padded};

/// Two batches of eight `DeltaToken`s.
const TOKEN_BYTES: usize = 2 * 8 * 4 * (2 * StateLayout::KEY_DIM + StateLayout::STRIP + 4);

impl Step<'_> {
    pub(super) fn recur(&mut self, layer: &DeltaNet) {
        let (buffers, cache, spec) = (self.buffers, self.buffers.cache, layer.spec);
        let state = StateLayout::new(&spec);
        let params = DeltaParams {
            rows: buffers.plan.rows,
            chunks: buffers.plan.chunks,
            tables: buffers.plan.tables,
            cache: cache.start,
            qkv: buffers.qkv,
            gates: buffers.gates,
            conv: self.weights[layer.conv],
            decay_rate: self.weights[layer.decay_rate],
            dt_bias: self.weights[layer.dt_bias],
            norm: self.weights[layer.norm],
            prepared: buffers.delta.prepared,
            out: buffers.delta.out,
            cache_layers: cache.layers as u32,
            cache_blocks: cache.blocks as u32,
            block_units: (cache.block_bytes / StateLayout::UNIT_BYTES) as u32,
            first_unit: (layer.index * state.units) as u32,
            history_units: state.history_units as u32,
            key_heads: spec.key_heads as u32,
            value_heads: spec.value_heads as u32,
            key_dim: spec.key_dim as u32,
            value_dim: spec.value_dim as u32,
            taps: spec.taps as u32,
            qkv_stride: padded(spec.channels()) as u32,
            gate_stride: padded(spec.gate_size()) as u32,
            out_stride: padded(spec.value_size()) as u32,
            eps: self.model.rms_norm_eps,
        };
        self.run(self.each_head("delta_prepare", 2 * spec.key_heads + spec.value_heads), params);
        let grid = [self.extent.chunks, spec.value_heads * state.strips];
        self.run(Launch::new("delta_recur", grid, 128, TOKEN_BYTES), params);
        self.run(self.each_head("delta_gate", spec.value_heads), params);
    }
}
