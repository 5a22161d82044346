//! What a request gives, whole or in parts.

use std::sync::Arc;

use rollick_core::{Finish, FinishReason, StopReason, Token, TokenDetails};

use crate::transcript::Decoding;
use crate::{Charge, EngineError, HeldKv};

/// The samples of one prompt.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RequestOutput {
    pub prompt_token_ids: Arc<[u32]>,
    /// With `prompt_logprobs`, the prompt's tokens after the first `1 + prompt_logprob_start`, scored.
    pub prompt_logprobs: Option<Vec<Token>>,
    /// One for each of those, with `return_entropy` or `prompt_logprob_token_ids`. Otherwise empty.
    pub prompt_details: Vec<TokenDetails>,
    /// The `n` samples, in order.
    pub completions: Vec<Completion>,
    /// Prompt tokens that the first sample found in the prefix cache.
    pub cached_tokens: usize,
    /// See [`Handoff::new`](crate::Handoff::new).
    #[doc(hidden)]
    pub kv: Option<Arc<HeldKv>>,
    pub(crate) decoding: Option<Decoding>,
    #[expect(dead_code, reason = "it is kept until the output is dropped")]
    pub(crate) charge: Option<Arc<Charge>>,
}

/// One sample.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Completion {
    /// With this seed and `n` = 1, the same request gives this sample again.
    pub seed: u64,
    /// The token that stopped the sample is kept.
    pub tokens: Vec<Token>,
    /// One for each token, with `return_entropy`, `logprob_token_ids` or `thinking_token_budget`.
    /// Otherwise empty.
    pub details: Vec<TokenDetails>,
    pub finish_reason: FinishReason,
    pub stop_reason: Option<StopReason>,
    /// Which weights gave which of the tokens, in order.
    pub weight_versions: Vec<WeightSpan>,
    /// If the engine records them, and the sample was not aborted before its first token.
    pub routed_experts: Option<RoutedExperts>,
}

/// The sizes of a mixture's routing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Routing {
    /// All of the model's layers, dense ones too.
    pub layers: usize,
    pub top_k: usize,
    pub num_experts: usize,
}

/// The experts that a sample's tokens passed through, for a trainer to use again.
///
/// There is a row for each token of prompt and output from `start` on, but for the last, which the
/// model never took as input.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RoutedExperts {
    pub routing: Routing,
    /// The request's `routed_experts_prompt_start`.
    pub start: usize,
    /// Row-major in [`RoutedExperts::shape`], a layer's best expert first. A dense layer has zeros.
    pub ids: Vec<u16>,
}

impl RoutedExperts {
    /// Tokens, layers, and experts for each.
    pub fn shape(&self) -> [usize; 3] {
        let Routing { layers, top_k, .. } = self.routing;
        [self.ids.len() / (layers * top_k), layers, top_k]
    }

    /// Whether every id of the model fits in one byte.
    pub fn is_narrow(&self) -> bool {
        self.routing.num_experts <= 256
    }

    /// The ids as u8 if [`RoutedExperts::is_narrow`], and otherwise as little-endian u16.
    pub fn to_bytes(&self) -> Vec<u8> {
        match self.is_narrow() {
            true => self.ids.iter().map(|&id| id as u8).collect(),
            false => self.ids.iter().flat_map(|id| id.to_le_bytes()).collect(),
        }
    }
}

/// Tokens `start..end` of a sample came from the weights with this label.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct WeightSpan {
    pub version: Arc<str>,
    pub start: usize,
    pub end: usize,
}

impl Completion {
    pub fn finish(&self) -> Finish {
        Finish { reason: self.finish_reason, stop_reason: self.stop_reason.clone() }
    }

    pub fn token_ids(&self) -> Vec<u32> {
        self.tokens.iter().map(|token| token.id).collect()
    }

    /// One for each token, in the request's `logprobs_mode`.
    pub fn logprobs(&self) -> Vec<f32> {
        self.tokens.iter().map(|token| token.logprob).collect()
    }
}

impl RequestOutput {
    /// The text of one of its completions, without what stopped it. `None` without a tokenizer.
    pub fn text(&self, completion: &Completion) -> Result<Option<String>, EngineError> {
        let (tokens, finish) = (&completion.tokens, completion.finish());
        self.decoding
            .as_ref()
            .map(|decoding| decoding.advance(&mut None, tokens, Some(&finish)))
            .transpose()
    }
}

/// A part of a streamed request.
#[derive(Clone, Debug)]
pub enum Event {
    Delta(Delta),
    /// Comes last. Its completions hold no tokens or experts, since the deltas did.
    Done(RequestOutput),
}

/// What one sample has gained.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Delta {
    /// Which of the request's samples.
    pub index: usize,
    pub seed: u64,
    pub tokens: Vec<Token>,
    /// As [`Completion::details`].
    pub details: Vec<TokenDetails>,
    /// Never part of a character, nor what may become a stop string. `None` without a tokenizer.
    pub text: Option<String>,
    /// Set on the sample's last delta.
    pub finish: Option<Finish>,
    /// Of the whole sample, on its last delta.
    pub weight_versions: Vec<WeightSpan>,
    /// Likewise.
    pub routed_experts: Option<RoutedExperts>,
    /// Prompt tokens that the sample found in the prefix cache, on its last delta.
    pub cached_tokens: usize,
    /// Until it is read.
    pub(crate) charge: Option<Arc<Charge>>,
}
