//! `sampling_params` on the wire.

use std::collections::BTreeMap;

use rollick_core::{LogprobsMode, SamplingParams};
use serde::Deserialize;
use serde_json::{Map, Number, Value};

use crate::error::{ApiError, refuse_unsupported};

#[derive(Default, Deserialize)]
pub(crate) struct WireSampling {
    n: Option<u32>,
    seed: Option<Number>,
    max_tokens: Option<u32>,
    min_tokens: Option<u32>,
    temperature: Option<f32>,
    top_k: Option<i64>,
    top_p: Option<f32>,
    min_p: Option<f32>,
    repetition_penalty: Option<f32>,
    presence_penalty: Option<f32>,
    frequency_penalty: Option<f32>,
    stop: Option<Strings>,
    stop_token_ids: Option<Vec<u32>>,
    ignore_eos: Option<bool>,
    logit_bias: Option<BTreeMap<u32, f32>>,
    allowed_token_ids: Option<Vec<u32>>,
    logprobs: Option<u32>,
    prompt_logprobs: Option<u32>,
    logprobs_mode: Option<LogprobsMode>,
    return_sampling_mask: Option<bool>,
    #[serde(flatten)]
    unsupported: Map<String, Value>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string or a list of strings")]
enum Strings {
    One(String),
    Many(Vec<String>),
}

impl TryFrom<WireSampling> for SamplingParams {
    type Error = ApiError;

    fn try_from(wire: WireSampling) -> Result<Self, ApiError> {
        let WireSampling {
            n,
            seed,
            max_tokens,
            min_tokens,
            temperature,
            top_k,
            top_p,
            min_p,
            repetition_penalty,
            presence_penalty,
            frequency_penalty,
            stop,
            stop_token_ids,
            ignore_eos,
            logit_bias,
            allowed_token_ids,
            logprobs,
            prompt_logprobs,
            logprobs_mode,
            return_sampling_mask,
            unsupported,
        } = wire;
        refuse_unsupported(&unsupported)?;
        let default = Self::default();
        Ok(Self {
            n: n.unwrap_or(default.n),
            seed: seed.map(parse_seed).transpose()?.flatten(),
            max_tokens,
            min_tokens: min_tokens.unwrap_or(default.min_tokens),
            temperature: temperature.unwrap_or(default.temperature),
            top_k: match top_k.unwrap_or(0) {
                ..-1 => return Err(ApiError::bad_request("top_k", "must be -1, 0 or positive")),
                k => k.clamp(0, u32::MAX.into()) as u32,
            },
            top_p: top_p.unwrap_or(default.top_p),
            min_p: min_p.unwrap_or(default.min_p),
            repetition_penalty: repetition_penalty.unwrap_or(default.repetition_penalty),
            presence_penalty: presence_penalty.unwrap_or(default.presence_penalty),
            frequency_penalty: frequency_penalty.unwrap_or(default.frequency_penalty),
            stop: match stop {
                Some(Strings::One(stop)) => vec![stop],
                Some(Strings::Many(stops)) => stops,
                None => Vec::new(),
            },
            stop_token_ids: stop_token_ids.unwrap_or_default(),
            ignore_eos: ignore_eos.unwrap_or_default(),
            logit_bias: logit_bias.unwrap_or_default(),
            allowed_token_ids,
            logprobs,
            prompt_logprobs,
            logprobs_mode: logprobs_mode.unwrap_or_default(),
            return_sampling_mask: return_sampling_mask.unwrap_or_default(),
        })
    }
}

/// -1 is no seed, as in vLLM. Other negative seeds wrap.
fn parse_seed(seed: Number) -> Result<Option<u64>, ApiError> {
    match (seed.as_u64(), seed.as_i64()) {
        (Some(seed), _) => Ok(Some(seed)),
        (None, Some(seed)) => Ok((seed != -1).then_some(seed as u64)),
        (None, None) => Err(ApiError::bad_request("seed", "must be a 64-bit integer")),
    }
}
