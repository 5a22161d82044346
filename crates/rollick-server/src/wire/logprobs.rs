//! Logprobs on the wire.

use std::iter::once;
use std::sync::Arc;

use rollick_core::Token;
use rollick_text::Tokenizer;
use serde::{Serialize, Serializer};

use crate::error::ApiError;

/// What vLLM sends in place of anything lower. Clients take it for "no value".
const LOWEST: f32 = -9999.0;

#[derive(Clone, Copy)]
pub(crate) struct Ranked {
    pub id: u32,
    pub logprob: f32,
    /// A chosen id has none.
    pub rank: Option<u32>,
}

impl Ranked {
    pub fn new(id: u32, logprob: f32, rank: Option<u32>) -> Self {
        Self { id, logprob: logprob.max(LOWEST), rank }
    }
}

/// The token itself, then the other likeliest ones by rank.
pub(crate) fn ranked(token: &Token) -> impl Iterator<Item = Ranked> {
    let entry = |id, logprob, rank| Ranked::new(id, logprob, Some(rank));
    let top = token.top.iter().zip(1..).map(move |(top, rank)| entry(top.id, top.logprob, rank));
    let own = top.clone().find(|top| top.id == token.id);
    once(own.unwrap_or(entry(token.id, token.logprob, token.rank)))
        .chain(top.filter(|top| top.id != token.id))
}

/// Writes tokens as text, or as `token_id:N` when that is asked for or there is no tokenizer.
#[derive(Clone)]
pub(crate) struct Spelling {
    pub tokenizer: Option<Arc<Tokenizer>>,
    pub as_ids: bool,
}

impl Spelling {
    pub fn bytes(&self, id: u32) -> Result<Option<Vec<u8>>, ApiError> {
        let bytes = self.tokenizer.as_ref().map(|tokenizer| tokenizer.token_bytes(id));
        bytes.transpose().map_err(|error| ApiError::text("logprobs", error))
    }

    pub fn text(&self, id: u32) -> Result<Option<String>, ApiError> {
        Ok(self.bytes(id)?.map(|bytes| String::from_utf8_lossy(&bytes).into()))
    }

    pub fn name(&self, id: u32) -> Result<String, ApiError> {
        let text = if self.as_ids { None } else { self.text(id)? };
        Ok(text.unwrap_or_else(|| format!("token_id:{id}")))
    }

    /// Null for the `unscored` tokens. The real token leads each map: some clients take the first entry.
    pub fn prompt_logprobs(
        &self,
        unscored: usize,
        scored: &[Token],
    ) -> Result<PromptLogprobs, ApiError> {
        let entry = |Ranked { id, logprob, rank }| {
            Ok((id, PromptEntry { logprob, rank, decoded_token: self.text(id)? }))
        };
        let position = |token| {
            ranked(token).map(entry).collect::<Result<_, _>>().map(|pairs| Some(InOrder(pairs)))
        };
        (0..unscored).map(|_| Ok(None)).chain(scored.iter().map(position)).collect()
    }
}

pub(crate) type PromptLogprobs = Vec<Option<InOrder<u32, PromptEntry>>>;

#[derive(Serialize)]
pub(crate) struct PromptEntry {
    logprob: f32,
    rank: Option<u32>,
    decoded_token: Option<String>,
}

/// A JSON object that keeps the order of its pairs.
pub(crate) struct InOrder<K, V>(pub Vec<(K, V)>);

impl<K: Serialize, V: Serialize> Serialize for InOrder<K, V> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(key, value)| (key, value)))
    }
}
