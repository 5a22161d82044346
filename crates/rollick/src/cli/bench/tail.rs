//! The last samples of a batch, which the whole trainer waits for. Only real text shows what drafts save.

use std::time::Instant;

use anyhow::{Context, Result};
use serde_json::json;

use crate::{Adapter, ChatOptions, Engine, Request, SamplingParams};

const PROBLEMS: &str = include_str!("tail.json");

/// Tokens a second.
pub fn rate(engine: &Engine, adapter: &Option<Adapter>) -> Result<f64> {
    let tokenizer = engine.tokenizer().context("the model has no tokenizer")?;
    let params = SamplingParams {
        max_tokens: Some(512),
        top_p: 0.95,
        logprobs: Some(0),
        ..Default::default()
    };
    // So that no run finds the KV of an earlier one, or drafts from its answers.
    let cache_salt = Some(fastrand::u64(..).to_string());
    let (start, mut tokens) = (Instant::now(), 0);
    for problem in serde_json::from_str::<Vec<String>>(PROBLEMS)? {
        let prompt = tokenizer
            .encode_chat(&[json!({"role": "user", "content": problem})], &ChatOptions::default())?;
        let request = Request {
            adapter: adapter.clone(),
            cache_salt: cache_salt.clone(),
            ..Request::new(prompt, params.clone())
        };
        tokens += engine.generate(request)?.completions[0].tokens.len();
    }
    Ok(tokens as f64 / start.elapsed().as_secs_f64())
}
