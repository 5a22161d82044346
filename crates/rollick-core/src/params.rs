//! Sampling parameters, as a caller gives them.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// Which distribution the logprobs of generated tokens describe.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum LogprobsMode {
    /// The model's own, before bias, penalties, temperature and truncation.
    #[default]
    #[serde(alias = "raw_logprobs")]
    Raw,
    /// The one that the token was drawn from.
    #[serde(alias = "processed_logprobs")]
    Processed,
    /// The model's own at the sampling temperature, with nothing else applied: what a trainer
    /// computes. Under argmax it is the raw one.
    Scaled,
}

/// How to sample. The defaults draw from the model's unmodified distribution.
///
/// Build it with `..Default::default()`: later releases may add fields.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct SamplingParams {
    /// Samples of the prompt. They share one prefill.
    pub n: u32,
    /// Sample `i` uses `seed + i`, wrapping. `None` draws a seed.
    pub seed: Option<u64>,
    /// `None` is the rest of the context. Zero, with `prompt_logprobs`, only scores the prompt.
    pub max_tokens: Option<u32>,
    /// EOS and stop ids are masked, and stop strings not sought, until this many tokens exist.
    pub min_tokens: u32,
    /// Zero or less is argmax.
    pub temperature: f32,
    /// Keeps the `top_k` best tokens and their ties. Zero is off.
    pub top_k: u32,
    /// Keeps a token if the mass of the strictly likelier ones is under `top_p`.
    pub top_p: f32,
    /// Keeps a token if it is at least `min_p` times as likely as the best.
    pub min_p: f32,
    /// Divides positive and multiplies negative logits of the ids in the prompt and the output.
    pub repetition_penalty: f32,
    /// Subtracted from the logit of each id in the output.
    pub presence_penalty: f32,
    /// Subtracted from an id's logit once for each time that it is in the output.
    pub frequency_penalty: f32,
    /// Strings that end a sample. The text is cut at the match; the ids stay whole.
    pub stop: Vec<String>,
    /// Ids that end a sample, beside the model's EOS ids. The id is kept.
    pub stop_token_ids: Vec<u32>,
    /// The model's EOS ids do not end a sample.
    pub ignore_eos: bool,
    /// Added to the logits of these ids.
    pub logit_bias: BTreeMap<u32, f32>,
    /// Masks every other id.
    pub allowed_token_ids: Option<Vec<u32>>,
    /// How many of the likeliest tokens to list beside each generated one, whose own logprob is
    /// always returned.
    pub logprobs: Option<u32>,
    /// Scores the prompt, listing this many of the likeliest tokens too. Always raw.
    pub prompt_logprobs: Option<u32>,
    pub logprobs_mode: LogprobsMode,
    /// Returns the ids that each token was drawn among.
    pub return_sampling_mask: bool,
    /// Leaves special tokens out of the text, where stop strings then do not see them.
    pub skip_special_tokens: bool,
    /// Keeps the stop string, or the token that stopped the sample, in the text.
    pub include_stop_str_in_output: bool,
    /// Leaves this many prompt tokens out of the routed experts, as when an earlier turn has them.
    #[serde(skip_serializing_if = "is_zero")]
    pub routed_experts_prompt_start: u32,
}

fn is_zero(count: &u32) -> bool {
    *count == 0
}

impl Default for SamplingParams {
    fn default() -> Self {
        Self {
            n: 1,
            seed: None,
            max_tokens: None,
            min_tokens: 0,
            temperature: 1.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            repetition_penalty: 1.0,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            stop: Vec::new(),
            stop_token_ids: Vec::new(),
            ignore_eos: false,
            logit_bias: BTreeMap::new(),
            allowed_token_ids: None,
            logprobs: None,
            prompt_logprobs: None,
            logprobs_mode: LogprobsMode::Raw,
            return_sampling_mask: false,
            skip_special_tokens: true,
            include_stop_str_in_output: false,
            routed_experts_prompt_start: 0,
        }
    }
}
