//! The engine's errors.

use rollick_core::{ExecutorError, RequestError, SampleError};
use rollick_model::WeightError;

/// Why a request has no output, or an operation did not happen.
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
    #[error("a sample cannot go on: {0}")]
    DeadEnd(String),
    /// Only this request failed.
    #[error("cannot turn tokens into text: {0}")]
    Text(String),
    /// Only this request failed.
    #[error(
        "the results passed 1 GiB; lower n, max_tokens or logprobs, narrow the sampling mask, or raise routed_experts_prompt_start"
    )]
    TooLarge,
    /// Only this request failed. It may fit later.
    #[error("unread results fill the memory that --max-result-mib allows; try again later")]
    Crowded,
    /// Only this request failed.
    #[error("the prompt's KV did not come from the prefiller: {0}")]
    Transfer(String),
    /// The update was refused, and nothing changed.
    #[error(transparent)]
    Weights(#[from] WeightError),
    /// The update did not happen, and nothing changed.
    #[error("cannot take the tensors on the GPU: {0}")]
    DeviceUpdate(String),
    #[error("the engine is paused; resume it first")]
    Paused,
    #[error("the engine is asleep; wake it up first")]
    Asleep,
    /// With the name of one tensor that it lacks.
    #[error("a level 2 sleep dropped the weights, and no update has brought back {0}")]
    NoWeights(String),
    #[error("a resume or another pause came before this one had taken effect")]
    CalledOff,
    /// It is still asleep, and may be woken later.
    #[error("cannot wake up: {0}")]
    Wake(String),
    /// The engine was dropped or has failed, and serves nothing more.
    #[error("the engine has stopped")]
    Stopped,
}

impl EngineError {
    pub(crate) fn device_update(cause: ExecutorError) -> Self {
        Self::DeviceUpdate(cause.to_string())
    }
}

impl From<rollick_text::TextError> for EngineError {
    fn from(error: rollick_text::TextError) -> Self {
        Self::Text(error.to_string())
    }
}

impl From<SampleError> for EngineError {
    fn from(error: SampleError) -> Self {
        match error {
            SampleError::NonFinite => Self::NonFinite,
            SampleError::DeadEnd(cause) => Self::DeadEnd(cause),
        }
    }
}
