//! What a reply has of each position beside its logprob: entropy, chosen ids and forced tokens.

use std::iter::{repeat_n, zip};

use rollick_core::{SamplingParams, Token, TokenDetails};
use serde::Serialize;
use utoipa::ToSchema;

use crate::error::ApiError;
use crate::wire::fields::Fields;
use crate::wire::logprobs::{PromptLogprobs, Ranked, Spelling, ranked};
use crate::wire::npy;
use crate::wire::piece::Piece;

/// Which of them a request asked for.
pub(crate) struct Wanted {
    entropy: bool,
    forced: bool,
    token_ids: Vec<u32>,
    prompt_token_ids: bool,
    /// The tokens at the prompt's start that have no score.
    pub unscored: usize,
}

/// One entry for each of the choice's tokens.
#[derive(Serialize, ToSchema)]
pub(crate) struct ChoiceDetails {
    /// With `return_entropy`, in nats.
    #[serde(skip_serializing_if = "Option::is_none")]
    entropy: Option<Vec<f32>>,
    /// With `thinking_token_budget`, whether the budget forced the token.
    #[serde(skip_serializing_if = "Option::is_none")]
    forced: Option<Vec<bool>>,
}

#[derive(Default, Serialize, ToSchema)]
pub(crate) struct PromptScores {
    #[schema(value_type = Option<Vec<Value>>)]
    prompt_logprobs: Option<PromptLogprobs>,
    /// With `return_entropy`, in step with `prompt_logprobs`.
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_entropy: Option<Vec<Option<f32>>>,
    /// With `prompt_logprob_token_ids`, a `.npy` file in base64, of float32 in their shape.
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_token_id_logprobs: Option<String>,
}

impl Wanted {
    /// As in vLLM, chosen ids take the place of the likeliest, which the route counts in `top_field`.
    pub fn new(params: &mut SamplingParams, top_field: &str, fields: &mut Fields) -> Self {
        let token_ids = params.logprob_token_ids.clone();
        if !token_ids.is_empty()
            && params
                .logprobs
                .replace(0)
                .is_some_and(|top| ![0, token_ids.len()].contains(&(top as usize)))
        {
            fields.ignore(top_field.into());
        }
        Self {
            entropy: params.return_entropy,
            forced: params.thinking_token_budget.is_some(),
            token_ids,
            prompt_token_ids: params.prompt_logprob_token_ids.is_some(),
            unscored: 1 + params.prompt_logprob_start as usize,
        }
    }

    pub fn lists_chosen_ids(&self) -> bool {
        !self.token_ids.is_empty()
    }

    /// For each of the piece's tokens: itself, and then the chosen ids or the likeliest.
    pub fn entries(&self, piece: &Piece) -> impl Iterator<Item = Vec<Ranked>> {
        let details = piece.details.iter().map(Some).chain(std::iter::repeat(None));
        zip(&piece.tokens, details).map(|(token, details): (&Token, Option<&TokenDetails>)| {
            let chosen =
                zip(&self.token_ids, details.into_iter().flat_map(|own| &own.token_id_logprobs));
            let others = chosen.filter(|&(&id, _)| id != token.id);
            ranked(token)
                .chain(others.map(|(&id, &logprob)| Ranked::new(id, logprob, None)))
                .collect()
        })
    }

    pub fn of_choice(&self, piece: &Piece) -> ChoiceDetails {
        let details = || piece.details.iter();
        ChoiceDetails {
            entropy: self.entropy.then(|| details().flat_map(|own| own.entropy).collect()),
            forced: self.forced.then(|| details().map(|own| own.forced).collect()),
        }
    }

    pub fn of_prompt(&self, piece: &Piece, spelling: &Spelling) -> Result<PromptScores, ApiError> {
        let Some(scored) = piece.prompt_logprobs else { return Ok(PromptScores::default()) };
        let details = || piece.prompt_details.iter();
        let entropy = || repeat_n(None, self.unscored).chain(details().map(|own| own.entropy));
        let rows = || Vec::from_iter(details().map(|own| &own.token_id_logprobs[..]));
        Ok(PromptScores {
            prompt_logprobs: Some(spelling.prompt_logprobs(self.unscored, scored)?),
            prompt_entropy: self.entropy.then(|| entropy().collect()),
            prompt_token_id_logprobs: self.prompt_token_ids.then(|| npy::of_logprobs(&rows())),
        })
    }
}
