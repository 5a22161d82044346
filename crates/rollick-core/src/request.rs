//! Requests, and the checks that turn one into work that cannot fail for its own reasons.

use std::sync::Arc;

use crate::{Adapter, Report, SamplingParams, Scoring, Selection};

/// A prompt and how to sample it.
///
/// Build it with [`Request::new`] or `..Default::default()`: later releases may add fields.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Request {
    pub token_ids: Vec<u32>,
    pub params: SamplingParams,
    /// Lower runs first.
    pub priority: i64,
    /// Only requests with the same salt share cached prefixes.
    pub cache_salt: Option<String>,
    /// `None` is the base model.
    pub adapter: Option<Adapter>,
}

/// What a request is checked against.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Limits {
    pub vocab_size: usize,
    /// Prompt and output together.
    pub max_model_len: usize,
    pub eos_token_ids: Vec<u32>,
}

impl Limits {
    /// Samples of one request.
    pub const MAX_N: u32 = 16_384;
    /// Top logprobs at one position.
    pub const MAX_LOGPROBS: u32 = 1024;
    /// Chosen ids at one position.
    pub const MAX_LOGPROB_TOKEN_IDS: usize = 256;
    pub const MAX_BAD_WORDS: usize = 1024;
    pub const MAX_BAD_WORD_BYTES: usize = 256;
    pub const MAX_STOP_TOKEN_IDS: usize = 1024;
    pub const MAX_STOP_STRINGS: usize = 64;
    pub const MAX_STOP_STRING_BYTES: usize = 1024;
    pub const MAX_CACHE_SALT_CHARS: usize = 1024;
}

/// Why a request was refused.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{param} {problem}")]
pub struct RequestError {
    /// The field at fault.
    pub param: &'static str,
    pub problem: String,
}

/// A request that passed [`Request::validate`].
#[derive(Debug)]
#[non_exhaustive]
pub struct ValidRequest {
    pub prompt: Arc<[u32]>,
    pub n: u32,
    pub seed: u64,
    pub selection: Arc<Selection>,
    pub stop: Vec<String>,
    pub skip_special_tokens: bool,
    pub include_stop_str_in_output: bool,
    pub scoring: Option<Scoring>,
    /// Its samples come with [`TokenDetails`](crate::TokenDetails).
    pub has_details: bool,
    pub routed_experts_prompt_start: usize,
    pub priority: i64,
    pub cache_salt: Option<String>,
    pub adapter: Option<Adapter>,
    /// The id that stops a sample without a `stop_reason`.
    pub primary_eos: Option<u32>,
}

impl ValidRequest {
    pub fn sample_seed(&self, index: u32) -> u64 {
        self.seed.wrapping_add(index.into())
    }
}

macro_rules! require {
    ($holds:expr, $param:expr, $($problem:tt)+) => {
        let holds: bool = $holds;
        if !holds {
            return Err(RequestError { param: $param, problem: format!($($problem)+) });
        }
    };
}

impl Request {
    pub fn new(token_ids: Vec<u32>, params: SamplingParams) -> Self {
        Self { token_ids, params, ..Self::default() }
    }

    /// Checks every field. `default_seed` serves a request that has none.
    #[doc(hidden)]
    pub fn validate(
        self,
        limits: &Limits,
        default_seed: u64,
    ) -> Result<ValidRequest, RequestError> {
        let Self { token_ids, params, priority, cache_salt, adapter } = self;
        let selection = params.select(limits, token_ids.len())?;
        require!(!token_ids.is_empty(), "token_ids", "is empty: a prompt needs at least one token");
        check_ids("token_ids", &token_ids, limits)?;
        let (routed_experts_prompt_start, len) =
            (params.routed_experts_prompt_start as usize, token_ids.len());
        require!(
            routed_experts_prompt_start <= len,
            "routed_experts_prompt_start",
            "must be at most the prompt's {len} tokens, got {routed_experts_prompt_start}"
        );
        let scoring = params.scoring(limits, len)?;
        if let Some(salt) = &cache_salt {
            let most = Limits::MAX_CACHE_SALT_CHARS;
            let chars = salt.chars().count();
            require!((1..=most).contains(&chars), "cache_salt", "must have 1 to {most} characters");
        }
        Ok(ValidRequest {
            prompt: token_ids.into(),
            n: params.n,
            seed: params.seed.unwrap_or(default_seed),
            selection: Arc::new(selection),
            has_details: params.has_details(),
            stop: params.stop,
            skip_special_tokens: params.skip_special_tokens,
            include_stop_str_in_output: params.include_stop_str_in_output,
            scoring,
            routed_experts_prompt_start,
            priority,
            cache_salt,
            adapter,
            primary_eos: limits.eos_token_ids.first().copied().filter(|_| !params.ignore_eos),
        })
    }
}

impl SamplingParams {
    /// Whether tokens are drawn from a part of the vocabulary, which a sampling mask can list.
    pub fn has_mask(&self) -> bool {
        let truncated = self.top_k > 0 || self.top_p < 1.0 || self.min_p > 0.0;
        let restricted = self.allowed_token_ids.is_some() || self.structured_outputs.is_some();
        self.temperature > 0.0 && (truncated || restricted)
    }

    /// Whether samples come with [`TokenDetails`](crate::TokenDetails).
    pub fn has_details(&self) -> bool {
        self.return_entropy
            || !self.logprob_token_ids.is_empty()
            || self.thinking_token_budget.is_some()
    }

    /// The first parameter in use that needs a [`Guide`](crate::Guide).
    #[doc(hidden)]
    pub fn guided_by(&self) -> Option<&'static str> {
        let params = [
            ("structured_outputs", self.structured_outputs.is_some()),
            ("bad_words", !self.bad_words.is_empty()),
            ("thinking_token_budget", self.thinking_token_budget.is_some()),
        ];
        params.into_iter().find_map(|(param, is_used)| is_used.then_some(param))
    }

    /// Checks the parameters for a prompt of `prompt_len` tokens and puts them in normal form.
    #[doc(hidden)]
    pub fn select(&self, limits: &Limits, prompt_len: usize) -> Result<Selection, RequestError> {
        self.check_numbers()?;
        self.check_lists()?;
        self.check_scoring()?;
        check_ids("logprob_token_ids", &self.logprob_token_ids, limits)?;
        let max_tokens = self.token_limit(limits, prompt_len)?;

        let logit_bias: Vec<_> = self.logit_bias.iter().map(|(&id, &bias)| (id, bias)).collect();
        for &(id, bias) in &logit_bias {
            check_ids("logit_bias", &[id], limits)?;
            require!(bias.is_finite(), "logit_bias", "must be finite, got {bias} for id {id}");
        }
        check_ids("stop_token_ids", &self.stop_token_ids, limits)?;
        let early_masked_ids = id_set(self.stop_token_ids.iter().chain(&limits.eos_token_ids));
        let stop_ids =
            if self.ignore_eos { id_set(&self.stop_token_ids) } else { early_masked_ids.clone() };

        let allowed_ids = id_set(self.allowed_token_ids.iter().flatten());
        check_ids("allowed_token_ids", &allowed_ids, limits)?;
        let restricted = self.allowed_token_ids.is_some();
        require!(!restricted || !allowed_ids.is_empty(), "allowed_token_ids", "is empty");
        let token_left = if restricted {
            allowed_ids.iter().any(|id| early_masked_ids.binary_search(id).is_err())
        } else {
            early_masked_ids.len() < limits.vocab_size
        };
        require!(
            self.min_tokens == 0 || token_left,
            "min_tokens",
            "masks the EOS and stop ids, and allowed_token_ids leaves no other token to sample"
        );

        let top_k = if (self.top_k as usize) < limits.vocab_size { self.top_k } else { 0 };
        require!(
            !self.return_sampling_mask || self.has_mask(),
            "return_sampling_mask",
            "needs a temperature above 0 and one of top_k, top_p, min_p, allowed_token_ids or structured_outputs"
        );
        Ok(Selection {
            temperature: if self.temperature > 0.0 { self.temperature } else { 0.0 },
            top_k,
            top_p: self.top_p,
            min_p: self.min_p,
            repetition_penalty: self.repetition_penalty,
            presence_penalty: self.presence_penalty,
            frequency_penalty: self.frequency_penalty,
            logit_bias,
            allowed_ids,
            early_masked_ids,
            stop_ids,
            min_tokens: self.min_tokens,
            max_tokens,
            report: Report {
                top_logprobs: self.logprobs.unwrap_or(0),
                entropy: self.return_entropy,
                token_ids: self.logprob_token_ids[..].into(),
            },
            logprobs_mode: self.logprobs_mode,
            return_mask: self.return_sampling_mask,
            guide: None,
        })
    }

    fn check_scoring(&self) -> Result<(), RequestError> {
        let temperature = self.prompt_logprob_temperature;
        for (param, is_used) in [
            ("prompt_logprob_start", self.prompt_logprob_start > 0),
            ("prompt_logprob_temperature", temperature != 1.0),
            ("prompt_logprob_token_ids", self.prompt_logprob_token_ids.is_some()),
        ] {
            require!(!is_used || self.prompt_logprobs.is_some(), param, "needs prompt_logprobs");
        }
        require!(
            temperature.is_finite() && temperature > 0.0,
            "prompt_logprob_temperature",
            "must be finite and above 0, got {temperature}"
        );
        Ok(())
    }

    fn scoring(&self, limits: &Limits, prompt_len: usize) -> Result<Option<Scoring>, RequestError> {
        const IDS: &str = "prompt_logprob_token_ids";
        let Some(top_logprobs) = self.prompt_logprobs else { return Ok(None) };
        let start = self.prompt_logprob_start as usize;
        require!(
            start < prompt_len,
            "prompt_logprob_start",
            "must be under the prompt's {prompt_len} tokens, got {start}"
        );
        let mut token_ids = Vec::new();
        if let Some(rows) = &self.prompt_logprob_token_ids {
            let (given, scored) = (rows.len(), prompt_len - 1 - start);
            require!(given == scored, IDS, "has {given} rows for {scored} scored positions");
            let (most, ids) = (Limits::MAX_LOGPROB_TOKEN_IDS, -1..limits.vocab_size as i64);
            for row in rows {
                require!(row.len() <= most, IDS, "has a row of over {most} ids");
                for &id in row {
                    let is_known = ids.contains(&id.into());
                    require!(is_known, IDS, "has id {id}, outside the vocabulary of {}", ids.end);
                }
                token_ids.push(row.iter().map(|id| id.cast_unsigned()).collect());
            }
        }
        let report = Report { top_logprobs, entropy: self.return_entropy, ..Report::default() };
        Ok(Some(Scoring { start, temperature: self.prompt_logprob_temperature, report, token_ids }))
    }

    fn check_numbers(&self) -> Result<(), RequestError> {
        let &Self { n, temperature, top_p, min_p, repetition_penalty: penalty, .. } = self;
        require!((1..=Limits::MAX_N).contains(&n), "n", "must be 1 to {}, got {n}", Limits::MAX_N);
        require!(temperature.is_finite(), "temperature", "must be finite, got {temperature}");
        require!(top_p > 0.0 && top_p <= 1.0, "top_p", "must be in (0, 1], got {top_p}");
        require!((0.0..=1.0).contains(&min_p), "min_p", "must be in [0, 1], got {min_p}");
        require!(
            penalty.is_finite() && penalty > 0.0,
            "repetition_penalty",
            "must be finite and above 0, got {penalty}"
        );
        for (param, value) in [
            ("presence_penalty", self.presence_penalty),
            ("frequency_penalty", self.frequency_penalty),
        ] {
            require!((-2.0..=2.0).contains(&value), param, "must be in [-2, 2], got {value}");
        }
        for (param, k) in [("logprobs", self.logprobs), ("prompt_logprobs", self.prompt_logprobs)] {
            let (k, most) = (k.unwrap_or(0), Limits::MAX_LOGPROBS);
            require!(k <= most, param, "must be at most {most}, got {k}");
        }
        Ok(())
    }

    fn check_lists(&self) -> Result<(), RequestError> {
        let most = Limits::MAX_LOGPROB_TOKEN_IDS;
        require!(self.logprob_token_ids.len() <= most, "logprob_token_ids", "has over {most} ids");
        let most = Limits::MAX_BAD_WORDS;
        require!(self.bad_words.len() <= most, "bad_words", "has over {most} words");
        let most = Limits::MAX_BAD_WORD_BYTES;
        let sized = self.bad_words.iter().all(|word| (1..=most).contains(&word.len()));
        require!(sized, "bad_words", "must each have 1 to {most} bytes");
        let most = Limits::MAX_STOP_TOKEN_IDS;
        require!(self.stop_token_ids.len() <= most, "stop_token_ids", "has over {most} ids");
        let most = Limits::MAX_STOP_STRINGS;
        require!(self.stop.len() <= most, "stop", "has over {most} strings");
        let most = Limits::MAX_STOP_STRING_BYTES;
        let sized = self.stop.iter().all(|stop| (1..=most).contains(&stop.len()));
        require!(sized, "stop", "strings must have 1 to {most} bytes");
        Ok(())
    }

    /// `max_tokens`, cut to what the context leaves.
    fn token_limit(&self, limits: &Limits, prompt_len: usize) -> Result<u32, RequestError> {
        let context = limits.max_model_len;
        let scores_only = self.max_tokens == Some(0);
        require!(
            !scores_only || self.prompt_logprobs.is_some(),
            "max_tokens",
            "must be at least 1, unless prompt_logprobs is set"
        );
        require!(
            prompt_len + usize::from(!scores_only) <= context,
            "token_ids",
            // Clients of vLLM search for the last of these words.
            "has {prompt_len} tokens, which leaves no room: the maximum context length is {context} tokens"
        );
        let (least, most) = (self.min_tokens, self.max_tokens.unwrap_or(u32::MAX));
        require!(least <= most, "min_tokens", "must be at most max_tokens ({most}), got {least}");
        Ok((most as usize).min(context - prompt_len) as u32)
    }
}

fn check_ids(param: &'static str, ids: &[u32], limits: &Limits) -> Result<(), RequestError> {
    let (largest, size) = (ids.iter().copied().max().unwrap_or(0), limits.vocab_size);
    require!(
        (largest as usize) < size,
        param,
        "has id {largest}, outside the vocabulary of {size}"
    );
    Ok(())
}

fn id_set<'a>(ids: impl IntoIterator<Item = &'a u32>) -> Vec<u32> {
    let mut ids: Vec<u32> = ids.into_iter().copied().collect();
    ids.sort_unstable();
    ids.dedup();
    ids
}

#[cfg(test)]
mod tests {
    use super::*;

    type Edit = fn(&mut Request);

    fn validate(edit: Edit) -> Result<ValidRequest, RequestError> {
        let limits = Limits { vocab_size: 100, max_model_len: 10, eos_token_ids: vec![7, 2] };
        let mut request = Request::new(vec![1, 2, 3], SamplingParams::default());
        edit(&mut request);
        request.validate(&limits, 0)
    }

    fn scored(request: &mut Request) -> &mut SamplingParams {
        request.params.prompt_logprobs = Some(0);
        &mut request.params
    }

    #[test]
    fn a_bad_field_is_refused_by_name() {
        let cases: [(&str, Edit); 32] = [
            ("bad_words", |r| r.params.bad_words = vec![String::new()]),
            ("logprob_token_ids", |r| r.params.logprob_token_ids = vec![100]),
            ("logprob_token_ids", |r| r.params.logprob_token_ids = vec![1; 257]),
            ("prompt_logprob_start", |r| r.params.prompt_logprob_start = 1),
            ("prompt_logprob_start", |r| scored(r).prompt_logprob_start = 3),
            ("prompt_logprob_temperature", |r| scored(r).prompt_logprob_temperature = 0.0),
            ("prompt_logprob_token_ids", |r| {
                scored(r).prompt_logprob_token_ids = Some(vec![vec![1]])
            }),
            ("prompt_logprob_token_ids", |r| {
                scored(r).prompt_logprob_token_ids = Some(vec![vec![1], vec![-2]]);
            }),
            ("token_ids", |r| r.token_ids.clear()),
            ("token_ids", |r| r.token_ids.push(100)),
            ("token_ids", |r| r.token_ids = vec![1; 10]),
            ("cache_salt", |r| r.cache_salt = Some(String::new())),
            ("n", |r| r.params.n = 0),
            ("n", |r| r.params.n = Limits::MAX_N + 1),
            ("max_tokens", |r| r.params.max_tokens = Some(0)),
            ("min_tokens", |r| (r.params.min_tokens, r.params.max_tokens) = (3, Some(2))),
            ("min_tokens", |r| {
                (r.params.min_tokens, r.params.allowed_token_ids) = (1, Some(vec![2, 7]));
            }),
            ("temperature", |r| r.params.temperature = f32::NAN),
            ("top_p", |r| r.params.top_p = 0.0),
            ("top_p", |r| r.params.top_p = f32::NAN),
            ("min_p", |r| r.params.min_p = 1.5),
            ("repetition_penalty", |r| r.params.repetition_penalty = 0.0),
            ("presence_penalty", |r| r.params.presence_penalty = 2.5),
            ("frequency_penalty", |r| r.params.frequency_penalty = f32::NAN),
            ("logit_bias", |r| r.params.logit_bias = [(100, 1.0)].into()),
            ("logit_bias", |r| r.params.logit_bias = [(1, f32::INFINITY)].into()),
            ("allowed_token_ids", |r| r.params.allowed_token_ids = Some(vec![])),
            ("stop_token_ids", |r| r.params.stop_token_ids = vec![100]),
            ("stop", |r| r.params.stop = vec![String::new()]),
            ("prompt_logprobs", |r| r.params.prompt_logprobs = Some(Limits::MAX_LOGPROBS + 1)),
            ("routed_experts_prompt_start", |r| r.params.routed_experts_prompt_start = 4),
            ("return_sampling_mask", |r| r.params.return_sampling_mask = true),
        ];
        for (param, edit) in cases {
            assert_eq!(validate(edit).unwrap_err().param, param);
        }
    }

    #[test]
    fn max_tokens_ends_at_the_context() {
        assert_eq!(validate(|_| ()).unwrap().selection.max_tokens, 7);
        assert_eq!(validate(|r| r.params.max_tokens = Some(99)).unwrap().selection.max_tokens, 7);
    }

    #[test]
    fn a_prompt_that_fills_the_context_can_still_be_scored() {
        let request = validate(|r| {
            r.token_ids = vec![1; 10];
            (r.params.max_tokens, r.params.prompt_logprobs) = (Some(0), Some(0));
        });
        assert_eq!(request.unwrap().selection.max_tokens, 0);
    }

    #[test]
    fn ignore_eos_covers_every_eos_id_and_keeps_stop_ids() {
        let request =
            validate(|r| (r.params.ignore_eos, r.params.stop_token_ids) = (true, vec![9]));
        let selection = request.unwrap().selection;
        assert_eq!(selection.stop_ids, [9]);
        assert_eq!(selection.early_masked_ids, [2, 7, 9]);
    }

    #[test]
    fn sample_seeds_wrap() {
        assert_eq!(validate(|r| r.params.seed = Some(u64::MAX)).unwrap().sample_seed(2), 1);
    }
}
