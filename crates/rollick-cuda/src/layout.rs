//! The structs that the kernels read, field for field. The kernels' sources explain them.

use bytemuck::{Pod, Zeroable};

use crate::CudaError;
use crate::gpu::{Call, DevicePtr, Gpu, Launch};

macro_rules! mirror {
    ($(struct $name:ident { $($($field:ident),+: $type:ty;)+ })+) => {$(
        #[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
        #[repr(C)]
        pub(crate) struct $name { $($(pub $field: $type,)+)+ }
    )+};
}

mirror! {
    struct Row { slot, token: i32; position, table, state, earlier, partials, adapter, step, place: u32; }
    struct Span { first, count: u32; }
    struct Task { first, count, segment: u32; }
    struct RowGroup { expert, first, count: u32; }
    struct LowRank { a, b, fragments, unused: u32; }
    struct LogitRow {
        row, kind, target, top_logprobs, record, record_words, chain, depth: u32;
        allowed, token_ids, token_id_count, wants_entropy: u32;
        scale: f32;
        unused: u32;
    }
    struct Record { status, id: u32; logprob: f32; rank, listed: u32; entropy: f32; }
    struct Slot {
        seed, context: u64;
        min_p_reach: f64;
        position, generated, over, last_token: u32;
        scale, top_p, repetition_penalty, presence_penalty, frequency_penalty, logprobs_scale: f32;
        top_k, min_tokens, max_tokens, flags, arrived, unused: u32;
    }
    struct SlotInit { state: Slot; slot, first_entry, entries, unused: u32; }
    struct Entry { id, marks: u32; bias: f32; }

    struct Stream { hidden, next_norm, weighted, squares: DevicePtr; tiles: u32; scale: f32; }
    struct Operand {
        rows, input, squares, entries, groups: DevicePtr;
        count, inputs, entries_per_row, entries_per_input, size: u32;
        eps, scale: f32;
        tile_rows: u32;
    }
    struct Lora { adapters, reduced: DevicePtr; stride, linear: u32; }
    struct Rope {
        angles, q_norm, k_norm, queries, cache: DevicePtr;
        heads, kv_heads, head_dim, turned, norms_all_heads: u32;
        eps, clip: f32;
        unused: u32;
    }

    struct InitParams { inits, entries, slots, marks, bias: DevicePtr; stride, unused: u32; }
    struct CopyParams { pairs, cache: DevicePtr; blocks, block_vectors: u32; }
    struct EmbedParams { stream: Stream; rows, slots, tables, table: DevicePtr; }
    struct AddParams {
        stream: Stream;
        rows, routed, weights, dense, norm: DevicePtr;
        top_k, size: u32;
        eps: f32;
        unused: u32;
    }
    struct MatmulParams {
        operand: Operand;
        lora: Lora;
        stream: Stream;
        rope: Rope;
        weights, bias, out, partials, arrival_counts: DevicePtr;
        expert_bytes: u64;
        out_stride, mode, slice_stages, blocks_per_tile: u32;
    }
    struct ReduceParams { operand: Operand; lora: Lora; }
    struct RopeParams { rope: Rope; rows, qkv: DevicePtr; qkv_stride, unused: u32; }
    struct AttentionParams {
        rows, tasks, members, tables, queries, cache, gates, partial_sums, partial_masses, out: DevicePtr;
        heads, kv_heads, head_dim, window, gate_stride, out_stride: u32;
        scale: f32;
        unused: u32;
    }
    struct RouteParams {
        rows, logits, weights, counts, entries, groups, arrival_count, routes: DevicePtr;
        row_count, stride, experts, top_k, normalize, routes_stride, tile_rows, group_count: u32;
    }
    struct DeltaParams {
        rows, chunks, tables, cache, qkv, gates, conv, decay_rate, dt_bias, norm, prepared, out: DevicePtr;
        cache_layers, cache_blocks, block_units, first_unit, history_units: u32;
        key_heads, value_heads, key_dim, value_dim, taps, qkv_stride, gate_stride, out_stride: u32;
        eps: f32;
    }
    struct SelectParams {
        outputs, rows, slots, marks, bias, lists, logits, edited, records, progress, pools, arrival_counts: DevicePtr;
        vocab_size, stride, is_first_launch, is_last_launch: u32;
    }
    struct CeilingParams { buffer: DevicePtr; vectors, rounds: u32; }
}

impl LogitRow {
    pub const PICK: u32 = 1;
    pub const SCORE: u32 = 2;
}

impl Record {
    pub const DONE: u32 = 1;
    pub const NOT_FINITE: u32 = 2;
    pub const WORDS: usize = size_of::<Self>() / 4;
}

impl Slot {
    pub const GREEDY: u32 = 1;
    pub const EDITS: u32 = 2;
    pub const RESTRICTED: u32 = 4;
    pub const PROCESSED_LOGPROBS: u32 = 8;
    pub const RETURNS_MASK: u32 = 16;
}

impl Entry {
    pub const IN_PROMPT: u32 = 1 << 31;
    pub const STOPS: u32 = 1 << 30;
    pub const MASKED_EARLY: u32 = 1 << 29;
}

pub(crate) const NONE: u32 = u32::MAX;
pub(crate) const WARP: usize = 32;
/// The width of every product's tile.
pub(crate) const TILE: usize = 128;
/// `block_reduce` has a word for each warp.
pub(crate) const REDUCE_BYTES: usize = WARP * 8;

/// Every row of activations, weights or logits is padded to whole tiles.
pub(crate) fn padded(width: usize) -> usize {
    width.next_multiple_of(TILE)
}

/// The place of a value in a fragment of 16 by 16.
pub(crate) fn fragment_index(output: usize, input: usize) -> usize {
    (output % 8 * 4 + input % 8 / 2) * 8 + output / 8 * 4 + input / 8 * 2 + input % 2
}

impl Launch {
    pub fn new(
        kernel: &'static str,
        grid: [usize; 2],
        threads: usize,
        shared_bytes: usize,
    ) -> Self {
        let grid = grid.map(|blocks| blocks as u32);
        Self { kernel, grid, threads: threads as u32, shared_bytes: shared_bytes as u32 }
    }

    pub fn with(self, params: impl Pod) -> Call {
        Call { launch: self, params: bytemuck::bytes_of(&params).into() }
    }

    pub fn run(&self, gpu: &mut dyn Gpu, params: impl Pod) -> Result<(), CudaError> {
        gpu.launch(self, bytemuck::bytes_of(&params))
    }
}
