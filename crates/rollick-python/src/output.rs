//! Results, as dicts that hold the fields of the Python dataclasses.

use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict};
use rollick::{
    Delta, EngineError, Finish, Logprob, RequestOutput, SamplingParams, StopReason, Token,
    TokenDetails, WeightSpan,
};

/// Which of the optional lists a request asked for.
#[derive(Clone, Copy)]
pub struct Wanted {
    top: bool,
    prompt_top: bool,
    mask: bool,
    entropy: bool,
    chosen: bool,
    prompt_chosen: bool,
    forced: bool,
}

impl From<&SamplingParams> for Wanted {
    fn from(params: &SamplingParams) -> Self {
        Self {
            top: params.logprobs.is_some_and(|count| count > 0),
            prompt_top: params.prompt_logprobs.is_some_and(|count| count > 0),
            mask: params.return_sampling_mask,
            entropy: params.return_entropy,
            chosen: !params.logprob_token_ids.is_empty(),
            prompt_chosen: params.prompt_logprob_token_ids.is_some(),
            forced: params.thinking_token_budget.is_some(),
        }
    }
}

#[derive(IntoPyObject)]
pub struct Group {
    index: usize,
    prompt_token_ids: Vec<u32>,
    completions: Vec<Completion>,
    prompt_logprobs: Option<Vec<f32>>,
    prompt_top_logprobs: Option<Vec<Top>>,
    cached_tokens: usize,
    prompt_entropy: Option<Vec<f32>>,
    prompt_token_id_logprobs: Option<Vec<Vec<f32>>>,
}

#[derive(IntoPyObject)]
pub struct Completion {
    token_ids: Vec<u32>,
    logprobs: Vec<f32>,
    text: Option<String>,
    finish_reason: &'static str,
    stop_reason: Option<Stop>,
    seed: u64,
    top_logprobs: Option<Vec<Top>>,
    sampling_mask: Option<Vec<Vec<u32>>>,
    weight_versions: Vec<(String, usize, usize)>,
    routed_experts: Option<RoutedExperts>,
    entropy: Option<Vec<f32>>,
    token_id_logprobs: Option<Vec<Vec<f32>>>,
    forced: Option<Vec<bool>>,
}

#[derive(IntoPyObject)]
struct RoutedExperts {
    data: Vec<u8>,
    shape: (usize, usize, usize),
    dtype: &'static str,
    start: usize,
}

impl From<&rollick::RoutedExperts> for RoutedExperts {
    fn from(experts: &rollick::RoutedExperts) -> Self {
        let dtype = if experts.is_narrow() { "uint8" } else { "uint16" };
        Self {
            data: experts.to_bytes(),
            shape: experts.shape().into(),
            dtype,
            start: experts.start,
        }
    }
}

#[derive(IntoPyObject)]
enum Stop {
    Token(u32),
    Text(String),
}

/// Becomes a dict that keeps the order, best first.
struct Top(Vec<Logprob>);

impl<'py> IntoPyObject<'py> for Top {
    type Target = PyDict;
    type Output = Bound<'py, PyDict>;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
        self.0.into_iter().map(|entry| (entry.id, entry.logprob)).into_py_dict(py)
    }
}

fn tops(tokens: &[Token]) -> Vec<Top> {
    tokens.iter().map(|token| Top(token.top.clone())).collect()
}

fn entropy(details: &[TokenDetails]) -> Vec<f32> {
    details.iter().flat_map(|own| own.entropy).collect()
}

fn chosen(details: &[TokenDetails]) -> Vec<Vec<f32>> {
    details.iter().map(|own| own.token_id_logprobs.clone()).collect()
}

impl Completion {
    fn new(
        (seed, tokens, details, text): (u64, &[Token], &[TokenDetails], Option<String>),
        finish: Finish,
        spans: &[WeightSpan],
        routed_experts: Option<&rollick::RoutedExperts>,
        wanted: Wanted,
    ) -> Self {
        Self {
            token_ids: tokens.iter().map(|token| token.id).collect(),
            logprobs: tokens.iter().map(|token| token.logprob).collect(),
            text,
            finish_reason: finish.reason.as_str(),
            stop_reason: finish.stop_reason.map(|reason| match reason {
                StopReason::Token(id) => Stop::Token(id),
                StopReason::Text(text) => Stop::Text(text),
            }),
            seed,
            top_logprobs: wanted.top.then(|| tops(tokens)),
            sampling_mask: (wanted.mask)
                .then(|| tokens.iter().map(|token| token.mask.clone()).collect()),
            weight_versions: (spans.iter())
                .map(|span| (span.version.to_string(), span.start, span.end))
                .collect(),
            routed_experts: routed_experts.map(Into::into),
            entropy: wanted.entropy.then(|| entropy(details)),
            token_id_logprobs: wanted.chosen.then(|| chosen(details)),
            forced: wanted.forced.then(|| details.iter().map(|own| own.forced).collect()),
        }
    }

    /// Of one that holds a whole sample.
    pub fn of_delta(delta: Delta, wanted: Wanted) -> Self {
        let finish = delta.finish.expect("a sample comes when it ends");
        let sampled = (delta.seed, &*delta.tokens, &*delta.details, delta.text);
        Self::new(sampled, finish, &delta.weight_versions, delta.routed_experts.as_ref(), wanted)
    }
}

impl Group {
    pub fn new(index: usize, output: &RequestOutput, wanted: Wanted) -> Result<Self, EngineError> {
        let completions = output.completions.iter().map(|one| {
            let sampled = (one.seed, &*one.tokens, &*one.details, output.text(one)?);
            let experts = one.routed_experts.as_ref();
            Ok(Completion::new(sampled, one.finish(), &one.weight_versions, experts, wanted))
        });
        let scored = output.prompt_logprobs.as_deref();
        Ok(Self {
            index,
            prompt_token_ids: output.prompt_token_ids.to_vec(),
            completions: completions.collect::<Result<_, EngineError>>()?,
            prompt_logprobs: scored.map(|all| all.iter().map(|token| token.logprob).collect()),
            prompt_top_logprobs: scored.filter(|_| wanted.prompt_top).map(tops),
            cached_tokens: output.cached_tokens,
            prompt_entropy: scored
                .filter(|_| wanted.entropy)
                .map(|_| entropy(&output.prompt_details)),
            prompt_token_id_logprobs: wanted.prompt_chosen.then(|| chosen(&output.prompt_details)),
        })
    }
}
