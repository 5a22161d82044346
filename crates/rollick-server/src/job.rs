//! Runs a route's requests, and answers whole or as a stream.

use std::convert::Infallible;
use std::iter::zip;
use std::sync::Arc;

use axum::body::Bytes;
use axum::http::header::CONTENT_TYPE;
use axum::response::sse::{Event as Message, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::future::try_join_all;
use futures_util::stream::{self, BoxStream, SelectAll, StreamExt};
use rollick_core::Request;
use rollick_engine::{
    Charge, Engine, EngineError, Event, Handoff, Pending, RequestOutput, Streaming,
};
use serde::Serialize;
use tokio::task::spawn_blocking;

use crate::app::App;
use crate::error::ApiError;
use crate::queue::Place;
use crate::wire::body::{Body, report_ignored};
use crate::wire::common::{Envelope, Identity, StreamOptions, Usage};
use crate::wire::fields::Fields;
use crate::wire::kv_transfer::Split;
use crate::wire::piece::Piece;
use crate::wire::structure::{Grammar, STRICT};

/// How a route writes its replies.
pub(crate) trait Dialect: Send + 'static {
    type Choice: Send;
    type Reply: Serialize;
    const ID_PREFIX: &str;
    /// The route's names for the engine's fields, for errors.
    const PARAM_NAMES: &[(&str, &str)] = &[];
    /// Another object that may hold `kv_transfer_params`.
    const KV_PATH: &[&str] = &[];
    /// Whether it takes `kv_transfer_params` at all.
    const SPLITS: bool = true;
    /// Whether a stream begins each choice with a piece that has no tokens.
    const OPENS_CHOICES: bool = false;

    fn take_grammar(&mut self) -> Grammar {
        Grammar::default()
    }
    /// An id by which one prompt of the job can be aborted alone.
    fn prompt_id(&self, _prompt: usize) -> Option<String> {
        None
    }
    fn choice(&mut self, piece: Piece) -> Result<Self::Choice, ApiError>;
    /// False keeps a choice out of a stream, since a later one will repeat it.
    fn is_due(_choice: &Self::Choice) -> bool {
        true
    }
    /// A whole reply or a chunk.
    fn reply(
        &mut self,
        identity: Identity,
        choices: Vec<Self::Choice>,
        usage: Option<Usage>,
    ) -> Self::Reply;
}

pub(crate) struct Job<D> {
    /// They have the same `n`.
    pub requests: Vec<Request>,
    pub envelope: Envelope,
    pub dialect: D,
}

/// A client that leaves drops this future or its stream, and with it the requests.
pub(crate) async fn run<D: Dialect>(
    app: Arc<App>,
    body: Body,
    parse: impl FnOnce(&App, &mut Fields) -> Result<Job<D>, ApiError> + Send + 'static,
) -> Result<Response, ApiError> {
    let headers = body.headers.clone();
    let parse = move |app: &App, fields: &mut Fields| {
        let split = D::SPLITS.then(|| Split::take(app, fields, D::KV_PATH)).transpose()?;
        Ok((split.unwrap_or_default(), parse(app, fields)?))
    };
    let (mut ignored, (mut split, job)) = body.parse(app.clone(), parse).await?;
    let Job { mut requests, mut envelope, mut dialect } = job;
    envelope.read_headers(&headers)?;
    let options = envelope.stream_options()?;
    for request in &mut requests {
        envelope.fill_in(request);
        if options.is_some() && request.params.prompt_logprobs.is_some() {
            return Err(ApiError::bad_request("prompt_logprobs", "cannot be streamed"));
        }
    }
    let mut identity = envelope.identity(D::ID_PREFIX, &app.model_name)?;
    let place = app.queue.enter(&identity.id, &requests)?;
    let grammar = dialect.take_grammar();
    let names = [D::PARAM_NAMES, &[("structured_outputs", grammar.field)]].concat();
    if grammar.has_fallbacks() {
        let loosen = move |engine: &Engine| (grammar.loosen(engine, &mut requests[0]), requests);
        let is_looser;
        (is_looser, requests) = compiling(&app, loosen).await?;
        if is_looser {
            report_ignored(&app, &mut ignored, STRICT);
        }
    }
    let refusal = |error| ApiError::renamed(error, &names);
    let handoffs = split.begin(&requests, options.is_some())?;

    let response = if let Some(options) = options {
        let n = requests[0].params.n as usize;
        let prompts = requests.iter().map(|request| request.token_ids.clone()).collect();
        let streams =
            submit(&app, requests, handoffs, Engine::stream_with).await?.map_err(refusal)?;
        place.register(streams.iter().map(Streaming::abort_handle).collect(), |i| {
            dialect.prompt_id(i)
        });
        // A pause that overtakes the request must be its status, and not an event after a 200.
        try_join_all(streams.iter().map(Streaming::accepted)).await?;
        Chunks::new(dialect, identity, options, (prompts, n), streams, place).into_response()
    } else {
        let pending =
            submit(&app, requests, handoffs, Engine::submit_with).await?.map_err(refusal)?;
        place.register(pending.iter().map(Pending::abort_handle).collect(), |i| {
            dialect.prompt_id(i)
        });
        let finish = async |(index, pending): (usize, Pending)| {
            let mut output = pending.output().await?;
            Ok::<_, EngineError>((split.lease(index, &mut output), output))
        };
        let finished = try_join_all(pending.into_iter().enumerate().map(finish)).await?;
        let (ids, outputs): (Vec<_>, Vec<_>) = finished.into_iter().unzip();
        let ids: Option<_> = ids.into_iter().collect();
        identity.kv_transfer_params = ids.and_then(|ids| split.ticket(ids));
        // A reply may be large enough to hold up other connections.
        spawn_blocking(move || whole(&app, dialect, identity, outputs)).await??
    };
    Ok((ignored, response).into_response())
}

/// Runs work that may compile a grammar. It holds up no connection, and leaves threads free for the
/// requests that have none.
async fn compiling<T: Send + 'static>(
    app: &Arc<App>,
    work: impl FnOnce(&Engine) -> T + Send + 'static,
) -> Result<T, ApiError> {
    let turn = app.compiling.clone().acquire_owned().await.expect("it is never closed");
    let app = app.clone();
    Ok(spawn_blocking(move || (work(&app.engine), turn).0).await?)
}

async fn submit<T: Send + 'static>(
    app: &Arc<App>,
    requests: Vec<Request>,
    handoffs: Vec<Handoff>,
    submit: fn(&Engine, Request, Handoff) -> Result<T, EngineError>,
) -> Result<Result<Vec<T>, EngineError>, ApiError> {
    let is_guided = requests.iter().any(|request| request.params.guided_by().is_some());
    let all = move |engine: &Engine| {
        zip(requests, handoffs).map(|(own, kv)| submit(engine, own, kv)).collect()
    };
    if is_guided { compiling(app, all).await } else { Ok(all(&app.engine)) }
}

fn whole<D: Dialect>(
    app: &App,
    mut dialect: D,
    identity: Identity,
    mut outputs: Vec<RequestOutput>,
) -> Result<Response, ApiError> {
    let (mut choices, mut usage) = (Vec::new(), Usage::default());
    // They stay until the JSON is charged, so that their results count all the while.
    for output in &mut outputs {
        usage.add(output.prompt_token_ids.len(), output.cached_tokens, 0);
        for completion in std::mem::take(&mut output.completions) {
            usage.add(0, 0, completion.tokens.len());
            choices.push(dialect.choice(Piece {
                index: choices.len(),
                seed: completion.seed,
                prompt: Some(&output.prompt_token_ids),
                prompt_logprobs: output.prompt_logprobs.as_deref(),
                text: output.text(&completion)?.unwrap_or_default(),
                finish: Some(completion.finish()),
                prompt_details: &output.prompt_details,
                tokens: completion.tokens,
                details: completion.details,
                weight_versions: completion.weight_versions,
                routed_experts: completion.routed_experts,
                cached_tokens: output.cached_tokens,
            })?);
        }
    }
    let json = serde_json::to_vec(&dialect.reply(identity, choices, Some(usage)));
    let json = json.expect("replies are plain data");
    let body = Bytes::from_owner(Unread { _charge: app.engine.charge(json.len()), json });
    Ok(([(CONTENT_TYPE, "application/json")], body).into_response())
}

/// A reply, which counts towards the server's results until the client has it.
struct Unread {
    json: Vec<u8>,
    _charge: Charge,
}

impl AsRef<[u8]> for Unread {
    fn as_ref(&self) -> &[u8] {
        &self.json
    }
}

/// A stream in progress. It makes a chunk only when the client takes one.
struct Chunks<D> {
    dialect: D,
    identity: Identity,
    options: StreamOptions,
    prompts: Vec<Vec<u32>>,
    n: usize,
    /// With the index of their prompt.
    events: SelectAll<BoxStream<'static, (usize, Result<Event, EngineError>)>>,
    /// Each choice's tokens so far, once it has had a chunk.
    counts: Vec<Option<usize>>,
    /// A choice's first event, while its opening goes out.
    put_off: Option<(usize, Result<Event, EngineError>)>,
    usage: Usage,
    over: bool,
    _place: Place,
}

impl<D: Dialect> Chunks<D> {
    fn new(
        dialect: D,
        identity: Identity,
        options: StreamOptions,
        (prompts, n): (Vec<Vec<u32>>, usize),
        streams: Vec<Streaming>,
        place: Place,
    ) -> Self {
        let events =
            stream::select_all(streams.into_iter().enumerate().map(|(prompt, streaming)| {
                let next = move |streaming: Option<Streaming>| async move {
                    let mut streaming = streaming?;
                    let event = streaming.next().await;
                    let rest = matches!(event, Ok(Event::Delta(_))).then_some(streaming);
                    Some(((prompt, event), rest))
                };
                stream::unfold(Some(streaming), next).boxed()
            }));
        let (counts, usage) = (vec![None; prompts.len() * n], Usage::default());
        Self {
            dialect,
            identity,
            options,
            prompts,
            n,
            events,
            counts,
            put_off: None,
            usage,
            over: false,
            _place: place,
        }
    }

    async fn next_event(&mut self) -> Option<(usize, Result<Event, EngineError>)> {
        if self.put_off.is_some() { self.put_off.take() } else { self.events.next().await }
    }

    async fn next(&mut self) -> Result<Option<D::Reply>, ApiError> {
        while let Some((prompt, event)) = self.next_event().await {
            let token_ids = &self.prompts[prompt];
            let delta = match event? {
                Event::Delta(delta) => delta,
                Event::Done(output) => {
                    self.usage.add(token_ids.len(), output.cached_tokens, 0);
                    continue;
                }
            };
            let (index, seed) = (prompt * self.n + delta.index, delta.seed);
            let first = self.counts[index].is_none();
            let empty =
                Piece { index, seed, prompt: first.then_some(token_ids), ..Piece::default() };
            let piece = if first && D::OPENS_CHOICES {
                self.put_off = Some((prompt, Ok(Event::Delta(delta))));
                empty
            } else {
                Piece {
                    tokens: delta.tokens,
                    details: delta.details,
                    text: delta.text.unwrap_or_default(),
                    finish: delta.finish,
                    weight_versions: delta.weight_versions,
                    routed_experts: delta.routed_experts,
                    cached_tokens: delta.cached_tokens,
                    ..empty
                }
            };
            let total_tokens = self.counts[index].unwrap_or(0) + piece.tokens.len();
            self.counts[index] = Some(total_tokens);
            self.usage.add(0, 0, piece.tokens.len());
            let choice = self.dialect.choice(piece)?;
            if !D::is_due(&choice) {
                continue;
            }
            let usage =
                self.options.continuous().then(|| Usage::new(token_ids.len(), total_tokens));
            return Ok(Some(self.dialect.reply(self.identity.clone(), vec![choice], usage)));
        }
        self.over = true;
        let usage = self.options.include_usage.unwrap_or(false).then_some(self.usage);
        Ok(usage.map(|usage| self.dialect.reply(self.identity.clone(), Vec::new(), Some(usage))))
    }

    fn into_response(self) -> Response {
        let messages = stream::unfold(self, |mut chunks| async move {
            if chunks.over {
                return None;
            }
            let message = match chunks.next().await {
                Ok(reply) => Message::default().json_data(reply?),
                Err(error) => {
                    chunks.over = true;
                    Message::default().json_data(error)
                }
            };
            Some((message.expect("replies are plain data"), chunks))
        });
        let done = stream::once(async { Message::default().data("[DONE]") });
        Sse::new(messages.chain(done).map(Ok::<_, Infallible>)).into_response()
    }
}
