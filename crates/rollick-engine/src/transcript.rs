//! From a sample's tokens to its text.

use std::fmt;
use std::sync::Arc;

use rollick_core::{Finish, FinishReason, StopReason, Token, ValidRequest};
use rollick_text::{TextOptions, TextStream, Tokenizer};

use crate::EngineError;

/// How a request's tokens become text. Whole replies and streams both go through it.
#[derive(Clone)]
pub(crate) struct Decoding {
    tokenizer: Arc<Tokenizer>,
    options: Arc<TextOptions>,
    prompt: Arc<[u32]>,
}

impl Decoding {
    pub fn new(tokenizer: Arc<Tokenizer>, request: &ValidRequest) -> Self {
        let options = TextOptions {
            stop: request.stop.clone(),
            min_tokens: request.selection.min_tokens as usize,
            skip_special_tokens: request.skip_special_tokens,
            include_stop_str_in_output: request.include_stop_str_in_output,
        };
        Self { tokenizer, options: Arc::new(options), prompt: request.prompt.clone() }
    }

    pub fn has_stop_strings(&self) -> bool {
        !self.options.stop.is_empty()
    }

    pub fn stream(&self) -> TextStream {
        TextStream::new(self.tokenizer.clone(), &self.prompt, self.options.clone())
    }

    /// The text that `tokens` settle. `stream` starts as `None`, and is that again after `finish`.
    pub fn advance(
        &self,
        stream: &mut Option<TextStream>,
        tokens: &[Token],
        finish: Option<&Finish>,
    ) -> Result<String, EngineError> {
        let stopped_by_id = finish.is_some_and(|finish| {
            finish.reason == FinishReason::Stop
                && !matches!(finish.stop_reason, Some(StopReason::Text(_)))
        });
        let hidden = usize::from(stopped_by_id && !self.options.include_stop_str_in_output);
        let mut text = stream.take().unwrap_or_else(|| self.stream());
        for token in &tokens[..tokens.len().saturating_sub(hidden)] {
            text.push(token.id)?;
        }
        Ok(if finish.is_some() { text.finish() } else { stream.insert(text).take() })
    }
}

impl fmt::Debug for Decoding {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Decoding").finish_non_exhaustive()
    }
}
