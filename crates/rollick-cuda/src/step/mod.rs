//! The decoder's ops as kernel launches. They depend on a plan's extent alone: all else about it
//! is in device memory.

mod attention;
mod delta_net;
mod experts;
mod product;
mod select;

use bytemuck::Pod;
use rollick_model::{
    Attention, Decoder, DeltaNet, Experts, LinearId, Mlp, ModelConfig, Norms, Ops, VectorId,
};

use self::product::Epilogue;
pub(crate) use self::select::{MAX_VOCAB_SIZE, POOL_BYTES, PROGRESS_BYTES};
use crate::buffers::Buffers;
use crate::gpu::{Call, DevicePtr, Launch};
use crate::inputs::Extent;
use crate::layout::{AddParams, EmbedParams, Operand, REDUCE_BYTES, Stream, TILE, WARP, padded};
use crate::matrix::Matrix;

/// Warps in a block of the kernels that give each warp a head or a row.
const WARPS: usize = 4;

/// A model in device memory.
pub(crate) struct Network {
    /// Each matrix has its number, by which an adapter finds its own factors for it.
    weights: Decoder<(u32, Matrix), DevicePtr>,
    model: ModelConfig,
    multiprocessors: usize,
    pub buffers: Buffers,
}

impl Network {
    pub fn new(
        weights: &Decoder<Matrix, DevicePtr>,
        model: &ModelConfig,
        multiprocessors: usize,
        buffers: Buffers,
    ) -> Self {
        let mut numbers = 0..;
        let number = |&matrix: &Matrix| (numbers.next().expect("an endless range"), matrix);
        let weights = weights.map(number, |&vector| vector);
        Self { weights, model: model.clone(), multiprocessors, buffers }
    }

    /// The launches of one step.
    pub fn calls(&self, extent: Extent) -> Vec<Call> {
        let Self { weights, model, multiprocessors, buffers } = self;
        let address = |norm: Option<VectorId>| norm.map_or(0, |norm| weights[norm]);
        let mut step = Step {
            weights,
            model,
            multiprocessors: *multiprocessors,
            buffers,
            extent,
            next_norms: &mut weights.input_norms().map(address),
            calls: Vec::new(),
        };
        weights.forward(&mut step);
        step.calls
    }
}

struct Step<'a> {
    weights: &'a Decoder<(u32, Matrix), DevicePtr>,
    model: &'a ModelConfig,
    multiprocessors: usize,
    buffers: &'a Buffers,
    extent: Extent,
    /// One for each write to the residual stream.
    next_norms: &'a mut dyn Iterator<Item = DevicePtr>,
    calls: Vec<Call>,
}

impl Step<'_> {
    fn run(&mut self, launch: Launch, params: impl Pod) {
        self.calls.push(launch.with(params));
    }

    /// A block for each row. Its size follows the model alone, since it sets the order of a sum.
    fn each_row(&self, kernel: &'static str) -> Launch {
        let threads = (padded(self.model.hidden_size) / 4).min(1024);
        Launch::new(kernel, [self.extent.rows, 1], threads, REDUCE_BYTES)
    }

    /// A warp for each head of each row.
    fn each_head(&self, kernel: &'static str, heads: usize) -> Launch {
        Launch::new(kernel, [self.extent.rows, heads.div_ceil(WARPS)], WARPS * WARP, 0)
    }

    /// For the next write to the residual stream.
    fn stream(&mut self, scale: f32) -> Stream {
        let &Buffers { hidden, weighted, squares, .. } = self.buffers;
        let next_norm = self.next_norms.next().expect("an op follows");
        let tiles = (padded(self.model.hidden_size) / TILE) as u32;
        Stream { hidden, next_norm, weighted, squares, tiles, scale }
    }

    /// The step's rows of a buffer, as they are.
    fn rows_of(&self, input: DevicePtr) -> Operand {
        Operand {
            rows: self.buffers.plan.rows,
            input,
            count: self.extent.rows as u32,
            entries_per_row: 1,
            entries_per_input: 1,
            scale: 1.0,
            ..Operand::default()
        }
    }

    /// The residual stream, through `norm` if there is one.
    fn normed(&self, norm: Option<VectorId>) -> Operand {
        Operand {
            squares: norm.map_or(0, |_| self.buffers.squares),
            size: self.model.hidden_size as u32,
            eps: self.model.rms_norm_eps,
            ..self.rows_of(self.buffers.weighted)
        }
    }

    /// The last product of a half of a layer.
    fn leave(&mut self, matrix: LinearId, input: DevicePtr, norms: Norms) {
        let (input, dense) = (self.rows_of(input), self.buffers.term);
        if norms.output.is_none() {
            let stream = self.stream(self.model.scales.residual);
            return self.multiply(matrix, input, Epilogue::Add(stream));
        }
        self.multiply(matrix, input, Epilogue::Store(dense));
        self.add_to_stream(AddParams { dense, ..AddParams::default() }, norms);
    }

    fn add_to_stream(&mut self, terms: AddParams, norms: Norms) {
        let params = AddParams {
            stream: self.stream(self.model.scales.residual),
            rows: self.buffers.plan.rows,
            norm: norms.output.map_or(0, |norm| self.weights[norm]),
            size: self.model.hidden_size as u32,
            eps: self.model.rms_norm_eps,
            ..terms
        };
        self.run(self.each_row("add_to_stream"), params);
    }

    /// Leaves the input of an MLP's second product in `gated`.
    fn enter_mlp(&mut self, layer: &Mlp, norms: Norms) {
        let gate = Epilogue::Gate(layer.activation, self.buffers.gated);
        self.multiply(layer.gate_up, self.normed(norms.input), gate);
    }
}

impl Ops for Step<'_> {
    fn embed(&mut self, table: LinearId) {
        let Buffers { plan, slots, .. } = self.buffers;
        let params = EmbedParams {
            stream: self.stream(self.model.scales.embedding),
            rows: plan.rows,
            slots: slots.states,
            tables: plan.tables,
            table: self.weights[table].1.weights,
        };
        self.run(self.each_row("embed"), params);
    }

    fn attention(&mut self, layer: &Attention, norms: Norms) {
        self.project_and_store(layer, self.normed(norms.input));
        self.attend(layer);
        self.leave(layer.output, self.buffers.attended, norms);
    }

    fn delta_net(&mut self, layer: &DeltaNet, norms: Norms) {
        let input = self.normed(norms.input);
        self.multiply(layer.qkv, input, Epilogue::Store(self.buffers.qkv));
        self.multiply(layer.gates, input, Epilogue::Store(self.buffers.gates));
        self.recur(layer);
        self.leave(layer.output, self.buffers.delta.out, norms);
    }

    fn mlp(&mut self, layer: &Mlp, norms: Norms) {
        self.enter_mlp(layer, norms);
        self.leave(layer.down, self.buffers.gated, norms);
    }

    fn experts(&mut self, layer: &Experts, norms: Norms) {
        let mut terms = self.run_routed(layer, self.normed(norms.input));
        if let Some(shared) = layer.experts.get(layer.spec.count) {
            terms.dense = self.buffers.term;
            self.enter_mlp(shared, norms);
            let gated = self.rows_of(self.buffers.gated);
            self.multiply(shared.down, gated, Epilogue::Store(terms.dense));
        }
        self.add_to_stream(terms, norms);
    }

    fn select(&mut self, norm: VectorId, head: LinearId) {
        let Buffers { plan, logits, logit_rows, .. } = self.buffers;
        for first in (0..self.extent.outputs).step_by(*logit_rows) {
            let count = (self.extent.outputs - first).min(*logit_rows);
            let input = Operand {
                entries: plan.output_rows + 4 * first as u64,
                count: count as u32,
                scale: self.model.scales.logits.recip(),
                ..self.normed(Some(norm))
            };
            self.multiply(head, input, Epilogue::Store(*logits));
            self.select_tokens(first, count);
        }
    }
}
