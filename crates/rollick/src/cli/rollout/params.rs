//! The sampling parameters of a line. Those of the first release are always written, so no default
//! can drift. Later ones are written only when used, so other runs keep their bytes.

use std::collections::BTreeMap;

use crate::SamplingParams;
use serde::{Deserialize, Serialize};

/// Each field is named as its flag is.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Params {
    pub n: u32,
    pub max_tokens: Option<u32>,
    pub min_tokens: u32,
    pub temperature: f32,
    pub top_k: u32,
    pub top_p: f32,
    pub min_p: f32,
    pub repetition_penalty: f32,
    pub presence_penalty: f32,
    pub frequency_penalty: f32,
    pub stop: Vec<String>,
    pub stop_token_ids: Vec<u32>,
    pub ignore_eos: bool,
    pub logit_bias: BTreeMap<u32, f32>,
    pub allowed_token_ids: Option<Vec<u32>>,
    pub logprobs: Option<u32>,
    pub prompt_logprobs: Option<u32>,
    pub logprobs_mode: LogprobsMode,
    pub return_sampling_mask: bool,
    #[serde(default, skip_serializing_if = "is_unused")]
    pub enable_return_routed_experts: bool,
    #[serde(default, skip_serializing_if = "is_unused")]
    pub routed_experts_prompt_start: u32,
    /// Its digest.
    #[serde(default, skip_serializing_if = "is_unused")]
    pub adapter: Option<String>,
}

fn is_unused<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum LogprobsMode {
    #[value(alias = "raw_logprobs")]
    Raw,
    #[value(alias = "processed_logprobs")]
    Processed,
    Scaled,
}

impl Params {
    pub fn with_seed(&self, seed: u64) -> SamplingParams {
        SamplingParams {
            n: self.n,
            seed: Some(seed),
            max_tokens: self.max_tokens,
            min_tokens: self.min_tokens,
            temperature: self.temperature,
            top_k: self.top_k,
            top_p: self.top_p,
            min_p: self.min_p,
            repetition_penalty: self.repetition_penalty,
            presence_penalty: self.presence_penalty,
            frequency_penalty: self.frequency_penalty,
            stop: self.stop.clone(),
            stop_token_ids: self.stop_token_ids.clone(),
            ignore_eos: self.ignore_eos,
            logit_bias: self.logit_bias.clone(),
            allowed_token_ids: self.allowed_token_ids.clone(),
            logprobs: self.logprobs,
            prompt_logprobs: self.prompt_logprobs,
            logprobs_mode: match self.logprobs_mode {
                LogprobsMode::Raw => crate::LogprobsMode::Raw,
                LogprobsMode::Processed => crate::LogprobsMode::Processed,
                LogprobsMode::Scaled => crate::LogprobsMode::Scaled,
            },
            return_sampling_mask: self.return_sampling_mask,
            skip_special_tokens: true,
            include_stop_str_in_output: false,
            routed_experts_prompt_start: self.routed_experts_prompt_start,
        }
    }
}
