//! The back end's settings, the sizes that follow from them, and the models that it takes.

use std::iter::successors;

use rollick_core::setting::DEVICE;
use rollick_model::ModelConfig;

use crate::CudaError;
use crate::kv_cache::StateLayout;
use crate::layout::WARP;
use crate::step::MAX_VOCAB_SIZE;

/// Up to this many rows, a step's time is that of reading the weights, so drafts ride along.
const MAX_DRAFTED_ROWS: usize = 64;

#[derive(Clone, Copy, Debug)]
pub enum KvSize {
    /// What the running samples could fill, within nine tenths of the GPU and what is free.
    Default,
    /// What this share of the GPU's total leaves after the weights and buffers.
    Utilization(f64),
    Blocks(usize),
}

#[derive(Clone, Copy, Debug)]
pub struct CudaConfig {
    pub max_num_seqs: usize,
    pub max_model_len: usize,
    /// The most rows in a plan.
    pub max_rows: usize,
    pub kv_size: KvSize,
    pub decode_steps: usize,
    pub graphs: bool,
    /// For packing the weights.
    pub threads: usize,
    pub record_routes: bool,
    /// `None` if plans have no adapters.
    pub max_lora_rank: Option<usize>,
    /// Lookup drafts after a match of so many tokens. `None` drafts nothing.
    pub min_draft_match: Option<usize>,
}

impl CudaConfig {
    /// The most sequences in a plan.
    pub(crate) fn max_batch(&self) -> usize {
        self.max_num_seqs.min(self.max_rows)
    }

    /// The most rows in a step that checks drafts.
    pub(crate) fn max_drafted_rows(&self) -> usize {
        let most = MAX_DRAFTED_ROWS.min(self.max_rows).min(self.max_batch() * self.decode_steps);
        self.min_draft_match.map_or(0, |_| most)
    }

    /// The most rows in a step in which every row picks a token.
    pub(crate) fn max_decode_rows(&self) -> usize {
        self.max_batch().max(self.max_drafted_rows())
    }

    /// The numbers of rows that have a graph. Past 64, padding adds under a quarter to a batch.
    pub(crate) fn buckets(&self) -> impl Iterator<Item = usize> {
        let most = self.max_decode_rows();
        let next =
            |rows: usize| rows + if rows < 16 { rows } else { (1 << rows.ilog2()).max(64) / 4 };
        successors(Some(1), move |&rows| (rows < most).then(|| next(rows).min(most)))
    }

    /// The expert ids that are recorded for each row.
    pub(crate) fn routes_per_row(&self, model: &ModelConfig) -> usize {
        let top_k = model.routed_layers().next().map_or(0, |spec| spec.top_k);
        usize::from(self.record_routes) * model.num_layers() * top_k
    }
}

/// Refuses the sizes for which there is no kernel.
pub(crate) fn check_model(model: &ModelConfig) -> Result<(), CudaError> {
    let refuse = |what: String, limit: String| {
        Err(CudaError::Unusable(format!(
            "{what} is not supported on a GPU, only {limit}; use {DEVICE} cpu"
        )))
    };
    if ![64, 96, 128, 256].contains(&model.head_dim) {
        return refuse(format!("head_dim {}", model.head_dim), "64, 96, 128 and 256 are".into());
    }
    if model.attention_layers().next().is_none() {
        return refuse("a model with no attention layer".into(), "one with some is".into());
    }
    let limits = [
        ("vocab_size", Some(model.vocab_size), MAX_VOCAB_SIZE),
        ("num_experts_per_tok", model.routed_layers().map(|spec| spec.top_k).max(), WARP),
        (
            "linear_key_head_dim",
            model.delta_net_layers().map(|spec| spec.key_dim).max(),
            StateLayout::KEY_DIM,
        ),
    ];
    for (name, size, most) in limits {
        if let Some(size) = size.filter(|&size| size > most) {
            return refuse(format!("{name} {size}"), format!("up to {most} is"));
        }
    }
    Ok(())
}
