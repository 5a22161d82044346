//! OpenAI's completions, with vLLM's extensions.

use std::collections::{HashMap, HashSet};
use std::iter::{repeat_n, zip};
use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use rollick_core::Request;
use rollick_text::{TextOptions, TextStream};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::app::App;
use crate::error::ApiError;
use crate::job::{self, Dialect, Job};
use crate::wire::body::Body;
use crate::wire::common::{CommonFields, Ending, Envelope, Identity, Usage};
use crate::wire::details::{ChoiceDetails, PromptScores, Wanted};
use crate::wire::fields::Fields;
use crate::wire::kv_transfer::KvTransferParams;
use crate::wire::logprobs::{InOrder, Ranked, Spelling, ranked};
use crate::wire::piece::Piece;
use crate::wire::prompts::{self, Prompts};
use crate::wire::sampling::{Sampling, token_limit, top_count};
use crate::wire::structure::{Grammar, Structure};

pub(super) const ID_PREFIX: &str = "cmpl-";

#[derive(ToSchema)]
#[expect(dead_code, reason = "it describes the body, whose parts are taken one by one")]
struct CompletionRequest {
    #[serde(flatten)]
    own: CompletionFields,
    #[serde(flatten)]
    sampling: Sampling,
    #[serde(flatten)]
    structure: Structure,
    #[serde(flatten)]
    common: CommonFields,
}

#[derive(Deserialize, ToSchema)]
struct CompletionFields {
    prompt: Prompts,
    /// Absent is 16, and null is the rest of the context.
    #[serde(default = "sixteen")]
    max_tokens: Option<u64>,
    /// How many of the likeliest tokens to list beside each sampled one. -1 is all.
    logprobs: Option<i64>,
    /// Puts the prompt before the text, and its logprobs before theirs.
    echo: Option<bool>,
    /// Default: true.
    add_special_tokens: Option<bool>,
    /// Logprobs name tokens as `token_id:N`.
    return_tokens_as_token_ids: Option<bool>,
}

fn sixteen() -> Option<u64> {
    Some(16)
}

#[derive(Serialize, ToSchema)]
struct CompletionResponse {
    id: String,
    object: &'static str,
    created: u64,
    model: String,
    choices: Vec<CompletionChoice>,
    usage: Option<Usage>,
    kv_transfer_params: Option<KvTransferParams>,
}

#[derive(Serialize, ToSchema)]
struct CompletionChoice {
    index: usize,
    /// Empty if the model has no tokenizer.
    text: String,
    logprobs: Option<CompletionLogprobs>,
    token_ids: Option<Vec<u32>>,
    prompt_token_ids: Option<Vec<u32>>,
    #[serde(flatten)]
    prompt_scores: PromptScores,
    #[serde(flatten)]
    details: ChoiceDetails,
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
    (params.max_tokens, params.logprobs) =
        (token_limit(max_tokens), top_count(app, "logprobs", logprobs)?);
    let grammar = Structure::take(fields)?.apply(app, &mut params, None, fields)?;
    let wanted = Wanted::new(&mut params, "logprobs", fields);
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

    let (texts, prompts) = prompt.encode(app, &params, add_special_tokens != Some(false))?;
    prompts::check_reply_size(app, &prompts, &params, echo || envelope.returns_token_ids())?;
    let mut echo_offsets = Vec::new();
    for (text, ids) in texts.iter().zip(&prompts).filter(|_| echo && params.logprobs.is_some()) {
        let offsets =
            app.tokenizer("prompt")?.text_offsets(text, add_special_tokens != Some(false));
        let mut offsets = offsets.map_err(|error| ApiError::text("prompt", error))?;
        // A text that has its own BOS got no second one.
        echo_offsets.push(offsets.split_off(offsets.len() - ids.len()));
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
        wanted,
        grammar,
        n: params.n as usize,
        logprobs: params.logprobs.is_some(),
        returns_prompt_logprobs,
        returns_token_ids: envelope.returns_token_ids(),
        echoes: echo.then_some(echoes),
        echo_offsets,
        skip_special_tokens: params.skip_special_tokens,
        offsets: HashMap::new(),
    };
    let requests = prompts.into_iter().map(|ids| Request::new(ids, params.clone())).collect();
    Ok(Job { requests, envelope, dialect })
}

struct Completions {
    spelling: Spelling,
    wanted: Wanted,
    grammar: Grammar,
    n: usize,
    logprobs: bool,
    returns_prompt_logprobs: bool,
    returns_token_ids: bool,
    /// With `echo`, each prompt's text if it has one.
    echoes: Option<Vec<String>>,
    /// Where the tokens start in those, if they were sent as text and their logprobs are wanted.
    echo_offsets: Vec<Vec<usize>>,
    skip_special_tokens: bool,
    /// Of the choices that are being streamed.
    offsets: HashMap<usize, Offsets>,
}

/// Finds where each token starts in a text, in characters.
struct Offsets {
    text: Option<TextStream>,
    next: usize,
}

impl Offsets {
    fn new(spelling: &Spelling, context: &[u32], skip_special_tokens: bool, next: usize) -> Self {
        let options = Arc::new(TextOptions { skip_special_tokens, ..TextOptions::default() });
        Self {
            text: spelling
                .tokenizer
                .clone()
                .map(|tokenizer| TextStream::new(tokenizer, context, options)),
            next,
        }
    }

    fn advance(&mut self, id: u32) -> Result<usize, ApiError> {
        let start = self.next;
        let Some(text) = &mut self.text else { return Ok(start) };
        text.push(id).map_err(|error| ApiError::text("logprobs", error))?;
        self.next += text.take().chars().count();
        Ok(start)
    }
}

impl Completions {
    /// Lists a token. One that was not scored has no entries.
    fn list(
        &self,
        logprobs: &mut CompletionLogprobs,
        offset: usize,
        id: u32,
        entries: Option<Vec<Ranked>>,
    ) -> Result<(), ApiError> {
        logprobs.text_offset.push(offset);
        logprobs.tokens.push(self.spelling.name(id)?);
        // Of tokens with the same text, the map keeps the real one, or else the likeliest.
        let (mut top, mut names) = (Vec::new(), HashSet::new());
        for entry in entries.iter().flatten() {
            let name = self.spelling.name(entry.id)?;
            top.extend(names.insert(name.clone()).then_some((name, entry.logprob)));
        }
        logprobs.token_logprobs.push(top.first().map(|&(_, logprob)| logprob));
        logprobs.top_logprobs.push(entries.map(|_| InOrder(top)));
        Ok(())
    }
}

impl Dialect for Completions {
    type Choice = CompletionChoice;
    type Reply = CompletionResponse;
    const ID_PREFIX: &str = ID_PREFIX;
    const PARAM_NAMES: &[(&str, &str)] = &[("token_ids", "prompt")];

    fn take_grammar(&mut self) -> Grammar {
        std::mem::take(&mut self.grammar)
    }

    fn choice(&mut self, piece: Piece) -> Result<CompletionChoice, ApiError> {
        let entries: Vec<_> = self.wanted.entries(&piece).take_while(|_| self.logprobs).collect();
        let details = self.wanted.of_choice(&piece);
        let prompt_scores = match self.returns_prompt_logprobs {
            true => self.wanted.of_prompt(&piece, &self.spelling)?,
            false => PromptScores::default(),
        };
        let Piece {
            index,
            seed,
            prompt,
            prompt_logprobs,
            tokens,
            weight_versions,
            routed_experts,
            mut text,
            finish,
            ..
        } = piece;
        let echoed = prompt.filter(|_| self.echoes.is_some());
        let echo = echoed.and(self.echoes.as_ref()).and_then(|echoes| echoes.get(index / self.n));
        let echo = echo.map_or("", String::as_str);
        text.insert_str(0, echo);
        let mut logprobs = self.logprobs.then(CompletionLogprobs::default);
        if let Some(logprobs) = &mut logprobs {
            let mut offsets = self.offsets.remove(&index).unwrap_or_else(|| {
                Offsets::new(
                    &self.spelling,
                    prompt.unwrap_or_default(),
                    self.skip_special_tokens,
                    echo.chars().count(),
                )
            });
            let mut in_echo = Offsets::new(&self.spelling, &[], false, 0);
            let scores =
                prompt_logprobs.unwrap_or_default().iter().map(|own| Some(ranked(own).collect()));
            let scores = repeat_n(None, self.wanted.unscored).chain(scores);
            let mut as_sent = self.echo_offsets.get(index / self.n).into_iter().flatten();
            for (&id, entries) in echoed.unwrap_or_default().iter().zip(scores) {
                let offset = as_sent.next().map_or_else(|| in_echo.advance(id), |&at| Ok(at))?;
                self.list(logprobs, offset, id, entries)?;
            }
            for (token, entries) in zip(&tokens, entries) {
                self.list(logprobs, offsets.advance(token.id)?, token.id, Some(entries))?;
            }
            self.offsets.extend(finish.is_none().then_some((index, offsets)));
        }
        Ok(CompletionChoice {
            index,
            text,
            logprobs,
            token_ids: self
                .returns_token_ids
                .then(|| tokens.iter().map(|token| token.id).collect()),
            prompt_token_ids: prompt.filter(|_| self.returns_token_ids).map(Vec::from),
            prompt_scores,
            details,
            ending: Ending::new(finish, seed, weight_versions, routed_experts),
        })
    }

    fn reply(
        &mut self,
        identity: Identity,
        choices: Vec<CompletionChoice>,
        usage: Option<Usage>,
    ) -> CompletionResponse {
        let Identity { id, model, created, kv_transfer_params } = identity;
        CompletionResponse {
            id,
            object: "text_completion",
            created,
            model,
            choices,
            usage,
            kv_transfer_params,
        }
    }
}
