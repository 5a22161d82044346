//! The structs that the kernels read, field for field. The kernels' sources explain them.

use bytemuck::{Pod, Zeroable};

use crate::CudaError;
use crate::gpu::{DevicePtr, Gpu, Launch};

macro_rules! mirror {
    ($(struct $name:ident { $($($field:ident),+: $type:ty;)+ })+) => {$(
        #[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
        #[repr(C)]
        pub(crate) struct $name { $($(pub $field: $type,)+)+ }
    )+};
}

mirror! {
    struct Row { slot, token: i32; position, table, live: u32; }
    struct QueryTile { first, count: u32; }
    struct Output { row, kind, target, top_logprobs, record, record_words: u32; }
    struct Record { status, id: u32; logprob: f32; rank, listed: u32; }
    struct Slot {
        seed, context: u64;
        min_p_reach: f64;
        position, generated, over, last_token: u32;
        scale, top_p, repetition_penalty, presence_penalty, frequency_penalty, logprobs_scale: f32;
        top_k, min_tokens, max_tokens, flags: u32;
    }
    struct SlotInit { state: Slot; slot, first_entry, entries, unused: u32; }
    struct Entry { id, marks: u32; bias: f32; }

    struct InitParams { inits, entries, slots, marks, bias: DevicePtr; stride, unused: u32; }
    struct CopyParams { pairs, cache: DevicePtr; blocks, block_vectors: u32; }
    struct EmbedParams { rows, slots, table, hidden: DevicePtr; width, unused: u32; }
    struct NormParams {
        hidden, weight, gather, normed: DevicePtr;
        width, size: u32;
        eps: f32;
        unused: u32;
    }
    struct MatmulParams { weights, bias, input, out: DevicePtr; rows, inputs, out_stride, mode: u32; }
    struct RopeParams {
        rows, tables, qkv, angles, q_norm, k_norm, queries, cache: DevicePtr;
        heads, kv_heads, qkv_stride: u32;
        eps: f32;
    }
    struct AttentionParams {
        rows, tiles, tables, queries, cache, out: DevicePtr;
        group, window, out_stride: u32;
        scale: f32;
    }
    struct SelectParams {
        outputs, rows, slots, marks, bias, logits, edited, records: DevicePtr;
        vocab_size, stride: u32;
    }
    struct CeilingParams { buffer: DevicePtr; vectors, rounds: u32; }
}

impl Output {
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

/// Every row of activations, weights or logits is padded to whole tiles of the largest product.
pub(crate) fn padded(width: usize) -> usize {
    width.next_multiple_of(128)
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

    pub fn run(&self, gpu: &mut dyn Gpu, params: impl Pod) -> Result<(), CudaError> {
        gpu.launch(self, bytemuck::bytes_of(&params))
    }
}
