//! The body of `/generate`, as engine requests.

use std::sync::Arc;

use axum::extract::State;
use axum::http::StatusCode;
use axum::response::Response;
use rollick_core::{Adapter, Request, SamplingParams};
use serde::de::{DeserializeOwned, Error, IgnoredAny};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;
use utoipa::ToSchema;

use super::reply::{Results, SglangReply, Wanted};
use super::sampling::{Sampling, SglangSampling};
use crate::app::App;
use crate::error::ApiError;
use crate::job::{self, Job};
use crate::wire::body::Body;
use crate::wire::common::{Envelope, MAX_REQUEST_ID_BYTES, Strings, random_id};
use crate::wire::fields::Fields;
use crate::wire::prompts::{Prompts, check_reply_size};

/// What SGLang would act on and Rollick cannot, each with a value that asks for nothing.
const UNSUPPORTED: &[(&str, &str)] = &[
    ("audio_data", ""),
    ("background", ""),
    ("bidir_prefix_len", "0"),
    ("bootstrap_host", ""),
    ("bootstrap_port", ""),
    ("bootstrap_room", ""),
    ("custom_logit_processor", ""),
    ("decision_layout", ""),
    ("image_data", ""),
    ("input_embeds", ""),
    ("lora_id", ""),
    ("max_thinking_tokens", ""),
    ("multi_item_delimiter_indices", ""),
    ("positional_embed_overrides", ""),
    ("return_bytes", ""),
    ("return_entropy", ""),
    ("return_flat_raw_output_top_logprobs", ""),
    ("return_flat_raw_sampling_mask", ""),
    ("return_flat_raw_sampling_mask_b64", ""),
    ("return_flat_raw_top_logprobs", ""),
    ("return_flat_raw_top_logprobs_b64", ""),
    ("return_hidden_states", ""),
    ("return_indexer_topk", ""),
    ("return_sampling_mask", ""),
    ("sampling_logprobs_mode", ""),
    ("session_params", ""),
    ("token_ids_logprob", ""),
    ("token_ids_logprob_rows", ""),
    ("video_data", ""),
    ("watermark", ""),
];

#[derive(ToSchema)]
#[expect(dead_code, reason = "it describes the body, whose parts are taken one by one")]
struct SglangRequest {
    #[serde(flatten)]
    fields: SglangFields,
    sampling_params: Option<OneOrEach<SglangSampling>>,
}

#[derive(Deserialize, ToSchema)]
struct SglangFields {
    /// One prompt, or a batch.
    #[schema(value_type = Option<IdPrompts>)]
    input_ids: Option<Prompts>,
    /// In place of `input_ids`.
    text: Option<Strings>,
    /// The id of the reply. For a batch, a list, or a stem to which `_0`, `_1` and so on are added.
    rid: Option<Strings>,
    /// Each chunk repeats all of its sample so far.
    stream: Option<bool>,
    return_logprob: Option<OneOrEach<bool>>,
    /// Scores the prompt from this position on. The default, -1, scores none of it.
    logprob_start_len: Option<OneOrEach<i64>>,
    top_logprobs_num: Option<OneOrEach<u32>>,
    return_text_in_logprobs: Option<bool>,
    return_prompt_token_ids: Option<bool>,
    /// The default is whether the server records them.
    return_routed_experts: Option<bool>,
    /// Leaves this many prompt tokens out of `routed_experts`.
    routed_experts_start_len: Option<u32>,
    /// Higher runs first.
    priority: Option<i64>,
    /// Only requests with the same salt share cached prefixes.
    cache_salt: Option<String>,
    /// Joins `cache_salt`.
    extra_key: Option<String>,
    /// If given, the served model's name or an adapter's.
    model: Option<String>,
    /// The name of a loaded adapter, for all of the prompts.
    lora_path: Option<String>,
}

#[derive(ToSchema)]
#[serde(untagged)]
#[expect(dead_code, reason = "it describes the part of `Prompts` that is ids")]
enum IdPrompts {
    One(Vec<u32>),
    Many(Vec<Vec<u32>>),
}

/// Hints for SGLang's logs and routers, which change no result. The stock router adds the first two.
#[derive(Deserialize)]
#[expect(dead_code, reason = "taking them is all that they need")]
struct Hints {
    log_metrics: Option<bool>,
    no_logs: Option<bool>,
    conversation_id: Option<String>,
    routing_key: Option<String>,
}

/// One value for every prompt, or a list with one for each.
#[derive(ToSchema)]
#[serde(untagged)]
enum OneOrEach<T> {
    One(T),
    Each(Vec<T>),
}

/// An untagged derive would buffer the list, and hide why a value is wrong.
impl<'de, T: DeserializeOwned> Deserialize<'de> for OneOrEach<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let json = Box::<RawValue>::deserialize(deserializer)?;
        match json.get() {
            list if list.starts_with('[') => serde_json::from_str(list).map(Self::Each),
            one => serde_json::from_str(one).map(Self::One),
        }
        .map_err(D::Error::custom)
    }
}

fn for_each<T: Clone>(
    param: &str,
    given: Option<OneOrEach<T>>,
    default: T,
    prompts: usize,
) -> Result<Vec<T>, ApiError> {
    match given.unwrap_or(OneOrEach::One(default)) {
        OneOrEach::One(value) => Ok(vec![value; prompts]),
        OneOrEach::Each(values) => check_count(param, values.len(), prompts).map(|()| values),
    }
}

fn check_count(param: &str, count: usize, prompts: usize) -> Result<(), ApiError> {
    if count == prompts {
        return Ok(());
    }
    Err(ApiError::bad_request(param, &format!("has {count} entries for {prompts} prompts")))
}

/// Sample from text or token ids, as SGLang does
#[utoipa::path(post, path = "/generate", request_body = SglangRequest, responses(
    (status = 200, description = "The reply, or a stream of results", content((SglangReply = "application/json"), (String = "text/event-stream"))),
    (status = "default", description = "A refusal", body = ApiError),
))]
pub(super) async fn sglang_generate(
    State(app): State<Arc<App>>,
    body: Body,
) -> Result<Response, ApiError> {
    job::run(app.clone(), body, move |_, fields| parse(app, fields)).await
}

fn parse(app: Arc<App>, fields: &mut Fields) -> Result<Job<Results>, ApiError> {
    fields.refuse(UNSUPPORTED)?;
    fields.take::<Hints>()?;
    let given: SglangFields = fields.take()?;
    let adapter = adapter(&app, given.lora_path.as_deref(), given.model.as_deref())?;
    let (batch, prompts) = prompts(&app, fields, given.input_ids, given.text)?;
    let (count, stream) = (prompts.len(), given.stream == Some(true));
    let (prompts, samplings) = samplings(&app, fields, prompts)?;
    let (job_id, ids) = ids(given.rid, batch, count)?;

    let recorded = app.engine.info().routing.is_some();
    // The stock router drops the field, so the server's flag has to be enough.
    let experts = given.return_routed_experts.unwrap_or(recorded);
    if experts && !recorded {
        let problem = "needs a server that was started with --enable-return-routed-experts";
        return Err(ApiError::bad_request("return_routed_experts", problem));
    }
    let experts_start = given.routed_experts_start_len.unwrap_or(0);
    if experts_start > 0 && !experts {
        fields.ignore("routed_experts_start_len".into());
    }
    let spell = given.return_text_in_logprobs == Some(true);
    let tokenizer = spell.then(|| app.tokenizer("return_text_in_logprobs").cloned()).transpose()?;
    let logprobs = for_each("return_logprob", given.return_logprob, false, count)?;
    let starts = for_each("logprob_start_len", given.logprob_start_len, -1, count)?;
    let tops = for_each("top_logprobs_num", given.top_logprobs_num, 0, count)?;
    if !logprobs.contains(&true) {
        let asked = [
            ("logprob_start_len", starts.iter().any(|&start| start >= 0)),
            ("top_logprobs_num", tops.iter().any(|&top| top > 0)),
            ("return_text_in_logprobs", spell),
        ];
        asked.iter().filter(|(_, asked)| *asked).for_each(|&(name, _)| fields.ignore(name.into()));
    }

    let (mut all_params, mut wanted) = (Vec::new(), Vec::new());
    for (index, (sampling, id)) in samplings.into_iter().zip(ids).enumerate() {
        let Sampling { mut params, masks, stream_interval } = sampling;
        let start = logprobs[index].then_some(starts[index]);
        let logprobs_from = ask_for_logprobs(&mut params, &prompts[index], start, tops[index])?;
        if stream && params.prompt_logprobs.is_some() {
            let problem = "cannot score a prompt: leave out logprob_start_len, and ask for a token";
            return Err(ApiError::bad_request("stream", problem));
        }
        params.routed_experts_prompt_start = if experts { experts_start } else { 0 };
        wanted.push(Wanted { id, logprobs_from, top: tops[index] > 0, masks, stream_interval });
        all_params.push(params);
    }
    let prompt_ids = given.return_prompt_token_ids == Some(true);
    check_reply_size(&app, &prompts, &widest(&all_params), prompt_ids)?;

    let mut envelope = Envelope::new(job_id, stream);
    envelope.adapter = adapter;
    envelope.priority = given.priority.map(i64::saturating_neg);
    envelope.cache_salt = match (given.cache_salt, given.extra_key) {
        // The length keeps different pairs apart.
        (Some(salt), Some(key)) => Some(format!("{}:{salt}{key}", salt.len())),
        (salt, key) => salt.or(key),
    };
    let n = all_params[0].n as usize;
    let mut dialect = Results::new(app, wanted, n, batch || n > 1, stream);
    (dialect.tokenizer, dialect.experts, dialect.prompt_ids) = (tokenizer, experts, prompt_ids);
    let requests = prompts.into_iter().zip(all_params).map(|(ids, own)| Request::new(ids, own));
    Ok(Job { requests: requests.collect(), envelope, dialect })
}

fn adapter(
    app: &App,
    lora_path: Option<&str>,
    model: Option<&str>,
) -> Result<Option<Adapter>, ApiError> {
    match (lora_path, app.check_model(model)?) {
        (None | Some(""), of_model) => Ok(of_model),
        (Some(_), Some(_)) => {
            Err(ApiError::bad_request("lora_path", "and model both name an adapter"))
        }
        (Some(name), None) => (app.engine.adapter(name).map(Some))
            .map_err(|error| ApiError::new(StatusCode::BAD_REQUEST, Some("lora_path"), error)),
    }
}

/// Whether they are a batch, and the ids of each. There is at least one.
fn prompts(
    app: &App,
    fields: &mut Fields,
    input_ids: Option<Prompts>,
    text: Option<Strings>,
) -> Result<(bool, Vec<Vec<u32>>), ApiError> {
    if input_ids.is_some() && text.is_some() {
        fields.ignore("text".into());
    }
    let encode = |text: &String| {
        let (ids, most) = (app.encode("text", text, true)?, app.engine.info().limits.max_model_len);
        // Before any more is tokenized.
        if ids.len() > most {
            let problem = format!(
                "has {} tokens, and the maximum context length is {most} tokens",
                ids.len()
            );
            return Err(ApiError::bad_request("text", &problem));
        }
        Ok(ids)
    };
    match (input_ids, text) {
        (Some(Prompts::Ids(ids)), _) => Ok((false, vec![ids])),
        (Some(Prompts::IdLists(lists)), _) => {
            app.queue.check_size(lists.len()).map(|()| (true, lists))
        }
        (Some(_), _) => Err(ApiError::bad_request("input_ids", "must be ids, or lists of ids")),
        (None, Some(Strings::One(text))) => Ok((false, vec![encode(&text)?])),
        (None, Some(Strings::Many(texts))) if !texts.is_empty() => {
            app.queue.check_size(texts.len())?;
            Ok((true, texts.iter().map(encode).collect::<Result<_, _>>()?))
        }
        (None, Some(_)) => Err(ApiError::bad_request("text", "is an empty list")),
        (None, None) => Err(ApiError::bad_request("input_ids", "is missing, and so is text")),
    }
}

/// Gives back the prompts, with the sampling of each.
fn samplings(
    app: &App,
    fields: &mut Fields,
    prompts: Vec<Vec<u32>>,
) -> Result<(Vec<Vec<u32>>, Vec<Sampling>), ApiError> {
    const NAME: &str = "sampling_params";
    let listed = fields.raw(NAME).and_then(|json| serde_json::from_str(json).ok());
    let Some(count) = listed.map(|list: Vec<IgnoredAny>| list.len()) else {
        let shared = fields.nested(NAME, |fields| Sampling::take(app, fields))?;
        // This checks what the copies would take.
        let (_, prompts) = Prompts::IdLists(prompts).encode(app, &shared.params, false)?;
        let copies = vec![shared; prompts.len()];
        return Ok((prompts, copies));
    };
    check_count(NAME, count, prompts.len())?;
    let each = fields.nested_list(NAME, |fields| Sampling::take(app, fields))?;
    if each.iter().any(|sampling| sampling.params.n != each[0].params.n) {
        return Err(ApiError::bad_request("n", "must be the same for every prompt"));
    }
    Ok((prompts, each))
}

/// The id of the whole job if it has one, and that of each prompt.
fn ids(
    rid: Option<Strings>,
    batch: bool,
    count: usize,
) -> Result<(Option<String>, Vec<String>), ApiError> {
    let check = |id: &String| match id.len() {
        ..=MAX_REQUEST_ID_BYTES => Ok(()),
        _ => Err(ApiError::bad_request("rid", &format!("has over {MAX_REQUEST_ID_BYTES} bytes"))),
    };
    match rid.unwrap_or_else(|| Strings::One(random_id())) {
        Strings::One(id) => {
            check(&id)?;
            let own = |index| if batch { format!("{id}_{index}") } else { id.clone() };
            let ids = (0..count).map(own).collect();
            Ok((Some(id), ids))
        }
        Strings::Many(ids) => {
            check_count("rid", ids.len(), count)?;
            ids.iter().try_for_each(check)?;
            Ok((None, ids))
        }
    }
}

/// Returns the first position of the prompt to list. `start` is `None` without `return_logprob`.
fn ask_for_logprobs(
    params: &mut SamplingParams,
    prompt: &[u32],
    start: Option<i64>,
    top: u32,
) -> Result<Option<usize>, ApiError> {
    let len = prompt.len();
    let position = |start| match usize::try_from(start) {
        Ok(start) if start <= len => Ok(start),
        _ if start == -1 => Ok(len),
        _ => {
            let problem = format!("must be -1, or 0 to the prompt's {len} tokens, got {start}");
            Err(ApiError::bad_request("logprob_start_len", &problem))
        }
    };
    let start = start.map(position).transpose()?;
    params.logprobs = start.map(|_| top);
    // The first listed token has no logprob. The engine takes a limit of 0 only with scoring.
    if start.is_some_and(|start| start + 1 < len) || params.max_tokens == Some(0) {
        params.prompt_logprobs = Some(params.logprobs.unwrap_or(0));
    }
    Ok(start)
}

/// Parameters that ask for as much as any of these do.
fn widest(all: &[SamplingParams]) -> SamplingParams {
    SamplingParams {
        n: all[0].n,
        routed_experts_prompt_start: all[0].routed_experts_prompt_start,
        max_tokens: all.iter().map(|params| params.max_tokens.unwrap_or(u32::MAX)).max(),
        logprobs: all.iter().filter_map(|params| params.logprobs).max(),
        prompt_logprobs: all.iter().filter_map(|params| params.prompt_logprobs).max(),
        ..SamplingParams::default()
    }
}
