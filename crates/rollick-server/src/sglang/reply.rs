//! The replies of `/generate`.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use base64::prelude::{BASE64_STANDARD, Engine as _};
use rollick_core::{Finish, FinishReason, StopReason, Token};
use rollick_engine::{RoutedExperts, WeightSpan};
use rollick_text::Tokenizer;
use serde::Serialize;
use serde_json::{Value, json};
use utoipa::ToSchema;

use crate::app::App;
use crate::error::ApiError;
use crate::job::Dialect;
use crate::wire::common::{Identity, Usage};
use crate::wire::logprobs::Spelling;
use crate::wire::piece::Piece;

/// Each chunk repeats its sample, so the next waits until that has grown by one part in this many.
/// A stream's size then grows with its length, and not with the square of it.
const GROWTH: usize = 256;

/// The logprob, the id, and with `return_text_in_logprobs` the text.
type Entry = (Option<f32>, u32, Option<String>);

#[derive(Serialize, ToSchema)]
#[serde(untagged)]
pub(super) enum SglangReply {
    One(Box<SglangResult>),
    /// For a batch, or for `n` above 1. Sample `j` of prompt `i` is at `i * n + j`.
    Many(Vec<SglangResult>),
}

#[derive(Clone, Default, Serialize, ToSchema)]
pub(super) struct SglangResult {
    text: String,
    output_ids: Vec<u32>,
    meta_info: MetaInfo,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_token_ids: Option<Vec<u32>>,
    /// In a stream of several samples, which one this is.
    #[serde(skip_serializing_if = "Option::is_none")]
    index: Option<usize>,
}

#[derive(Clone, Default, Serialize, ToSchema)]
struct MetaInfo {
    id: String,
    /// Its `type` is `stop`, `length` or `abort`. Null until the sample has ended.
    finish_reason: Value,
    prompt_tokens: usize,
    completion_tokens: usize,
    /// Zero until the sample has ended.
    cached_tokens: usize,
    /// The label of the weights that gave the last token.
    weight_version: String,
    /// With this seed and `n` = 1, the same request gives this sample again.
    sampling_seed: u64,
    #[serde(flatten)]
    lists: Lists,
    #[serde(flatten)]
    last: LastParts,
}

/// With `return_logprob`. An entry is `[logprob, id, text]`.
#[derive(Clone, Default, Serialize, ToSchema)]
struct Lists {
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<Vec<Value>>)]
    input_token_logprobs: Option<Vec<Entry>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<Vec<Value>>)]
    output_token_logprobs: Option<Vec<Entry>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    output_token_logprobs_length: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<Vec<Value>>)]
    input_top_logprobs: Option<Vec<Option<Vec<Entry>>>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<Vec<Value>>)]
    output_top_logprobs: Option<Vec<Vec<Entry>>>,
}

/// What comes only once the sample has ended. The strings are little-endian int32 in base64.
#[derive(Clone, Default, Serialize, ToSchema)]
struct LastParts {
    /// Seconds since the request came.
    #[serde(skip_serializing_if = "Option::is_none")]
    e2e_latency: Option<f64>,
    /// `version`, `start` and `end` for each range of the sample's tokens.
    #[serde(skip_serializing_if = "Option::is_none")]
    weight_versions: Option<Vec<Value>>,
    /// The ids that the tokens were drawn among, one token after another.
    #[serde(skip_serializing_if = "Option::is_none")]
    top_p_token_ids: Option<String>,
    /// Where each token's ids start, and last where they all end.
    #[serde(skip_serializing_if = "Option::is_none")]
    top_p_token_offsets: Option<String>,
    /// Row-major in [tokens, layers, top_k], from `routed_experts_start_len` to the last token but one.
    #[serde(skip_serializing_if = "Option::is_none")]
    routed_experts: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    routed_experts_start_len: Option<usize>,
}

/// What the samples of one prompt return.
pub(super) struct Wanted {
    pub id: String,
    /// The first position of the prompt to list. `None` lists no logprobs at all.
    pub logprobs_from: Option<usize>,
    pub top: bool,
    pub masks: bool,
    pub stream_interval: usize,
}

/// A sample so far.
#[derive(Default)]
struct Progress {
    result: SglangResult,
    masks: Vec<Vec<u32>>,
    /// Its tokens as of the last chunk.
    sent: usize,
}

pub(super) struct Results {
    app: Arc<App>,
    wanted: Vec<Wanted>,
    n: usize,
    many: bool,
    stream: bool,
    arrived: Instant,
    unfinished: HashMap<usize, Progress>,
    /// Gives entries their text.
    pub tokenizer: Option<Arc<Tokenizer>>,
    pub experts: bool,
    pub prompt_ids: bool,
}

impl Results {
    pub fn new(app: Arc<App>, wanted: Vec<Wanted>, n: usize, many: bool, stream: bool) -> Self {
        let (arrived, unfinished) = (Instant::now(), HashMap::new());
        let (tokenizer, experts, prompt_ids) = (None, false, false);
        Self { app, wanted, n, many, stream, arrived, unfinished, tokenizer, experts, prompt_ids }
    }

    fn entry(&self, logprob: Option<f32>, id: u32) -> Result<Entry, ApiError> {
        Ok((logprob, id, Spelling { tokenizer: self.tokenizer.clone(), as_ids: false }.text(id)?))
    }

    fn top(&self, token: &Token) -> Result<Vec<Entry>, ApiError> {
        token.top.iter().map(|top| self.entry(Some(top.logprob), top.id)).collect()
    }

    fn begin(&self, wanted: &Wanted, piece: &Piece) -> Result<Progress, ApiError> {
        let prompt = piece.prompt.expect("a choice's first piece has it");
        let mut lists = Lists::default();
        if let Some(start) = wanted.logprobs_from {
            // The engine's first score is for position 1, and position `start` is listed without one.
            let scored = piece.prompt_logprobs.and_then(|all| all.get(start..)).unwrap_or_default();
            let first = prompt.get(start);
            let entries = (first.map(|&id| self.entry(None, id)).into_iter())
                .chain(scored.iter().map(|token| self.entry(Some(token.logprob), token.id)));
            lists.input_token_logprobs = Some(entries.collect::<Result<_, _>>()?);
            lists.output_token_logprobs = Some(Vec::new());
            if wanted.top {
                let tops = (first.map(|_| Ok(None)).into_iter())
                    .chain(scored.iter().map(|token| self.top(token).map(Some)));
                lists.input_top_logprobs = Some(tops.collect::<Result<_, _>>()?);
                lists.output_top_logprobs = Some(Vec::new());
            }
        }
        let result = SglangResult {
            meta_info: MetaInfo {
                id: wanted.id.clone(),
                prompt_tokens: prompt.len(),
                sampling_seed: piece.seed,
                lists,
                ..MetaInfo::default()
            },
            prompt_token_ids: self.prompt_ids.then(|| prompt.into()),
            index: (self.stream && self.many).then_some(piece.index),
            ..SglangResult::default()
        };
        Ok(Progress { result, ..Progress::default() })
    }

    fn add(&self, wanted: &Wanted, progress: &mut Progress, token: Token) -> Result<(), ApiError> {
        let SglangResult { output_ids, meta_info: meta, .. } = &mut progress.result;
        output_ids.push(token.id);
        meta.completion_tokens += 1;
        if let Some(entries) = &mut meta.lists.output_token_logprobs {
            entries.push(self.entry(Some(token.logprob), token.id)?);
        }
        if let Some(tops) = &mut meta.lists.output_top_logprobs {
            tops.push(self.top(&token)?);
        }
        if wanted.masks {
            progress.masks.push(if token.mask.is_empty() { vec![token.id] } else { token.mask });
        }
        Ok(())
    }

    fn last_parts(
        &self,
        masks: &[Vec<u32>],
        spans: &[WeightSpan],
        experts: Option<RoutedExperts>,
    ) -> LastParts {
        // slime cannot decode an empty string, so empty arrays are left out.
        let masks = Some(masks).filter(|masks| !masks.is_empty());
        let experts = experts.filter(|experts| self.experts && !experts.ids.is_empty());
        let offsets = |masks: &[Vec<u32>]| {
            let ends = masks.iter().scan(0, |end, mask| {
                *end += mask.len() as u32;
                Some(*end)
            });
            int32_base64([0].into_iter().chain(ends))
        };
        let range = |WeightSpan { version, start, end }: &WeightSpan| json!({"version": **version, "start": start, "end": end});
        LastParts {
            e2e_latency: Some(self.arrived.elapsed().as_secs_f64()),
            weight_versions: Some(spans.iter().map(range).collect()),
            top_p_token_ids: masks.map(|masks| int32_base64(masks.iter().flatten().copied())),
            top_p_token_offsets: masks.map(offsets),
            routed_experts_start_len: experts.as_ref().map(|experts| experts.start),
            routed_experts: experts.map(|all| int32_base64(all.ids.into_iter().map(u32::from))),
        }
    }
}

fn int32_base64(values: impl Iterator<Item = u32>) -> String {
    BASE64_STANDARD.encode(values.flat_map(u32::to_le_bytes).collect::<Vec<_>>())
}

fn finish_reason(Finish { reason, stop_reason }: Finish, ids: &[u32]) -> Value {
    match reason {
        FinishReason::Stop => {
            let matched = stop_reason.or(ids.last().copied().map(StopReason::Token));
            json!({"type": "stop", "matched": matched})
        }
        FinishReason::Length => json!({"type": "length", "length": ids.len()}),
        _ => json!({"type": "abort", "message": "Aborted"}),
    }
}

impl Dialect for Results {
    /// `None` while no chunk is due.
    type Choice = Option<SglangResult>;
    type Reply = SglangReply;
    const ID_PREFIX: &str = "";
    const SPLITS: bool = false;
    const PARAM_NAMES: &[(&str, &str)] = &[
        ("token_ids", "input_ids"),
        ("max_tokens", "max_new_tokens"),
        ("min_tokens", "min_new_tokens"),
        ("logprobs", "top_logprobs_num"),
        ("prompt_logprobs", "top_logprobs_num"),
        ("routed_experts_prompt_start", "routed_experts_start_len"),
    ];

    fn prompt_id(&self, prompt: usize) -> Option<String> {
        Some(self.wanted[prompt].id.clone())
    }

    fn choice(&mut self, piece: Piece) -> Result<Self::Choice, ApiError> {
        let wanted = &self.wanted[piece.index / self.n];
        let mut progress = match self.unfinished.remove(&piece.index) {
            Some(progress) => progress,
            None => self.begin(wanted, &piece)?,
        };
        progress.result.text += &piece.text;
        for token in piece.tokens {
            self.add(wanted, &mut progress, token)?;
        }
        let Progress { result: SglangResult { output_ids, meta_info: meta, .. }, masks, sent } =
            &mut progress;
        meta.lists.output_token_logprobs_length = wanted.logprobs_from.map(|_| output_ids.len());
        meta.weight_version = match piece.weight_versions.last() {
            Some(span) => span.version.to_string(),
            None => self.app.engine.status().weight_version.to_string(),
        };
        if let Some(finish) = piece.finish {
            meta.finish_reason = finish_reason(finish, output_ids);
            meta.cached_tokens = piece.cached_tokens;
            meta.last = self.last_parts(masks, &piece.weight_versions, piece.routed_experts);
            return Ok(Some(progress.result));
        }
        let due = output_ids.len() >= *sent + wanted.stream_interval.max(*sent / GROWTH);
        if due {
            *sent = output_ids.len();
        }
        let chunk = due.then(|| progress.result.clone());
        self.unfinished.insert(piece.index, progress);
        Ok(chunk)
    }

    fn is_due(choice: &Self::Choice) -> bool {
        choice.is_some()
    }

    fn reply(&mut self, _: Identity, choices: Vec<Self::Choice>, _: Option<Usage>) -> SglangReply {
        let mut results = choices.into_iter().flatten();
        match self.many && !self.stream {
            true => SglangReply::Many(results.collect()),
            false => SglangReply::One(Box::new(results.next().expect("a reply has a choice"))),
        }
    }
}
