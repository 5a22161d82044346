//! What sampling returns.

use serde::{Deserialize, Serialize};

/// One of the likeliest tokens at a position.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Logprob {
    pub id: u32,
    pub logprob: f32,
}

/// A generated or scored token.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Token {
    pub id: u32,
    /// Natural logarithm. Always finite.
    pub logprob: f32,
    /// How many tokens, this one included, are at least as likely.
    pub rank: u32,
    /// The likeliest tokens, best first and the lowest id first in a tie. Tokens that could not be
    /// drawn are left out, so it may be shorter than was asked for.
    pub top: Vec<Logprob>,
    /// The ids that the token was drawn among, ascending. Empty unless it was asked for.
    pub mask: Vec<u32>,
}

/// What a request may ask of each position, beside its [`Token`].
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct TokenDetails {
    /// With `return_entropy`: in nats, of the distribution that the logprobs describe.
    pub entropy: Option<f32>,
    /// Those of the chosen ids, in their order. An id that could not be drawn has negative infinity.
    pub token_id_logprobs: Vec<f32>,
    /// `thinking_token_budget` left no other token.
    pub forced: bool,
}

/// What a selector gives for one row.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Selected {
    pub token: Token,
    pub details: TokenDetails,
}

impl Selected {
    pub fn new(token: Token, entropy: Option<f32>, token_id_logprobs: Vec<f32>) -> Self {
        Self { token, details: TokenDetails { entropy, token_id_logprobs, forced: false } }
    }
}

impl From<Token> for Selected {
    fn from(token: Token) -> Self {
        Self { token, details: TokenDetails::default() }
    }
}

/// Why a sample ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum FinishReason {
    /// An EOS id, a stop id or a stop string.
    Stop,
    /// `max_tokens`, or the end of the context.
    Length,
    Abort,
}

impl FinishReason {
    /// As files and the wire spell it.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Stop => "stop",
            Self::Length => "length",
            Self::Abort => "abort",
        }
    }
}

/// What stopped a sample, unless it was the model's first EOS id.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum StopReason {
    Token(u32),
    Text(String),
}

/// How a sample ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Finish {
    pub reason: FinishReason,
    pub stop_reason: Option<StopReason>,
}

impl From<FinishReason> for Finish {
    fn from(reason: FinishReason) -> Self {
        Self { reason, stop_reason: None }
    }
}
