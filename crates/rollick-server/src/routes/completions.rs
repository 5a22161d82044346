//! OpenAI's completions, with vLLM's extensions.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use rollick_core::{Request, Token};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::app::App;
use crate::error::ApiError;
use crate::job::{self, Dialect, Job, Piece};
use crate::wire::common::{Ending, Envelope, Identity, Usage};
use crate::wire::fields::{Body, Fields};
use crate::wire::logprobs::{InOrder, PromptLogprobs, Spelling, ranked};
use crate::wire::sampling::{Sampling, top_count};

#[derive(ToSchema)]
#[expect(dead_code, reason = "it describes the body, whose parts are taken one by one")]
struct CompletionRequest {
    #[serde(flatten)]
    own: CompletionFields,
    #[serde(flatten)]
    sampling: Sampling,
    #[serde(flatten)]
    envelope: Envelope,
}

#[derive(Deserialize, ToSchema)]
struct CompletionFields {
    prompt: Prompts,
    /// Absent is 16, and null is the rest of the context.
    #[serde(default = "sixteen")]
    max_tokens: Option<u32>,
    /// How many of the likeliest tokens to list beside each sampled one. -1 is all.
    logprobs: Option<i64>,
    /// Puts the prompt before the text, and its logprobs before theirs.
    echo: Option<bool>,
    /// Default: true.
    add_special_tokens: Option<bool>,
    /// Logprobs name tokens as `token_id:N`.
    return_tokens_as_token_ids: Option<bool>,
}

fn sixteen() -> Option<u32> {
    Some(16)
}

#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected text, token ids, or a list of either")]
enum Prompts {
    Text(String),
    Ids(Vec<u32>),
    Texts(Vec<String>),
    IdLists(Vec<Vec<u32>>),
}

#[derive(Serialize, ToSchema)]
struct CompletionResponse {
    id: String,
    object: &'static str,
    created: u64,
    model: String,
    choices: Vec<CompletionChoice>,
    usage: Option<Usage>,
}

#[derive(Serialize, ToSchema)]
struct CompletionChoice {
    index: usize,
    /// Empty if the model has no tokenizer.
    text: String,
    logprobs: Option<CompletionLogprobs>,
    token_ids: Option<Vec<u32>>,
    prompt_token_ids: Option<Vec<u32>>,
    #[schema(value_type = Option<Vec<Value>>)]
    prompt_logprobs: Option<PromptLogprobs>,
    #[serde(flatten)]
    ending: Ending,
}

#[derive(Default, Serialize, ToSchema)]
struct CompletionLogprobs {
    tokens: Vec<String>,
    token_logprobs: Vec<Option<f32>>,
    #[schema(value_type = Vec<Value>)]
    top_logprobs: Vec<Option<InOrder<String, f32>>>,
    /// In characters.
    text_offset: Vec<usize>,
}

/// Complete text or token ids
#[utoipa::path(post, path = "/v1/completions", request_body = CompletionRequest, responses(
    (status = 200, description = "The reply, or a stream of such chunks", content((CompletionResponse = "application/json"), (String = "text/event-stream"))),
    (status = "default", description = "A refusal", body = ApiError),
))]
pub(super) async fn completions(
    State(app): State<Arc<App>>,
    body: Body,
) -> Result<Response, ApiError> {
    job::run(app, body, parse).await
}

fn parse(app: &App, fields: &mut Fields) -> Result<Job<Completions>, ApiError> {
    let envelope = Envelope::take(app, fields)?;
    let CompletionFields {
        prompt,
        max_tokens,
        logprobs,
        echo,
        add_special_tokens,
        return_tokens_as_token_ids,
    } = fields.take()?;
    let mut params = Sampling::take_openai(app, fields)?;
    (params.max_tokens, params.logprobs) = (max_tokens, top_count(app, "logprobs", logprobs)?);
    let (echo, returns_prompt_logprobs) = (echo == Some(true), params.prompt_logprobs.is_some());
    if echo && (params.logprobs.is_some() || max_tokens == Some(0)) {
        if envelope.streams() {
            return Err(ApiError::bad_request(
                "echo",
                "cannot be streamed with logprobs or no tokens",
            ));
        }
        params.prompt_logprobs = params.prompt_logprobs.or(params.logprobs).or(Some(0));
    }

    let (texts, mut prompts) = match prompt {
        Prompts::Text(text) => (vec![text], Vec::new()),
        Prompts::Texts(texts) => (texts, Vec::new()),
        Prompts::Ids(ids) => (Vec::new(), vec![ids]),
        Prompts::IdLists(lists) => (Vec::new(), lists),
    };
    // Before the parameters are copied for each prompt.
    let count = texts.len() + prompts.len();
    app.queue.check_size(count * params.n.max(1) as usize)?;
    let listed = params.logit_bias.len() + params.allowed_token_ids.as_ref().map_or(0, Vec::len);
    let stops = params.stop_token_ids.len() + params.stop.iter().map(String::len).sum::<usize>();
    if count.saturating_mul(listed + stops) > 1 << 26 {
        return Err(ApiError::bad_request(
            "prompt",
            "has too many prompts for such long lists of ids or stops",
        ));
    }
    for text in &texts {
        prompts.push(app.encode("prompt", text, add_special_tokens != Some(false))?);
    }
    let mut echoes = if echo { texts } else { Vec::new() };
    if echo
        && echoes.is_empty()
        && let Some(tokenizer) = app.engine.tokenizer()
    {
        let decode = |ids: &Vec<u32>| {
            tokenizer.decode(ids, false).map_err(|error| ApiError::text("prompt", error))
        };
        echoes = prompts.iter().map(decode).collect::<Result<_, _>>()?;
    }

    let dialect = Completions {
        spelling: Spelling {
            tokenizer: app.engine.tokenizer().cloned(),
            as_ids: return_tokens_as_token_ids == Some(true),
        },
        n: params.n as usize,
        logprobs: params.logprobs.is_some(),
        returns_prompt_logprobs,
        returns_token_ids: envelope.returns_token_ids(),
        echoes: echo.then_some(echoes),
        offsets: HashMap::new(),
    };
    let requests = prompts.into_iter().map(|ids| Request::new(ids, params.clone())).collect();
    Ok(Job { requests, envelope, dialect })
}

struct Completions {
    spelling: Spelling,
    n: usize,
    logprobs: bool,
    returns_prompt_logprobs: bool,
    returns_token_ids: bool,
    /// With `echo`, each prompt's text if it has one.
    echoes: Option<Vec<String>>,
    /// The characters of each choice's tokens so far.
    offsets: HashMap<usize, usize>,
}

impl Completions {
    /// Lists a token. The first of a prompt has no logprob.
    fn list(
        &mut self,
        logprobs: &mut CompletionLogprobs,
        index: usize,
        id: u32,
        token: Option<&Token>,
    ) -> Result<(), ApiError> {
        let offset = self.offsets.entry(index).or_default();
        logprobs.text_offset.push(*offset);
        *offset += self.spelling.text(id)?.map_or(0, |text| text.chars().count());
        logprobs.tokens.push(self.spelling.name(id)?);
        // Of tokens with the same text, the map keeps the real one, or else the likeliest.
        let (mut top, mut names) = (Vec::new(), HashSet::new());
        for entry in token.into_iter().flat_map(ranked) {
            let name = self.spelling.name(entry.id)?;
            top.extend(names.insert(name.clone()).then_some((name, entry.logprob)));
        }
        logprobs.token_logprobs.push(top.first().map(|&(_, logprob)| logprob));
        logprobs.top_logprobs.push(token.map(|_| InOrder(top)));
        Ok(())
    }
}

impl Dialect for Completions {
    type Choice = CompletionChoice;
    type Reply = CompletionResponse;
    const ID_PREFIX: &str = "cmpl-";
    const PARAM_NAMES: &[(&str, &str)] = &[("token_ids", "prompt")];

    fn choice(&mut self, piece: Piece) -> Result<CompletionChoice, ApiError> {
        let Piece { index, seed, prompt, prompt_logprobs, tokens, total_tokens, mut text, finish } =
            piece;
        let echoed = prompt.filter(|_| self.echoes.is_some());
        if let Some(echo) =
            echoed.and(self.echoes.as_ref()).and_then(|echoes| echoes.get(index / self.n))
        {
            text.insert_str(0, echo);
        }
        let mut logprobs = self.logprobs.then(CompletionLogprobs::default);
        if let Some(logprobs) = &mut logprobs {
            if let Some(prompt) = echoed {
                self.list(logprobs, index, prompt[0], None)?;
            }
            for token in echoed.and(prompt_logprobs).unwrap_or_default().iter().chain(&tokens) {
                self.list(logprobs, index, token.id, Some(token))?;
            }
        }
        Ok(CompletionChoice {
            index,
            text,
            logprobs,
            token_ids: self
                .returns_token_ids
                .then(|| tokens.iter().map(|token| token.id).collect()),
            prompt_token_ids: prompt.filter(|_| self.returns_token_ids).map(Vec::from),
            prompt_logprobs: self
                .spelling
                .prompt_logprobs(prompt_logprobs.filter(|_| self.returns_prompt_logprobs))?,
            ending: Ending::new(finish, seed, total_tokens),
        })
    }

    fn reply(
        &mut self,
        identity: Identity,
        choices: Vec<CompletionChoice>,
        usage: Option<Usage>,
    ) -> CompletionResponse {
        let Identity { id, model, created } = identity;
        CompletionResponse { id, object: "text_completion", created, model, choices, usage }
    }
}
