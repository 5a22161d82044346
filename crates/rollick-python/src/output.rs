//! Results, as dicts that hold the fields of the Python dataclasses.

use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict};
use rollick::{EngineError, Logprob, RequestOutput, SamplingParams, StopReason, Token};

/// Which of the optional lists a request asked for.
#[derive(Clone, Copy)]
pub struct Wanted {
    top: bool,
    prompt_top: bool,
    mask: bool,
}

impl From<&SamplingParams> for Wanted {
    fn from(params: &SamplingParams) -> Self {
        Self {
            top: params.logprobs.is_some_and(|count| count > 0),
            prompt_top: params.prompt_logprobs.is_some_and(|count| count > 0),
            mask: params.return_sampling_mask,
        }
    }
}

#[derive(IntoPyObject)]
pub struct Output {
    index: usize,
    prompt_token_ids: Vec<u32>,
    completions: Vec<Completion>,
    prompt_logprobs: Option<Vec<f32>>,
    prompt_top_logprobs: Option<Vec<Top>>,
    cached_tokens: usize,
}

#[derive(IntoPyObject)]
struct Completion {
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

impl Output {
    pub fn new(index: usize, output: &RequestOutput, wanted: Wanted) -> Result<Self, EngineError> {
        let tops = |tokens: &[Token]| tokens.iter().map(|token| Top(token.top.clone())).collect();
        let completions = output.completions.iter().map(|completion| {
            let tokens = &completion.tokens;
            Ok(Completion {
                token_ids: completion.token_ids(),
                logprobs: completion.logprobs(),
                text: output.text(completion)?,
                finish_reason: completion.finish_reason.as_str(),
                stop_reason: completion.stop_reason.clone().map(|reason| match reason {
                    StopReason::Token(id) => Stop::Token(id),
                    StopReason::Text(text) => Stop::Text(text),
                }),
                seed: completion.seed,
                top_logprobs: wanted.top.then(|| tops(tokens)),
                sampling_mask: (wanted.mask)
                    .then(|| tokens.iter().map(|token| token.mask.clone()).collect()),
                weight_versions: (completion.weight_versions.iter())
                    .map(|span| (span.version.to_string(), span.start, span.end))
                    .collect(),
                routed_experts: completion.routed_experts.as_ref().map(Into::into),
            })
        });
        let scored = output.prompt_logprobs.as_deref();
        Ok(Self {
            index,
            prompt_token_ids: output.prompt_token_ids.to_vec(),
            completions: completions.collect::<Result<_, EngineError>>()?,
            prompt_logprobs: scored.map(|all| all.iter().map(|token| token.logprob).collect()),
            prompt_top_logprobs: scored.filter(|_| wanted.prompt_top).map(tops),
            cached_tokens: output.cached_tokens,
        })
    }
}
