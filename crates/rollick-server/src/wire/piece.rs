//! What every route makes its replies from.

use rollick_core::{Finish, Token, TokenDetails};
use rollick_engine::{RoutedExperts, WeightSpan};

/// All of a choice, or in a stream what it has gained.
#[derive(Default)]
pub(crate) struct Piece<'a> {
    /// Prompt-major: sample `j` of prompt `i` is `i * n + j`.
    pub index: usize,
    pub seed: u64,
    /// Set on the choice's first piece.
    pub prompt: Option<&'a [u32]>,
    pub prompt_logprobs: Option<&'a [Token]>,
    pub prompt_details: &'a [TokenDetails],
    pub tokens: Vec<Token>,
    pub details: Vec<TokenDetails>,
    pub text: String,
    pub finish: Option<Finish>,
    /// Of the whole choice, with its `finish`.
    pub weight_versions: Vec<WeightSpan>,
    /// Likewise, if the engine records them.
    pub routed_experts: Option<RoutedExperts>,
    /// Prompt tokens that were in the prefix cache, with its `finish`.
    pub cached_tokens: usize,
}
