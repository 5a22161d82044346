//! Sampling parameters on the wire.

use std::collections::BTreeMap;

use rollick_core::{Field, LogprobsMode, SamplingParams};
use serde::Deserialize;
use serde_json::{Map, Number, Value};
use utoipa::openapi::RefOr;
use utoipa::openapi::schema::{Object, Schema};
use utoipa::{PartialSchema, ToSchema};

use crate::app::App;
use crate::error::ApiError;
use crate::wire::common::Strings;
use crate::wire::fields::Fields;
use crate::wire::structure;

/// Each route asks for these in its own way.
const OF_THE_ROUTE: [&str; 2] = ["logprobs", "return_sampling_mask"];

/// The parameters that vLLM spells more loosely than [`SamplingParams`] does. All others are read as
/// that type has them.
#[derive(Deserialize, ToSchema)]
struct Loose {
    /// Choice `i` uses `seed + i`. -1 is no seed.
    #[schema(value_type = Option<i64>)]
    seed: Option<Number>,
    max_tokens: Option<u64>,
    temperature: Option<f64>,
    /// 0 and -1 are off.
    top_k: Option<i64>,
    stop: Option<Strings>,
    /// -1 is the whole vocabulary.
    prompt_logprobs: Option<i64>,
    /// `raw`, `processed` or `scaled`.
    #[schema(value_type = Option<String>)]
    logprobs_mode: Option<LogprobsMode>,
    /// -1 is no limit.
    thinking_token_budget: Option<i64>,
    #[schema(value_type = Option<Object>)]
    structured_outputs: Option<Map<String, Value>>,
}

/// A request's sampling parameters. Null is the default.
pub(crate) struct Sampling {
    loose: Loose,
    plain: SamplingParams,
}

fn is_common(name: &str) -> bool {
    !OF_THE_ROUTE.contains(&name)
}

impl Sampling {
    pub fn take(fields: &mut Fields) -> Result<Self, ApiError> {
        fields.drop_unused();
        let names = SamplingParams::NAMES.iter().copied().filter(|name| is_common(name));
        Ok(Self { loose: fields.take()?, plain: fields.take_named(names)? })
    }

    /// The fields of an OpenAI route, which clamps each bias to 100 as vLLM does.
    pub fn take_openai(app: &App, fields: &mut Fields) -> Result<SamplingParams, ApiError> {
        let mut params = Self::take(fields)?.into_params(app, fields)?;
        params.logit_bias.values_mut().for_each(|bias| *bias = bias.clamp(-100.0, 100.0));
        fields.nested("vllm_xargs", |_| Ok(()))?;
        Ok(params)
    }

    pub fn into_params(self, app: &App, fields: &mut Fields) -> Result<SamplingParams, ApiError> {
        let Self { loose, mut plain } = self;
        let Loose {
            seed,
            max_tokens,
            temperature,
            top_k,
            stop,
            prompt_logprobs,
            logprobs_mode,
            thinking_token_budget,
            structured_outputs,
        } = loose;
        if plain.routed_experts_prompt_start > 0 && app.engine.info().routing.is_none() {
            // Some clients send it with every later turn, so a refusal would shut them out.
            fields.ignore("routed_experts_prompt_start".into());
            plain.routed_experts_prompt_start = 0;
        }
        Ok(SamplingParams {
            seed: seed.map(parse_seed).transpose()?.flatten(),
            max_tokens: token_limit(max_tokens),
            temperature: temperature
                .map_or(plain.temperature, |t| (t as f32).clamp(f32::MIN, f32::MAX)),
            top_k: limit("top_k", top_k)?.unwrap_or(0),
            stop: stop.map(Vec::from).unwrap_or_default(),
            // As in vLLM, chosen ids are enough to ask for scores.
            prompt_logprobs: top_count(app, "prompt_logprobs", prompt_logprobs)?
                .or(plain.prompt_logprob_token_ids.as_ref().map(|_| 0)),
            logprobs_mode: logprobs_mode.unwrap_or(app.config.logprobs_mode),
            thinking_token_budget: limit("thinking_token_budget", thinking_token_budget)?,
            structured_outputs: structured_outputs.map(structure::of_vllm).transpose()?,
            ..plain
        })
    }
}

impl PartialSchema for Sampling {
    fn schema() -> RefOr<Schema> {
        let RefOr::T(Schema::Object(mut object)) = Loose::schema() else {
            unreachable!("it is a struct")
        };
        for parameter in SamplingParams::default().parameters() {
            let mut schema = match parameter.value {
                Field::Switch(_) => Option::<bool>::schema(),
                Field::Count(_) | Field::OptionalCount(_) => Option::<u32>::schema(),
                Field::Seed(_) => Option::<u64>::schema(),
                Field::Number(_) => Option::<f32>::schema(),
                Field::Strings(_) => Option::<Vec<String>>::schema(),
                Field::Ids(_) | Field::OptionalIds(_) => Option::<Vec<u32>>::schema(),
                Field::IdRows(_) => Option::<Vec<Vec<i32>>>::schema(),
                Field::Biases(_) => Option::<BTreeMap<String, f32>>::schema(),
                Field::Mode(_) | Field::Structure(_) => Object::new().into(),
            };
            if let RefOr::T(Schema::OneOf(alternatives)) = &mut schema {
                alternatives.description = Some(parameter.help.into());
            }
            if is_common(parameter.name) {
                object.properties.entry(parameter.name.into()).or_insert(schema);
            }
        }
        object.description = Some("The sampling parameters. Null is the default.".into());
        object.into()
    }
}

impl ToSchema for Sampling {}

/// A count where -1 is none.
fn limit(param: &str, count: Option<i64>) -> Result<Option<u32>, ApiError> {
    match count {
        Some(..-1) => Err(ApiError::bad_request(param, "must be -1, 0 or positive")),
        None | Some(-1) => Ok(None),
        Some(count) => Ok(Some(count.try_into().unwrap_or(u32::MAX))),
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
    Ok(limit(param, count)?.or(count.map(|_| app.engine.info().limits.vocab_size as u32)))
}

/// -1 is no seed, as in vLLM. Other negative seeds wrap.
fn parse_seed(seed: Number) -> Result<Option<u64>, ApiError> {
    match (seed.as_u64(), seed.as_i64()) {
        (Some(seed), _) => Ok(Some(seed)),
        (None, Some(seed)) => Ok((seed != -1).then_some(seed as u64)),
        (None, None) => Err(ApiError::bad_request("seed", "must be a 64-bit integer")),
    }
}
