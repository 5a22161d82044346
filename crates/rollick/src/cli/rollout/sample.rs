//! The part of a line that the engine gives.

use std::iter;

use crate::{Completion, RequestOutput, RoutedExperts, Token, TokenDetails};
use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};

use super::Params;

#[derive(Serialize, Deserialize)]
pub struct Sample {
    pub token_ids: Vec<u32>,
    pub logprobs: Vec<f32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub top_logprobs: Option<Vec<Vec<Logprob>>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sampling_mask: Option<Vec<Vec<u32>>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub entropy: Option<Vec<f32>>,
    /// Null for an id that could not be drawn.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub token_id_logprobs: Option<Vec<Vec<Option<f32>>>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub forced: Option<Vec<bool>>,
    /// In step with the prompt's tokens, like the next three. Those that were not scored have none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prompt_logprobs: Option<Vec<Option<f32>>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prompt_top_logprobs: Option<Vec<Vec<Logprob>>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prompt_entropy: Option<Vec<Option<f32>>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prompt_token_id_logprobs: Option<Vec<Vec<Option<f32>>>>,
    /// By token, layer and rank, from the prompt's token `routed_experts_prompt_start` on.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub routed_experts: Option<Vec<Vec<Vec<u16>>>>,
    /// `None` if the model has no tokenizer.
    pub text: Option<String>,
    pub finish_reason: FinishReason,
    pub stop_reason: Option<StopReason>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Logprob {
    pub id: u32,
    pub logprob: f32,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum FinishReason {
    Stop,
    Length,
    /// Only Python saves such a sample.
    Abort,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged, expecting = "expected a token id, a stop string or null")]
pub enum StopReason {
    Token(u32),
    Text(String),
}

impl Sample {
    pub fn new(output: &RequestOutput, completion: &Completion, params: &Params) -> Result<Self> {
        let tokens = || completion.tokens.iter();
        let prompt = || output.prompt_logprobs.iter().flatten();
        let lists_some = |k: Option<u32>| k.is_some_and(|k| k > 0);
        let (details, prompt_details) =
            (|| completion.details.iter(), || output.prompt_details.iter());
        Ok(Self {
            entropy: (params.return_entropy)
                .then(|| details().flat_map(|own| own.entropy).collect()),
            token_id_logprobs: (!params.logprob_token_ids.is_empty())
                .then(|| details().map(chosen).collect()),
            forced: (params.thinking_token_budget)
                .map(|_| details().map(|own| own.forced).collect()),
            prompt_entropy: (params.return_entropy && params.prompt_logprobs.is_some())
                .then(|| in_step(params, prompt_details().map(|own| own.entropy))),
            prompt_token_id_logprobs: (params.prompt_logprob_token_ids.is_some())
                .then(|| in_step(params, prompt_details().map(chosen))),
            token_ids: completion.token_ids(),
            logprobs: completion.logprobs(),
            top_logprobs: lists_some(params.logprobs).then(|| tokens().map(top).collect()),
            sampling_mask: (params.return_sampling_mask)
                .then(|| tokens().map(|token| token.mask.clone()).collect()),
            prompt_logprobs: (params.prompt_logprobs)
                .map(|_| in_step(params, prompt().map(|t| Some(t.logprob)))),
            prompt_top_logprobs: lists_some(params.prompt_logprobs)
                .then(|| in_step(params, prompt().map(top))),
            routed_experts: (params.enable_return_routed_experts)
                .then(|| completion.routed_experts.iter().flat_map(rows).collect()),
            text: output.text(completion)?,
            finish_reason: match completion.finish_reason {
                crate::FinishReason::Stop => FinishReason::Stop,
                crate::FinishReason::Length => FinishReason::Length,
                other => bail!("the engine ended the sample early ({other:?})"),
            },
            stop_reason: completion.stop_reason.clone().map(|reason| match reason {
                crate::StopReason::Token(id) => StopReason::Token(id),
                crate::StopReason::Text(text) => StopReason::Text(text),
            }),
        })
    }
}

fn rows(experts: &RoutedExperts) -> impl Iterator<Item = Vec<Vec<u16>>> {
    let [_, layers, top_k] = experts.shape();
    experts.ids.chunks(layers * top_k).map(move |row| row.chunks(top_k).map(Vec::from).collect())
}

fn top(token: &Token) -> Vec<Logprob> {
    token.top.iter().map(|&crate::Logprob { id, logprob }| Logprob { id, logprob }).collect()
}

fn chosen(details: &TokenDetails) -> Vec<Option<f32>> {
    details.token_id_logprobs.iter().map(|&own| own.is_finite().then_some(own)).collect()
}

fn in_step<T: Default>(params: &Params, scored: impl Iterator<Item = T>) -> Vec<T> {
    let unscored = 1 + params.prompt_logprob_start as usize;
    iter::repeat_with(T::default).take(unscored).chain(scored).collect()
}
