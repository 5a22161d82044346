//! A finished request.

use std::fmt;
use std::sync::Arc;

use rollick_core::{FinishReason, StopReason, Token, ValidRequest};
use rollick_text::{TextOptions, TextStream, Tokenizer};

use crate::EngineError;

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RequestOutput {
    pub prompt_token_ids: Arc<[u32]>,
    /// With `prompt_logprobs`, the prompt's tokens from the second on, scored.
    pub prompt_logprobs: Option<Vec<Token>>,
    /// The `n` samples, in order.
    pub completions: Vec<Completion>,
    /// Prompt tokens that the first sample found in the prefix cache.
    pub cached_tokens: usize,
    pub(crate) decoding: Option<Decoding>,
}

/// One sample.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Completion {
    /// With this seed and `n` = 1, the same request gives this sample again.
    pub seed: u64,
    /// The token that stopped the sample is kept.
    pub tokens: Vec<Token>,
    pub finish_reason: FinishReason,
    pub stop_reason: Option<StopReason>,
}

impl Completion {
    pub fn token_ids(&self) -> Vec<u32> {
        self.tokens.iter().map(|token| token.id).collect()
    }

    pub fn logprobs(&self) -> Vec<f32> {
        self.tokens.iter().map(|token| token.logprob).collect()
    }
}

impl RequestOutput {
    /// The text of one of its completions, cut at a stop string. `None` without a tokenizer.
    pub fn text(&self, completion: &Completion) -> Result<Option<String>, EngineError> {
        let Some(decoding) = &self.decoding else { return Ok(None) };
        let mut stream = decoding.stream(&self.prompt_token_ids);
        for token in &completion.tokens {
            stream.push(token.id)?;
        }
        Ok(Some(stream.finish()?))
    }
}

/// How a request's tokens become text.
#[derive(Clone)]
pub(crate) struct Decoding {
    tokenizer: Arc<Tokenizer>,
    options: Arc<TextOptions>,
}

impl Decoding {
    pub fn new(tokenizer: Arc<Tokenizer>, request: &ValidRequest) -> Self {
        let options = TextOptions {
            stop: request.stop.clone(),
            min_tokens: request.selection.min_tokens as usize,
            ..TextOptions::default()
        };
        Self { tokenizer, options: Arc::new(options) }
    }

    pub fn has_stop_strings(&self) -> bool {
        !self.options.stop.is_empty()
    }

    pub fn stream(&self, prompt: &[u32]) -> TextStream {
        TextStream::new(self.tokenizer.clone(), prompt, self.options.clone())
    }
}

impl fmt::Debug for Decoding {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Decoding").finish_non_exhaustive()
    }
}
