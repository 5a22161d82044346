//! `POST /inference/v1/generate`: token ids in, token ids out.

use std::iter::once;
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use axum::Json;
use axum::extract::State;
use axum::extract::rejection::JsonRejection;
use axum::http::{HeaderMap, StatusCode};
use rollick_core::{FinishReason, Request, SamplingParams, StopReason};
use rollick_engine::{Completion, Engine, random_seed};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::error::{ApiError, refuse_unsupported};
use crate::logprobs::{ChoiceLogprobs, PromptLogprob};
use crate::sampling::WireSampling;

#[derive(Deserialize)]
pub(crate) struct GenerateRequest {
    token_ids: Vec<u32>,
    sampling_params: Option<WireSampling>,
    request_id: Option<String>,
    model: Option<String>,
    stream: Option<bool>,
    priority: Option<i64>,
    cache_salt: Option<String>,
    #[serde(flatten)]
    unsupported: Map<String, Value>,
}

#[derive(Serialize)]
pub(crate) struct GenerateResponse {
    request_id: String,
    model: String,
    created: u64,
    choices: Vec<Choice>,
    usage: Usage,
    prompt_logprobs: Option<Vec<Option<PromptLogprob>>>,
}

#[derive(Serialize)]
struct Choice {
    index: usize,
    token_ids: Vec<u32>,
    finish_reason: FinishReason,
    stop_reason: Option<StopReason>,
    seed: u64,
    logprobs: Option<ChoiceLogprobs>,
    sampling_mask: Option<Vec<Vec<u32>>>,
}

#[derive(Serialize)]
struct Usage {
    prompt_tokens: usize,
    completion_tokens: usize,
    total_tokens: usize,
}

/// A client that leaves drops this future, and with it the request.
pub(crate) async fn handle(
    State(engine): State<Arc<Engine>>,
    headers: HeaderMap,
    body: Result<Json<GenerateRequest>, JsonRejection>,
) -> Result<Json<GenerateResponse>, ApiError> {
    let GenerateRequest {
        token_ids,
        sampling_params,
        request_id,
        model,
        stream,
        priority,
        cache_salt,
        unsupported,
    } = body?.0;
    refuse_unsupported(&unsupported)?;
    if stream == Some(true) {
        return Err(ApiError::bad_request("stream", "is not supported"));
    }
    let served = &engine.info().model;
    if let Some(model) = model.filter(|model| model != served) {
        let message = format!("the model {model:?} is not served here; {served:?} is");
        return Err(ApiError::new(StatusCode::NOT_FOUND, Some("model"), message));
    }
    let params = SamplingParams::try_from(sampling_params.unwrap_or_default())?;
    let (with_logprobs, with_mask) = (params.logprobs.is_some(), params.return_sampling_mask);
    let request = Request { token_ids, params, priority: priority.unwrap_or(0), cache_salt };
    let output = engine.submit(request)?.output().await?;

    let prompt_tokens = output.prompt_token_ids.len();
    let completion_tokens =
        output.completions.iter().map(|completion| completion.tokens.len()).sum();
    let choice = |(index, completion): (usize, Completion)| Choice {
        index,
        token_ids: completion.token_ids(),
        finish_reason: completion.finish_reason,
        stop_reason: completion.stop_reason,
        seed: completion.seed,
        logprobs: with_logprobs.then(|| ChoiceLogprobs::new(&completion.tokens)),
        sampling_mask: with_mask
            .then(|| completion.tokens.into_iter().map(|token| token.mask).collect()),
    };
    let header =
        headers.get("x-request-id").map(|id| String::from_utf8_lossy(id.as_bytes()).into());
    let request_id = header.or(request_id).unwrap_or_else(|| format!("{:013x}", random_seed()));
    Ok(Json(GenerateResponse {
        request_id: format!("generate-tokens-{request_id}"),
        model: served.clone(),
        created: SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_secs()),
        choices: output.completions.into_iter().enumerate().map(choice).collect(),
        usage: Usage {
            prompt_tokens,
            completion_tokens,
            total_tokens: prompt_tokens + completion_tokens,
        },
        prompt_logprobs: output.prompt_logprobs.map(|tokens| {
            once(None).chain(tokens.into_iter().map(|token| Some(PromptLogprob(token)))).collect()
        }),
    }))
}
