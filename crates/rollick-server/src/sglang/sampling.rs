//! SGLang's `sampling_params`.

use std::collections::BTreeMap;

use rollick_core::{LogprobsMode, SamplingParams, StructuredOutputs};
use serde::Deserialize;
use utoipa::ToSchema;

use crate::app::App;
use crate::error::ApiError;
use crate::wire::common::Strings;
use crate::wire::fields::Fields;
use crate::wire::sampling::token_limit;

const UNSUPPORTED: &[(&str, &str)] = &[("beam_width", "1"), ("stop_regex", ""), ("watermark", "")];
/// SGLang takes the likeliest token below this temperature.
const COLDEST: f64 = 1e-6;

/// Null is the default, but for `max_new_tokens`.
#[derive(Deserialize, ToSchema)]
pub(super) struct SglangSampling {
    n: Option<u32>,
    /// Sample `i` uses `sampling_seed + i`.
    #[schema(value_type = Option<i64>)]
    sampling_seed: Option<serde_json::Number>,
    /// Absent is 128, and null is the rest of the context.
    #[serde(default = "default_limit")]
    max_new_tokens: Option<u64>,
    min_new_tokens: Option<u32>,
    temperature: Option<f64>,
    /// -1 is off.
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
    json_schema: Option<String>,
    regex: Option<String>,
    /// In GBNF.
    ebnf: Option<String>,
    skip_special_tokens: Option<bool>,
    /// Keeps what stopped the sample in its text.
    no_stop_trim: Option<bool>,
    /// The fewest new tokens in a chunk, but for the last.
    stream_interval: Option<u32>,
    custom_params: Option<CustomParams>,
    /// `raw`, `processed` or `scaled`. SGLang has no such field.
    #[schema(value_type = Option<String>)]
    logprobs_mode: Option<LogprobsMode>,
}

#[derive(Deserialize, ToSchema)]
struct CustomParams {
    /// Returns the ids that each token was drawn among, and makes the logprobs `processed`.
    return_top_p_token_ids: Option<bool>,
}

fn default_limit() -> Option<u64> {
    Some(128)
}

#[derive(Clone)]
pub(super) struct Sampling {
    pub params: SamplingParams,
    /// Also under argmax, where the engine has none.
    pub masks: bool,
    pub stream_interval: usize,
}

impl Sampling {
    pub fn take(app: &App, fields: &mut Fields) -> Result<Self, ApiError> {
        fields.refuse(UNSUPPORTED)?;
        let given: SglangSampling = fields.take()?;
        let default = SamplingParams::default();
        let [json, regex, grammar] = [given.json_schema, given.regex, given.ebnf]
            .map(|text| text.filter(|text| !text.is_empty()));
        let after_thinking = app.config.reasoning_parser.map(|_| true);
        let structured_outputs =
            (json.is_some() || regex.is_some() || grammar.is_some()).then(|| StructuredOutputs {
                json,
                regex,
                grammar,
                after_thinking,
                ..Default::default()
            });
        let mut params = SamplingParams {
            structured_outputs,
            n: given.n.unwrap_or(default.n),
            seed: given.sampling_seed.map(seed).transpose()?,
            max_tokens: token_limit(given.max_new_tokens),
            min_tokens: given.min_new_tokens.unwrap_or(default.min_tokens),
            temperature: match given.temperature.unwrap_or(1.0) {
                ..0.0 => return Err(ApiError::bad_request("temperature", "must not be negative")),
                0.0..COLDEST => 0.0,
                temperature => (temperature as f32).min(f32::MAX),
            },
            top_k: match given.top_k.unwrap_or(-1) {
                -1 => 0,
                k @ 1.. => k.try_into().unwrap_or(u32::MAX),
                _ => return Err(ApiError::bad_request("top_k", "must be -1 or positive")),
            },
            top_p: given.top_p.unwrap_or(default.top_p),
            min_p: given.min_p.unwrap_or(default.min_p),
            repetition_penalty: given.repetition_penalty.unwrap_or(default.repetition_penalty),
            presence_penalty: given.presence_penalty.unwrap_or(default.presence_penalty),
            frequency_penalty: given.frequency_penalty.unwrap_or(default.frequency_penalty),
            stop: given.stop.map(Vec::from).unwrap_or_default(),
            stop_token_ids: given.stop_token_ids.unwrap_or_default(),
            ignore_eos: given.ignore_eos.unwrap_or(default.ignore_eos),
            logit_bias: given.logit_bias.unwrap_or_default(),
            skip_special_tokens: given.skip_special_tokens.unwrap_or(default.skip_special_tokens),
            include_stop_str_in_output: given.no_stop_trim == Some(true),
            ..default
        };
        // The stock router drops `custom_params`, so the flag asks for masks whenever slime would.
        let wanted = (given.custom_params.and_then(|custom| custom.return_top_p_token_ids))
            .unwrap_or(app.config.return_sampling_mask && params.top_p < 1.0);
        params.return_sampling_mask = wanted && params.has_mask();
        let masks = wanted && (params.has_mask() || params.temperature == 0.0);
        if wanted && !masks {
            fields.ignore("custom_params.return_top_p_token_ids".into());
        }
        // With masks, slime's trainer normalizes over them, and its patch has SGLang do the same.
        params.logprobs_mode = given.logprobs_mode.unwrap_or(match params.return_sampling_mask {
            true => LogprobsMode::Processed,
            false => app.config.logprobs_mode,
        });
        Ok(Self { params, masks, stream_interval: given.stream_interval.unwrap_or(1) as usize })
    }
}

/// Negative seeds wrap.
fn seed(number: serde_json::Number) -> Result<u64, ApiError> {
    (number.as_u64().or(number.as_i64().map(i64::cast_unsigned)))
        .ok_or_else(|| ApiError::bad_request("sampling_seed", "must be a 64-bit integer"))
}
