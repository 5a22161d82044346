//! The prompts of a completion request, and the limits on what many of them multiply.

use rollick_core::SamplingParams;
use serde::de::Error;
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;
use utoipa::ToSchema;

use crate::app::App;
use crate::error::ApiError;

/// Ids and stop bytes in the parameters, which are copied for each prompt.
const MAX_COPIED_ENTRIES: usize = 1 << 26;
/// Prompt tokens that the choices repeat, as ids or text.
const MAX_REPEATED_TOKENS: usize = 1 << 27;
/// Prompt logprobs in all the choices.
const MAX_PROMPT_LOGPROBS: usize = 1 << 24;
/// Ids of the experts of prompt tokens in all the choices.
const MAX_ROUTED_IDS: usize = 1 << 29;
/// Top logprobs that a list of prompts may ask for. The engine limits those of each prompt alone.
const MAX_TOP_LOGPROBS: usize = 1 << 28;

#[derive(ToSchema)]
#[serde(untagged)]
pub(crate) enum Prompts {
    Text(String),
    Ids(Vec<u32>),
    Texts(Vec<String>),
    IdLists(Vec<Vec<u32>>),
}

/// An untagged derive would first buffer the value, at 32 bytes for each id.
impl<'de> Deserialize<'de> for Prompts {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let json = Box::<RawValue>::deserialize(deserializer)?;
        let json = json.get();
        (serde_json::from_str(json).map(Self::Text))
            .or_else(|_| serde_json::from_str(json).map(Self::Ids))
            .or_else(|_| serde_json::from_str(json).map(Self::Texts))
            .or_else(|_| serde_json::from_str(json).map(Self::IdLists))
            .map_err(|_| D::Error::custom("expected text, token ids, or a list of either"))
    }
}

impl Prompts {
    /// The texts, if they came as such, and each prompt's ids.
    pub fn encode(
        self,
        app: &App,
        params: &SamplingParams,
        add_special_tokens: bool,
    ) -> Result<(Vec<String>, Vec<Vec<u32>>), ApiError> {
        let (texts, mut prompts) = match self {
            Self::Text(text) => (vec![text], Vec::new()),
            Self::Texts(texts) => (texts, Vec::new()),
            Self::Ids(ids) => (Vec::new(), vec![ids]),
            Self::IdLists(lists) => (Vec::new(), lists),
        };
        let count = texts.len() + prompts.len();
        app.queue.check_size(count * params.n.max(1) as usize)?;
        let ids = params.logit_bias.len() + params.allowed_token_ids.as_ref().map_or(0, Vec::len);
        let stops =
            params.stop_token_ids.len() + params.stop.iter().map(String::len).sum::<usize>();
        check(
            "prompt",
            count.saturating_mul(ids + stops),
            MAX_COPIED_ENTRIES,
            "copies of listed ids and stop bytes",
        )?;
        for text in &texts {
            let ids = app.encode("prompt", text, add_special_tokens)?;
            // Before any more is tokenized.
            let (len, context) = (ids.len(), app.engine.info().limits.max_model_len);
            if len > context {
                let problem =
                    format!("has {len} tokens, and the maximum context length is {context} tokens");
                return Err(ApiError::bad_request("prompt", &problem));
            }
            prompts.push(ids);
        }
        Ok((texts, prompts))
    }
}

/// Each choice has its own copy of what is returned about its prompt.
pub(crate) fn check_reply_size(
    app: &App,
    prompts: &[Vec<u32>],
    params: &SamplingParams,
    repeats_prompts: bool,
) -> Result<(), ApiError> {
    let n = params.n as usize;
    let tokens = prompts.iter().map(Vec::len).sum::<usize>().saturating_mul(n);
    check(
        "n",
        if repeats_prompts { tokens } else { 0 },
        MAX_REPEATED_TOKENS,
        "repeated prompt tokens",
    )?;
    let chosen = params.prompt_logprob_token_ids.iter().flatten().map(Vec::len).max().unwrap_or(0);
    let entries =
        params.prompt_logprobs.map_or(0, |top| tokens.saturating_mul(top as usize + chosen + 1));
    check("prompt_logprobs", entries, MAX_PROMPT_LOGPROBS, "logprobs over all choices")?;
    if let Some(routing) = app.engine.info().routing {
        let start = params.routed_experts_prompt_start as usize;
        let rows: usize = prompts.iter().map(|ids| ids.len().saturating_sub(start)).sum();
        let ids = rows.saturating_mul(n).saturating_mul(routing.layers * routing.top_k);
        check("n", ids, MAX_ROUTED_IDS, "routed experts of prompt tokens")?;
    }
    let context = app.engine.info().limits.max_model_len;
    let longest = params.max_tokens.map_or(context, |most| context.min(most as usize));
    let top = (prompts.len() * n)
        .saturating_mul(longest)
        .saturating_mul(params.logprobs.unwrap_or(0) as usize + params.logprob_token_ids.len());
    check(
        "logprobs",
        if prompts.len() > 1 { top } else { 0 },
        MAX_TOP_LOGPROBS,
        "top logprobs over all choices",
    )
}

fn check(param: &str, count: usize, most: usize, what: &str) -> Result<(), ApiError> {
    if count > most {
        return Err(ApiError::bad_request(
            param,
            &format!("needs {count} {what}, and the limit is {most}"),
        ));
    }
    Ok(())
}
