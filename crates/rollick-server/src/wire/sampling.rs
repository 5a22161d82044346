//! Sampling parameters on the wire.

use std::collections::BTreeMap;

use rollick_core::{LogprobsMode, SamplingParams};
use serde::Deserialize;
use serde_json::Number;
use utoipa::ToSchema;

use crate::app::App;
use crate::error::ApiError;
use crate::wire::common::Strings;
use crate::wire::fields::Fields;

/// Null is the default. The logprobs of sampled tokens are asked for in each route's own way.
#[derive(Deserialize, ToSchema)]
pub(crate) struct Sampling {
    n: Option<u32>,
    /// Choice `i` uses `seed + i`. -1 is no seed.
    #[schema(value_type = Option<i64>)]
    seed: Option<Number>,
    max_tokens: Option<u64>,
    min_tokens: Option<u32>,
    temperature: Option<f64>,
    /// 0 and -1 are off.
    top_k: Option<i64>,
    top_p: Option<f32>,
    min_p: Option<f32>,
    repetition_penalty: Option<f32>,
    presence_penalty: Option<f32>,
    frequency_penalty: Option<f32>,
    stop: Option<Strings>,
    stop_token_ids: Option<Vec<u32>>,
    ignore_eos: Option<bool>,
    #[schema(value_type = Option<BTreeMap<String, f32>>)]
    logit_bias: Option<BTreeMap<u32, f32>>,
    allowed_token_ids: Option<Vec<u32>>,
    /// -1 is the whole vocabulary.
    prompt_logprobs: Option<i64>,
    /// `raw`, `processed` or `scaled`.
    #[schema(value_type = Option<String>)]
    logprobs_mode: Option<LogprobsMode>,
    skip_special_tokens: Option<bool>,
    include_stop_str_in_output: Option<bool>,
    /// Leaves this many prompt tokens out of `routed_experts`. At most the prompt's length.
    routed_experts_prompt_start: Option<u32>,
}

impl Sampling {
    /// The fields of an OpenAI route, which clamps each bias to 100 as vLLM does.
    pub fn take_openai(app: &App, fields: &mut Fields) -> Result<SamplingParams, ApiError> {
        let mut params = fields.take::<Self>()?.into_params(app, fields)?;
        params.logit_bias.values_mut().for_each(|bias| *bias = bias.clamp(-100.0, 100.0));
        fields.nested("vllm_xargs", |_| Ok(()))?;
        Ok(params)
    }

    pub fn into_params(self, app: &App, fields: &mut Fields) -> Result<SamplingParams, ApiError> {
        let Self {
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
            prompt_logprobs,
            logprobs_mode,
            skip_special_tokens,
            include_stop_str_in_output,
            routed_experts_prompt_start,
        } = self;
        let mut routed_experts_prompt_start = routed_experts_prompt_start.unwrap_or(0);
        if routed_experts_prompt_start > 0 && app.engine.info().routing.is_none() {
            // Some clients send it with every later turn, so a refusal would shut them out.
            fields.ignore("routed_experts_prompt_start".into());
            routed_experts_prompt_start = 0;
        }
        let default = SamplingParams::default();
        Ok(SamplingParams {
            n: n.unwrap_or(default.n),
            seed: seed.map(parse_seed).transpose()?.flatten(),
            max_tokens: token_limit(max_tokens),
            min_tokens: min_tokens.unwrap_or(default.min_tokens),
            temperature: temperature
                .map_or(default.temperature, |t| (t as f32).clamp(f32::MIN, f32::MAX)),
            top_k: match top_k.unwrap_or(0) {
                ..-1 => return Err(ApiError::bad_request("top_k", "must be -1, 0 or positive")),
                k => k.clamp(0, u32::MAX.into()) as u32,
            },
            top_p: top_p.unwrap_or(default.top_p),
            min_p: min_p.unwrap_or(default.min_p),
            repetition_penalty: repetition_penalty.unwrap_or(default.repetition_penalty),
            presence_penalty: presence_penalty.unwrap_or(default.presence_penalty),
            frequency_penalty: frequency_penalty.unwrap_or(default.frequency_penalty),
            stop: stop.map(Vec::from).unwrap_or_default(),
            stop_token_ids: stop_token_ids.unwrap_or_default(),
            ignore_eos: ignore_eos.unwrap_or(default.ignore_eos),
            logit_bias: logit_bias.unwrap_or_default(),
            allowed_token_ids,
            prompt_logprobs: top_count(app, "prompt_logprobs", prompt_logprobs)?,
            logprobs_mode: logprobs_mode.unwrap_or(app.config.logprobs_mode),
            skip_special_tokens: skip_special_tokens.unwrap_or(default.skip_special_tokens),
            include_stop_str_in_output: include_stop_str_in_output
                .unwrap_or(default.include_stop_str_in_output),
            routed_experts_prompt_start,
            ..default
        })
    }
}

/// Any limit past the context means the same.
pub(crate) fn token_limit(max_tokens: Option<u64>) -> Option<u32> {
    max_tokens.map(|most| most.try_into().unwrap_or(u32::MAX))
}

/// A count of likeliest tokens, where -1 is all. The engine checks its limit.
pub(crate) fn top_count(
    app: &App,
    param: &str,
    count: Option<i64>,
) -> Result<Option<u32>, ApiError> {
    match count {
        Some(..-1) => Err(ApiError::bad_request(param, "must be -1, 0 or positive")),
        Some(-1) => Ok(Some(app.engine.info().limits.vocab_size as u32)),
        count => Ok(count.map(|count| count.try_into().unwrap_or(u32::MAX))),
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
