//! Counts that show idle multiprocessors and repeated reads with no GPU. They are not speeds.
//! `make gpu-counts` prints them.

mod dry_run;
mod fetches;
mod launches;

use crate::{CudaConfig, KvSize};

pub(crate) fn config(max_num_seqs: usize, max_model_len: usize) -> CudaConfig {
    CudaConfig {
        max_num_seqs,
        max_model_len,
        max_rows: 4096,
        kv_size: KvSize::Default,
        decode_steps: 1,
        graphs: true,
        threads: 1,
        record_routes: false,
        max_lora_rank: None,
        min_draft_match: None,
    }
}
