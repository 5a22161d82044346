//! The engine's settings, for messages that name them.

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};

static AS_KEYWORDS: AtomicBool = AtomicBool::new(false);

/// It is displayed as the user would write it: `--max-loras`, or in Python `max_loras`.
#[derive(Clone, Copy, Debug)]
pub struct Setting(&'static str);

/// For the whole process, since messages are also made on the engine's threads.
pub fn spell_as_keywords() {
    AS_KEYWORDS.store(true, Ordering::Relaxed);
}

impl fmt::Display for Setting {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match AS_KEYWORDS.load(Ordering::Relaxed) {
            true => f.write_str(self.0),
            false => write!(f, "--{}", self.0.replace('_', "-")),
        }
    }
}

pub const DECODE_STEPS: Setting = Setting("decode_steps");
pub const DEVICE: Setting = Setting("device");
pub const ENABLE_LORA: Setting = Setting("enable_lora");
pub const ENABLE_RETURN_ROUTED_EXPERTS: Setting = Setting("enable_return_routed_experts");
pub const GPU_MEMORY_UTILIZATION: Setting = Setting("gpu_memory_utilization");
pub const KV_CACHE_TOKENS: Setting = Setting("kv_cache_tokens");
pub const MAX_LORA_RANK: Setting = Setting("max_lora_rank");
pub const MAX_LORAS: Setting = Setting("max_loras");
pub const MAX_MODEL_LEN: Setting = Setting("max_model_len");
pub const MAX_NUM_BATCHED_TOKENS: Setting = Setting("max_num_batched_tokens");
pub const MAX_NUM_SEQS: Setting = Setting("max_num_seqs");
pub const NO_GRAPHS: Setting = Setting("no_graphs");
pub const PRECISION: Setting = Setting("precision");
pub const REVISION: Setting = Setting("revision");
pub const SPECULATION: Setting = Setting("speculation");
pub const THREADS: Setting = Setting("threads");
