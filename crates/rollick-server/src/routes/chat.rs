//! OpenAI's chat completions, with vLLM's extensions.

use std::collections::HashMap;
use std::slice;
use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use rollick_core::Request;
use rollick_text::{ReasoningStream, Tokenizer};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use crate::app::App;
use crate::error::ApiError;
use crate::job::{self, Dialect, Job};
use crate::wire::body::Body;
use crate::wire::common::{CommonFields, Ending, Envelope, Identity, Usage};
use crate::wire::conversation::Conversation;
use crate::wire::details::{ChoiceDetails, PromptScores, Wanted};
use crate::wire::fields::Fields;
use crate::wire::kv_transfer::KvTransferParams;
use crate::wire::logprobs::{Ranked, Spelling};
use crate::wire::message::{Message, Reader, Rules, Thinking};
use crate::wire::piece::Piece;
use crate::wire::sampling::{Sampling, token_limit, top_count};
use crate::wire::structure::{Calls, Grammar, Structure};

pub(super) const ID_PREFIX: &str = "chatcmpl-";

#[derive(ToSchema)]
#[expect(dead_code, reason = "it describes the body, whose parts are taken one by one")]
struct ChatRequest {
    #[serde(flatten)]
    conversation: Conversation,
    #[serde(flatten)]
    own: ChatFields,
    #[serde(flatten)]
    sampling: Sampling,
    #[serde(flatten)]
    structure: Structure,
    #[serde(flatten)]
    common: CommonFields,
}

#[derive(Deserialize, ToSchema)]
struct ChatFields {
    #[schema(value_type = Vec<Object>)]
    messages: rollick_text::Messages,
    /// Overrides `max_tokens`.
    max_completion_tokens: Option<u64>,
    logprobs: Option<bool>,
    top_logprobs: Option<i64>,
    /// `auto`, `none`, `required`, or `{"type": "function", "function": {"name": ...}}`.
    #[schema(value_type = Option<Value>)]
    tool_choice: Option<Value>,
    /// False returns only a choice's first call.
    parallel_tool_calls: Option<bool>,
    /// False leaves out `reasoning`.
    include_reasoning: Option<bool>,
    /// Logprobs name tokens as `token_id:N`.
    return_tokens_as_token_ids: Option<bool>,
}

#[derive(Serialize, ToSchema)]
struct ChatResponse {
    id: String,
    object: &'static str,
    created: u64,
    model: String,
    choices: Vec<ChatChoice>,
    usage: Option<Usage>,
    /// In a stream, on the first chunk.
    prompt_token_ids: Option<Vec<u32>>,
    #[serde(flatten)]
    prompt_scores: PromptScores,
    kv_transfer_params: Option<KvTransferParams>,
}

#[derive(Serialize, ToSchema)]
struct ChatChoice {
    index: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    message: Option<Message>,
    /// In place of `message`, in a stream.
    #[serde(skip_serializing_if = "Option::is_none")]
    delta: Option<Message>,
    logprobs: Option<ChatLogprobs>,
    token_ids: Option<Vec<u32>>,
    #[serde(flatten)]
    details: ChoiceDetails,
    #[serde(flatten)]
    ending: Ending,
}

#[derive(Serialize, ToSchema)]
struct ChatLogprobs {
    content: Vec<ChatPosition>,
}

#[derive(Serialize, ToSchema)]
struct ChatPosition {
    #[serde(flatten)]
    sampled: ChatEntry,
    /// The likeliest tokens, best first.
    top_logprobs: Vec<ChatEntry>,
}

#[derive(Serialize, ToSchema)]
struct ChatEntry {
    token: String,
    token_id: u32,
    logprob: f32,
    #[schema(value_type = Option<Vec<u32>>)]
    bytes: Option<Vec<u8>>,
}

/// Answer a conversation
#[utoipa::path(post, path = "/v1/chat/completions", request_body = ChatRequest, responses(
    (status = 200, description = "The reply, or a stream of such chunks", content((ChatResponse = "application/json"), (String = "text/event-stream"))),
    (status = "default", description = "A refusal", body = ApiError),
))]
pub(super) async fn chat(State(app): State<Arc<App>>, body: Body) -> Result<Response, ApiError> {
    job::run(app, body, parse).await
}

fn parse(app: &App, fields: &mut Fields) -> Result<Job<Chat>, ApiError> {
    let envelope = Envelope::take(app, fields)?;
    let conversation: Conversation = fields.take()?;
    let ChatFields {
        messages,
        max_completion_tokens,
        logprobs,
        top_logprobs,
        tool_choice,
        parallel_tool_calls,
        include_reasoning,
        return_tokens_as_token_ids,
    } = fields.take()?;
    let mut params = Sampling::take_openai(app, fields)?;
    if max_completion_tokens == Some(0) {
        return Err(ApiError::bad_request("max_completion_tokens", "must be at least 1"));
    }
    params.max_tokens = token_limit(max_completion_tokens).or(params.max_tokens);
    params.logprobs = match (logprobs, top_count(app, "top_logprobs", top_logprobs)?) {
        (Some(true), count) => count.or(Some(0)),
        (_, Some(1..)) => {
            return Err(ApiError::bad_request("top_logprobs", "needs logprobs to be true"));
        }
        _ => None,
    };

    let tokenizer = app.tokenizer("messages")?;
    let offered = conversation.tools.as_deref().unwrap_or_default();
    let (tools, is_required) = callable(offered, tool_choice.as_ref())?;
    let unreadable = || {
        let problem = "is not supported with this model's chat template, only with the formats of Hermes, Qwen, Llama 3 and Mistral";
        ApiError::bad_request("tools", problem)
    };
    let format =
        (!tools.is_empty()).then(|| tokenizer.tool_format().ok_or_else(unreadable)).transpose()?;
    // As with OpenAI, a named tool is called once.
    let is_named = tool_choice.is_some_and(|choice| choice.is_object());
    let parallel = parallel_tool_calls != Some(false) && !is_named;
    let calls = format.map(|format| Calls { tokenizer, format, tools, is_required, parallel });
    let grammar = Structure::take(fields)?.apply(app, &mut params, calls, fields)?;
    let tools = format.map(|format| (format, tools.into()));
    let thinking = match (app.config.reasoning_parser, include_reasoning) {
        (None, _) => Thinking::InContent,
        (Some(_), Some(false)) => Thinking::Dropped,
        (Some(_), _) => Thinking::Apart,
    };
    // The tags around a call or a thought may be special tokens.
    let is_special = |tag| tokenizer.special_token_id(tag).is_some();
    let needs_tags =
        thinking != Thinking::InContent && ReasoningStream::TAGS.into_iter().any(is_special);
    params.skip_special_tokens &= tools.is_none() && !needs_tags;

    let continues = conversation.continues();
    let token_ids = conversation.encode(app, &messages, fields)?;
    let mut begun = begun(tokenizer, &token_ids, messages.last().filter(|_| continues))?;
    // The grammar and the reader must agree on where the answer starts.
    if let Some(own) = &mut params.structured_outputs {
        if ReasoningStream::new(&begun, false).is_over() {
            own.after_thinking = Some(false);
        } else if own.after_thinking == Some(false) && !begun.is_empty() {
            begun += ReasoningStream::TAGS[1];
        }
    }
    let rules = Rules {
        thinking,
        begun,
        tools,
        max_calls: if parallel { usize::MAX } else { 1 },
        streams: envelope.streams(),
    };
    let dialect = Chat {
        wanted: Wanted::new(&mut params, "top_logprobs", fields),
        grammar,
        top_logprobs: params.logprobs.unwrap_or(0) as usize,
        spelling: Spelling {
            tokenizer: Some(tokenizer.clone()),
            as_ids: return_tokens_as_token_ids == Some(true),
        },
        logprobs: params.logprobs.is_some(),
        returns_token_ids: envelope.returns_token_ids(),
        rules,
        readers: HashMap::new(),
        prompt_token_ids: envelope.returns_token_ids().then(|| token_ids.clone()),
        prompt_scores: PromptScores::default(),
    };
    Ok(Job { requests: vec![Request::new(token_ids, params)], envelope, dialect })
}

/// The tools that the reply may call, and whether it must.
fn callable<'a>(
    tools: &'a [Value],
    choice: Option<&Value>,
) -> Result<(&'a [Value], bool), ApiError> {
    let refusal = |problem| Err(ApiError::bad_request("tool_choice", problem));
    let Some(choice) = choice else { return Ok((tools, false)) };
    let name = &choice["function"]["name"];
    match choice.as_str() {
        Some("auto") => Ok((tools, false)),
        Some("none") => Ok((&[], false)),
        Some("required") if tools.is_empty() => refusal("requires a call, and there are no tools"),
        Some("required") => Ok((tools, true)),
        None if name.is_string() => {
            match tools.iter().find(|tool| tool.get("function").unwrap_or(tool)["name"] == *name) {
                Some(tool) => Ok((slice::from_ref(tool), true)),
                None => refusal("names a function that is not among the tools"),
            }
        }
        _ => refusal("must be auto, none, required, or an object that names a function"),
    }
}

/// What the prompt has of the reply: a message that is to go on, or the tag that opens a thought.
fn begun(
    tokenizer: &Tokenizer,
    prompt: &[u32],
    unfinished: Option<&Value>,
) -> Result<String, ApiError> {
    if let Some(content) = unfinished.map(|message| &message["content"]) {
        let parts = content.as_array().map_or(slice::from_ref(content), Vec::as_slice);
        let text: String = parts.iter().filter_map(|p| p.as_str().or(p["text"].as_str())).collect();
        if !text.is_empty() {
            return Ok(text);
        }
    }
    // Enough for the tag and its line ends, even at a byte a token.
    let end = tokenizer.decode(&prompt[prompt.len().saturating_sub(16)..], false);
    let end = end.map_err(|error| ApiError::text("messages", error))?;
    let [open, _] = ReasoningStream::TAGS;
    Ok(if end.trim_end().ends_with(open) { open } else { "" }.into())
}

struct Chat {
    spelling: Spelling,
    wanted: Wanted,
    grammar: Grammar,
    top_logprobs: usize,
    logprobs: bool,
    returns_token_ids: bool,
    rules: Rules,
    /// By choice.
    readers: HashMap<usize, Reader>,
    // Held until the first reply.
    prompt_token_ids: Option<Vec<u32>>,
    prompt_scores: PromptScores,
}

impl Chat {
    fn position(&self, mut entries: Vec<Ranked>) -> Result<ChatPosition, ApiError> {
        let entry = |Ranked { id, logprob, .. }| {
            Ok(ChatEntry {
                token: self.spelling.name(id)?,
                token_id: id,
                logprob,
                bytes: self.spelling.bytes(id)?,
            })
        };
        let sampled = entry(entries[0])?;
        if !self.wanted.lists_chosen_ids() {
            entries.sort_by_key(|entry| entry.rank);
            entries.truncate(self.top_logprobs);
        }
        let top_logprobs = entries.into_iter().map(entry).collect::<Result<_, ApiError>>()?;
        Ok(ChatPosition { sampled, top_logprobs })
    }
}

impl Dialect for Chat {
    type Choice = ChatChoice;
    type Reply = ChatResponse;
    const ID_PREFIX: &str = ID_PREFIX;
    const PARAM_NAMES: &[(&str, &str)] = &[("token_ids", "messages"), ("logprobs", "top_logprobs")];
    // OpenAI's client counts the logprobs of a later choice's first chunk twice.
    const OPENS_CHOICES: bool = true;

    fn take_grammar(&mut self) -> Grammar {
        std::mem::take(&mut self.grammar)
    }

    fn choice(&mut self, piece: Piece) -> Result<ChatChoice, ApiError> {
        if piece.index == 0 {
            self.prompt_scores = self.wanted.of_prompt(&piece, &self.spelling)?;
        }
        let streams = self.rules.streams;
        let has_logprobs = self.logprobs && !(streams && piece.prompt.is_some());
        let content = has_logprobs
            .then(|| self.wanted.entries(&piece).map(|entries| self.position(entries)).collect());
        let details = self.wanted.of_choice(&piece);
        let Piece {
            index,
            seed,
            prompt,
            tokens,
            weight_versions,
            routed_experts,
            text,
            finish,
            ..
        } = piece;
        let reader = self.readers.entry(index).or_insert_with(|| Reader::new(&self.rules));
        let mut message = reader.read(&self.rules, text, finish.is_some());
        message.role = prompt.map(|_| "assistant");
        let mut ending = Ending::new(finish, seed, weight_versions, routed_experts);
        if reader.call_count > 0 && ending.finish_reason == Some("stop") {
            ending.finish_reason = Some("tool_calls");
        }
        let (message, delta) = if streams { (None, Some(message)) } else { (Some(message), None) };
        Ok(ChatChoice {
            index,
            message,
            delta,
            logprobs: content.transpose()?.map(|content| ChatLogprobs { content }),
            token_ids: self
                .returns_token_ids
                .then(|| tokens.iter().map(|token| token.id).collect()),
            details,
            ending,
        })
    }

    fn reply(
        &mut self,
        identity: Identity,
        choices: Vec<ChatChoice>,
        usage: Option<Usage>,
    ) -> ChatResponse {
        let Identity { id, model, created, kv_transfer_params } = identity;
        let object = if self.rules.streams { "chat.completion.chunk" } else { "chat.completion" };
        let (prompt_token_ids, prompt_scores) =
            (self.prompt_token_ids.take(), std::mem::take(&mut self.prompt_scores));
        ChatResponse {
            id,
            object,
            created,
            model,
            choices,
            usage,
            prompt_token_ids,
            prompt_scores,
            kv_transfer_params,
        }
    }
}
