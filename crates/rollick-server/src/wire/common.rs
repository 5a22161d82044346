//! What every generating route takes and returns.

use std::time::{SystemTime, UNIX_EPOCH};

use axum::http::HeaderMap;
use rollick_core::{Adapter, Finish, Request, StopReason};
use rollick_engine::{RoutedExperts, WeightSpan, random_seed};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::app::App;
use crate::error::ApiError;
use crate::wire::fields::Fields;
use crate::wire::kv_transfer::{KvField, KvTransferParams};
use crate::wire::npy;

pub(crate) const MAX_REQUEST_ID_BYTES: usize = 1024;

#[derive(Default, Deserialize, ToSchema)]
pub(crate) struct Envelope {
    /// If given, the served model's name or an adapter's.
    model: Option<String>,
    #[serde(skip)]
    pub adapter: Option<Adapter>,
    /// The header `X-Request-Id` overrides it.
    request_id: Option<String>,
    stream: Option<bool>,
    stream_options: Option<StreamOptions>,
    /// Lower runs first. The header `X-Vllm-Priority` overrides it.
    pub priority: Option<i64>,
    /// Only requests with the same salt share cached prefixes.
    pub cache_salt: Option<String>,
    /// Adds the prompt's ids to the reply, and on the OpenAI routes the sampled ids too.
    return_token_ids: Option<bool>,
}

/// The fields that every generating route has, for the OpenAPI document.
#[derive(ToSchema)]
#[expect(dead_code, reason = "it describes the body, whose parts are taken one by one")]
pub(crate) struct CommonFields {
    #[serde(flatten)]
    envelope: Envelope,
    #[serde(flatten)]
    kv: KvField,
}

#[derive(Clone, Copy, Default, Deserialize, ToSchema)]
pub(crate) struct StreamOptions {
    pub include_usage: Option<bool>,
    continuous_usage_stats: Option<bool>,
}

impl StreamOptions {
    pub fn continuous(&self) -> bool {
        self.include_usage == Some(true) && self.continuous_usage_stats == Some(true)
    }
}

/// What a reply and all its chunks are called, and where its KV is.
#[derive(Clone)]
pub(crate) struct Identity {
    pub id: String,
    pub model: String,
    pub created: u64,
    pub kv_transfer_params: Option<KvTransferParams>,
}

pub(crate) fn unix_time() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_secs())
}

pub(crate) fn random_id() -> String {
    format!("{:013x}{:013x}", random_seed(), random_seed())
}

impl Envelope {
    /// For a route whose fields have other names.
    pub fn new(request_id: Option<String>, stream: bool) -> Self {
        Self { request_id, stream: Some(stream), ..Self::default() }
    }

    pub fn take(app: &App, fields: &mut Fields) -> Result<Self, ApiError> {
        let mut envelope: Self = fields.take()?;
        envelope.adapter = app.check_model(envelope.model.as_deref())?;
        let options = envelope.stream_options.unwrap_or_default();
        if options.continuous_usage_stats == Some(true) && !options.continuous() {
            fields.ignore("stream_options.continuous_usage_stats".into());
        }
        Ok(envelope)
    }

    /// Sets what it has for each of a job's requests.
    pub fn fill_in(&self, request: &mut Request) {
        request.priority = self.priority.unwrap_or(0);
        request.cache_salt = self.cache_salt.clone();
        request.adapter = self.adapter.clone();
    }

    pub fn streams(&self) -> bool {
        self.stream == Some(true)
    }

    pub fn returns_token_ids(&self) -> bool {
        self.return_token_ids == Some(true)
    }

    pub fn read_headers(&mut self, headers: &HeaderMap) -> Result<(), ApiError> {
        let header =
            |name| headers.get(name).map(|value| String::from_utf8_lossy(value.as_bytes()));
        self.request_id = header("x-request-id").map(String::from).or(self.request_id.take());
        if let Some(priority) = header("x-vllm-priority") {
            let refusal = |_| ApiError::bad_request("X-Vllm-Priority", "must be an integer");
            self.priority = Some(priority.parse().map_err(refusal)?);
        }
        Ok(())
    }

    /// `None` for a whole reply.
    pub fn stream_options(&self) -> Result<Option<StreamOptions>, ApiError> {
        match self.stream_options {
            Some(_) if !self.streams() => {
                Err(ApiError::bad_request("stream_options", "needs stream"))
            }
            options => Ok(self.streams().then(|| options.unwrap_or_default())),
        }
    }

    pub fn identity(&self, prefix: &str, model: &str) -> Result<Identity, ApiError> {
        let id = self.request_id.clone().unwrap_or_else(random_id);
        if id.len() > MAX_REQUEST_ID_BYTES {
            return Err(ApiError::bad_request(
                "request_id",
                &format!("has over {MAX_REQUEST_ID_BYTES} bytes"),
            ));
        }
        Ok(Identity {
            id: format!("{prefix}{id}"),
            model: self.adapter.as_ref().and(self.model.as_deref()).unwrap_or(model).into(),
            created: unix_time(),
            kv_transfer_params: None,
        })
    }
}

#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected a string or a list of strings")]
pub(crate) enum Strings {
    One(String),
    Many(Vec<String>),
}

impl From<Strings> for Vec<String> {
    fn from(strings: Strings) -> Self {
        match strings {
            Strings::One(one) => vec![one],
            Strings::Many(many) => many,
        }
    }
}

/// Each prompt counts once, however many samples it has.
#[derive(Clone, Copy, Default, Serialize, ToSchema)]
pub(crate) struct Usage {
    prompt_tokens: usize,
    completion_tokens: usize,
    total_tokens: usize,
    prompt_tokens_details: Option<PromptDetails>,
}

#[derive(Clone, Copy, Default, Serialize, ToSchema)]
struct PromptDetails {
    cached_tokens: usize,
}

impl Usage {
    pub fn new(prompt_tokens: usize, completion_tokens: usize) -> Self {
        let total_tokens = prompt_tokens + completion_tokens;
        Self { prompt_tokens, completion_tokens, total_tokens, prompt_tokens_details: None }
    }

    pub fn add(&mut self, prompt: usize, cached: usize, completion: usize) {
        self.prompt_tokens += prompt;
        self.completion_tokens += completion;
        self.total_tokens += prompt + completion;
        self.prompt_tokens_details.get_or_insert_default().cached_tokens += cached;
    }
}

/// What every route's choices have. In a stream, all but the seed come with a choice's last chunk.
#[derive(Serialize, ToSchema)]
pub(crate) struct Ending {
    /// `stop`, `length`, `abort` or, in a chat, `tool_calls`.
    pub finish_reason: Option<&'static str>,
    /// The id or string that stopped the choice. Null for the model's first EOS id.
    #[schema(value_type = Value)]
    stop_reason: Option<StopReason>,
    /// With this seed and `n` = 1, the same request gives this choice again.
    seed: u64,
    weight_versions: Option<Vec<WeightRange>>,
    /// With `--enable-return-routed-experts`, a `.npy` file in base64. Its shape is [tokens, layers,
    /// top_k], for the prompt and the output from `routed_experts_prompt_start` to the last but one.
    #[serde(skip_serializing_if = "Option::is_none")]
    routed_experts: Option<String>,
}

/// The half-open range of the choice's tokens that came from one version of the weights.
#[derive(Serialize, ToSchema)]
struct WeightRange {
    version: String,
    start: usize,
    end: usize,
}

impl Ending {
    pub fn new(
        finish: Option<Finish>,
        seed: u64,
        spans: Vec<WeightSpan>,
        experts: Option<RoutedExperts>,
    ) -> Self {
        let range = |WeightSpan { version, start, end }| WeightRange {
            version: (*version).into(),
            start,
            end,
        };
        Self {
            finish_reason: finish.as_ref().map(|finish| finish.reason.as_str()),
            weight_versions: finish.is_some().then(|| spans.into_iter().map(range).collect()),
            stop_reason: finish.and_then(|finish| finish.stop_reason),
            seed,
            routed_experts: experts.as_ref().map(npy::of_experts),
        }
    }
}
