//! Logprobs on the wire.

use std::iter::once;

use rollick_core::Token;
use serde::{Serialize, Serializer};

/// Clients of vLLM before 0.32 read `token`, and later ones `token_id`.
#[derive(Serialize)]
struct Entry {
    token_id: u32,
    token: String,
    logprob: f32,
    rank: u32,
}

/// The token itself, then the other likeliest ones by rank.
fn entries(token: &Token) -> impl Iterator<Item = Entry> {
    let others = token.top.iter().zip(1..).map(|(top, rank)| (top.id, top.logprob, rank));
    let listed = others.clone().find(|&(id, ..)| id == token.id);
    once(listed.unwrap_or((token.id, token.logprob, token.rank)))
        .chain(others.filter(|&(id, ..)| id != token.id))
        .map(|(token_id, logprob, rank)| Entry {
            token_id,
            token: format!("token_id:{token_id}"),
            logprob,
            rank,
        })
}

#[derive(Serialize)]
pub(crate) struct ChoiceLogprobs {
    content: Vec<Position>,
}

#[derive(Serialize)]
struct Position {
    #[serde(flatten)]
    sampled: Entry,
    top_logprobs: Vec<Entry>,
}

impl ChoiceLogprobs {
    pub fn new(tokens: &[Token]) -> Self {
        let position = |token| Position {
            sampled: entries(token).next().expect("the token itself"),
            top_logprobs: entries(token).collect(),
        };
        Self { content: tokens.iter().map(position).collect() }
    }
}

/// A map by id, the real token first: some clients take the first entry for it.
pub(crate) struct PromptLogprob(pub Token);

impl Serialize for PromptLogprob {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        #[derive(Serialize)]
        struct Value {
            logprob: f32,
            rank: u32,
        }
        let pair = |Entry { token_id, logprob, rank, .. }| (token_id, Value { logprob, rank });
        serializer.collect_map(entries(&self.0).map(pair))
    }
}
