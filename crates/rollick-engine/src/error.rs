//! Why a request has no output.

use rollick_core::RequestError;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum EngineError {
    /// The request was refused before any work.
    #[error(transparent)]
    Request(#[from] RequestError),
    /// Only this request failed.
    #[error("the model's logits are not finite; its weights may hold NaN or have diverged")]
    NonFinite,
    /// Only this request failed.
    #[error("cannot turn tokens into text: {0}")]
    Text(String),
    /// Only this request failed.
    #[error(
        "the results passed 1 GiB; lower n, max_tokens or logprobs, or narrow the sampling mask"
    )]
    TooLarge,
    /// The engine was dropped or has failed, and serves nothing more.
    #[error("the engine has stopped")]
    Stopped,
}

impl From<rollick_text::TextError> for EngineError {
    fn from(error: rollick_text::TextError) -> Self {
        Self::Text(error.to_string())
    }
}
