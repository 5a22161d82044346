//! The selector's launches. kernels/select.cu explains its passes.

use super::Step;
use crate::gpu::Launch;
use crate::layout::{LogitRow, REDUCE_BYTES, SelectParams, padded};

const MAX_THREADS: usize = 512;
/// The draw gives each thread of a block at most as many vectors as there are threads.
pub(crate) const MAX_VOCAB_SIZE: usize = 4 * MAX_THREADS * MAX_THREADS;
/// The bins of one row.
pub(crate) const POOL_BYTES: usize = 2048 * 8;
/// The size of `Progress`.
pub(crate) const PROGRESS_BYTES: usize = 48;
/// The size of `SearchScratch`.
const SEARCH_BYTES: usize = REDUCE_BYTES + 16 + POOL_BYTES;
/// Fewer blocks for a row would not pay for the launches.
const MIN_PARTS: usize = 4;
/// As many as top-p or top-k has passes.
const SHARED_LAUNCHES: usize = 6;

impl Step<'_> {
    /// For `count` outputs from `first` on, whose logits are ready.
    pub(super) fn select_tokens(&mut self, first: usize, count: usize) {
        let (buffers, vocab_size) = (self.buffers, self.model.vocab_size);
        // It sets the order in which a draw lays tokens end to end, so it follows the model alone.
        let threads = (vocab_size / 32).next_power_of_two().clamp(64, MAX_THREADS);
        let (parts, launches) =
            match (self.multiprocessors / count).min(vocab_size.div_ceil(4 * threads)) {
                parts @ MIN_PARTS.. => (parts, SHARED_LAUNCHES),
                _ => (1, 1),
            };
        for index in 0..launches {
            let params = SelectParams {
                outputs: buffers.plan.outputs + (first * size_of::<LogitRow>()) as u64,
                rows: buffers.plan.rows,
                slots: buffers.slots.states,
                marks: buffers.slots.marks,
                bias: buffers.slots.bias,
                lists: buffers.plan.lists,
                logits: buffers.logits,
                edited: buffers.edited_logits,
                records: buffers.records,
                progress: buffers.progress,
                pools: buffers.pools,
                arrival_counts: buffers.arrival_counts,
                vocab_size: vocab_size as u32,
                stride: padded(vocab_size) as u32,
                is_first_launch: (index == 0).into(),
                is_last_launch: (index + 1 == launches).into(),
            };
            self.run(Launch::new("select_tokens", [count, parts], threads, SEARCH_BYTES), params);
        }
    }
}
