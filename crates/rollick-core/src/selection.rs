//! Parameters in the normal form that a back end takes.

use std::sync::Arc;

use crate::{Guide, LogprobsMode, Score};

/// What to return of a distribution, beside the logprob of the token at its position.
#[derive(Clone, Debug, Default)]
pub struct Report {
    pub top_logprobs: u32,
    pub entropy: bool,
    /// An id past the vocabulary is padding, and gets negative infinity.
    pub token_ids: Arc<[u32]>,
}

/// How a prompt is scored.
#[derive(Debug)]
pub struct Scoring {
    /// The first position whose logits are needed.
    pub start: usize,
    pub temperature: f32,
    pub report: Report,
    /// Empty, or the report's ids for each position from `start` on.
    pub token_ids: Vec<Arc<[u32]>>,
}

impl Scoring {
    /// For the logits at `position`, which are in `row` of a plan.
    pub(crate) fn score(&self, prompt: &[u32], position: usize, row: usize) -> Score {
        let token_ids = self.token_ids.get(position - self.start).cloned().unwrap_or_default();
        let report = Report { token_ids, ..self.report };
        Score { row, target: prompt[position + 1], scale: scale(self.temperature), report }
    }
}

fn scale(temperature: f32) -> f32 {
    temperature.recip().min(f32::MAX)
}

/// Everything that picks a token and ends a sample by id. The samples of a request share it.
#[derive(Clone, Debug)]
pub struct Selection {
    /// Zero is argmax.
    pub temperature: f32,
    /// Zero, or less than the vocabulary.
    pub top_k: u32,
    pub top_p: f32,
    pub min_p: f32,
    pub repetition_penalty: f32,
    pub presence_penalty: f32,
    pub frequency_penalty: f32,
    /// Ascending by id, like the other lists.
    pub logit_bias: Vec<(u32, f32)>,
    /// Empty allows every id.
    pub allowed_ids: Vec<u32>,
    /// Masked until `min_tokens` tokens exist.
    pub early_masked_ids: Vec<u32>,
    pub stop_ids: Vec<u32>,
    pub min_tokens: u32,
    /// Already cut to the context.
    pub max_tokens: u32,
    pub report: Report,
    pub logprobs_mode: LogprobsMode,
    pub return_mask: bool,
    /// As it stands at the end of the prompt. The engine adds it, since it needs a tokenizer.
    pub guide: Option<Box<dyn Guide>>,
}

impl Selection {
    /// What the logits are multiplied by when sampling.
    pub fn scale(&self) -> f32 {
        scale(self.temperature)
    }

    /// What the unedited logits are multiplied by for the logprobs. `None` if those are processed.
    pub fn logprobs_scale(&self) -> Option<f32> {
        match self.logprobs_mode {
            LogprobsMode::Processed => None,
            LogprobsMode::Scaled if self.temperature > 0.0 => Some(self.scale()),
            LogprobsMode::Scaled | LogprobsMode::Raw => Some(1.0),
        }
    }

    /// Min-p keeps the logits that are at least the largest plus this.
    pub fn min_p_reach(&self) -> f64 {
        libm::log(self.min_p.into()) * f64::from(self.temperature)
    }

    pub fn has_penalties(&self) -> bool {
        self.repetition_penalty != 1.0
            || self.presence_penalty != 0.0
            || self.frequency_penalty != 0.0
    }

    pub fn stops_at(&self, id: u32) -> bool {
        self.stop_ids.binary_search(&id).is_ok()
    }
}
