//! The decoder's ops as kernel launches. They depend on a plan's extent alone: all else about it
//! is in device memory.

use std::f32::consts::LOG2_E;

use bytemuck::Pod;
use rollick_core::BLOCK_SIZE;
use rollick_model::{
    Attention, Decoder, DeltaNet, Experts, LinearId, Mlp, ModelConfig, Norms, Ops, VectorId,
};

use crate::buffers::Buffers;
use crate::gpu::{Call, DevicePtr, Launch};
use crate::inputs::Extent;
use crate::layout::{
    AttentionParams, EmbedParams, MatmulParams, NormParams, Output, RopeParams, SelectParams,
    padded,
};
use crate::matrix::Matrix;

/// Warps in a block of the rotation and of attention.
const WARPS: usize = 4;
/// `block_reduce` has a word for each warp.
const REDUCE_BYTES: usize = 32 * 8;
/// The size of `SearchScratch`.
const SEARCH_BYTES: usize = REDUCE_BYTES + 16 + 2048 * 8;

const REFUSED: &str = "`Cuda::check` refuses the families with other layers";

/// The kernel's `mode`.
#[derive(Clone, Copy)]
enum Mode {
    Store,
    Add,
    Gate,
}

/// The launches of one step.
pub(crate) fn calls(
    multiprocessors: usize,
    decoder: &Decoder<Matrix, DevicePtr>,
    model: &ModelConfig,
    buffers: &Buffers,
    extent: Extent,
) -> Vec<Call> {
    let mut step =
        Step { multiprocessors, weights: decoder, model, buffers, extent, calls: Vec::new() };
    decoder.forward(&mut step);
    step.calls
}

struct Step<'a> {
    multiprocessors: usize,
    weights: &'a Decoder<Matrix, DevicePtr>,
    model: &'a ModelConfig,
    buffers: &'a Buffers,
    extent: Extent,
    calls: Vec<Call>,
}

impl Step<'_> {
    fn run(&mut self, launch: Launch, params: impl Pod) {
        self.calls.push(Call { launch, params: bytemuck::bytes_of(&params).into() });
    }

    fn for_head_dim(&self, [narrow, wide]: [&'static str; 2]) -> &'static str {
        if self.model.head_dim == 64 { narrow } else { wide }
    }

    /// Block sizes follow the model alone, since they set the order of a block's sums.
    fn row_threads(&self) -> usize {
        (padded(self.model.hidden_size) / 4).min(1024)
    }

    /// Norms the first `rows` rows, or those that `gather` names if it is not null.
    fn norm(&mut self, weight: VectorId, rows: usize, gather: DevicePtr) {
        let weight = self.weights[weight];
        let (&Buffers { hidden, normed, .. }, size) = (self.buffers, self.model.hidden_size);
        let (width, size, eps) = (padded(size) as u32, size as u32, self.model.rms_norm_eps);
        let launch = Launch::new("rms_norm", [rows, 1], self.row_threads(), REDUCE_BYTES);
        self.run(
            launch,
            NormParams { hidden, weight, gather, normed, width, size, eps, unused: 0 },
        );
    }

    fn multiply(
        &mut self,
        matrix: LinearId,
        (input, rows): (DevicePtr, usize),
        (mode, out): (Mode, DevicePtr),
    ) {
        let matrix = &self.weights[matrix];
        let out_stride =
            if let Mode::Gate = mode { padded(matrix.outputs / 2) } else { matrix.outputs };
        let params = MatmulParams {
            weights: matrix.weights,
            bias: matrix.bias,
            input,
            out,
            rows: rows as u32,
            inputs: matrix.inputs as u32,
            out_stride: out_stride as u32,
            mode: mode as u32,
        };
        self.run(matrix.launch(rows, self.multiprocessors), params);
    }

    /// The first product of a half of a layer.
    fn enter(&mut self, norms: Norms, matrix: LinearId, output: (Mode, DevicePtr)) {
        self.norm(norms.input.expect(REFUSED), self.extent.rows, 0);
        self.multiply(matrix, (self.buffers.normed, self.extent.rows), output);
    }

    fn leave(&mut self, matrix: LinearId, input: DevicePtr) {
        self.multiply(matrix, (input, self.extent.rows), (Mode::Add, self.buffers.hidden));
    }

    fn rope_and_store(&mut self, layer: &Attention) {
        let [q_norm, k_norm] =
            layer.qk_norms.map_or([0; 2], |norms| norms.map(|norm| self.weights[norm]));
        let (model, &Buffers { rows, tables, qkv, angles, queries, .. }) =
            (self.model, self.buffers);
        let params = RopeParams {
            rows,
            tables,
            qkv,
            angles,
            q_norm,
            k_norm,
            queries,
            cache: self.buffers.cache.layer(layer.index),
            heads: model.num_heads as u32,
            kv_heads: model.num_kv_heads as u32,
            qkv_stride: padded(model.q_size() + 2 * model.kv_size()) as u32,
            eps: model.rms_norm_eps,
        };
        let kernel = self.for_head_dim(["rope_and_store_64", "rope_and_store_128"]);
        let grid = [self.extent.rows, (model.num_heads + model.num_kv_heads).div_ceil(WARPS)];
        self.run(Launch::new(kernel, grid, 32 * WARPS, 0), params);
    }

    fn attend(&mut self, layer: &Attention) {
        let (model, &Buffers { rows, tiles, tables, queries, attended, .. }) =
            (self.model, self.buffers);
        let params = AttentionParams {
            rows,
            tiles,
            tables,
            queries,
            cache: self.buffers.cache.layer(layer.index),
            out: attended,
            group: (model.num_heads / model.num_kv_heads) as u32,
            window: layer.spec.window.and_then(|window| window.try_into().ok()).unwrap_or(u32::MAX),
            out_stride: padded(model.q_size()) as u32,
            scale: LOG2_E / (model.head_dim as f32).sqrt(),
        };
        let kernel = self.for_head_dim(["attention_64", "attention_128"]);
        // Two stages of a block's keys and values for each warp. The partial results are smaller.
        let stages = WARPS * 2 * (2 * BLOCK_SIZE * model.head_dim * 2);
        self.run(
            Launch::new(kernel, [self.extent.tiles, model.num_kv_heads], 32 * WARPS, stages),
            params,
        );
    }
}

impl Ops for Step<'_> {
    fn embed(&mut self, table: LinearId) {
        let table = &self.weights[table];
        let &Buffers { rows, hidden, ref slots, .. } = self.buffers;
        let (slots, width, table) = (slots.states, table.inputs as u32, table.weights);
        let launch = Launch::new("embed", [self.extent.rows, 1], self.row_threads(), 0);
        self.run(launch, EmbedParams { rows, slots, table, hidden, width, unused: 0 });
    }

    fn attention(&mut self, layer: &Attention, norms: Norms) {
        self.enter(norms, layer.qkv, (Mode::Store, self.buffers.qkv));
        self.rope_and_store(layer);
        self.attend(layer);
        self.leave(layer.output, self.buffers.attended);
    }

    fn delta_net(&mut self, _: &DeltaNet, _: Norms) {
        unreachable!("{REFUSED}");
    }

    fn mlp(&mut self, layer: &Mlp, norms: Norms) {
        self.enter(norms, layer.gate_up, (Mode::Gate, self.buffers.gated));
        self.leave(layer.down, self.buffers.gated);
    }

    fn experts(&mut self, _: &Experts, _: Norms) {
        unreachable!("{REFUSED}");
    }

    fn select(&mut self, norm: VectorId, head: LinearId) {
        let (buffers, vocab_size) = (self.buffers, self.model.vocab_size);
        // The draw needs `4 * threads^2` to cover the vocabulary.
        let threads = (vocab_size / 32).next_power_of_two().clamp(64, 1024);
        for first in (0..self.extent.outputs).step_by(buffers.logit_rows) {
            let count = buffers.logit_rows.min(self.extent.outputs - first);
            let outputs = buffers.outputs + (first * size_of::<Output>()) as u64;
            self.norm(norm, count, outputs);
            self.multiply(head, (buffers.normed, count), (Mode::Store, buffers.logits));
            let params = SelectParams {
                outputs,
                rows: buffers.rows,
                slots: buffers.slots.states,
                marks: buffers.slots.marks,
                bias: buffers.slots.bias,
                logits: buffers.logits,
                edited: buffers.edited_logits,
                records: buffers.records,
                vocab_size: vocab_size as u32,
                stride: self.weights[head].outputs as u32,
            };
            self.run(Launch::new("select_tokens", [count, 1], threads, SEARCH_BYTES), params);
        }
    }
}
