//! What the figures need of a rollout line. Any other key may be there or not.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};

use anyhow::Result;
use serde::Deserialize;

use crate::FinishReason;
use crate::cli::rollout::{self, VERSION};

#[derive(Deserialize)]
pub struct Line {
    version: u32,
    #[serde(default)]
    pub run: Run,
    pub record: u64,
    pub sample: u32,
    #[serde(default)]
    pub params: Params,
    pub token_limit: Option<u32>,
    pub prompt_token_ids: Vec<u32>,
    pub token_ids: Vec<u32>,
    pub logprobs: Vec<f32>,
    pub finish_reason: FinishReason,
}

#[derive(Default, Deserialize)]
pub struct Run {
    pub seed: Option<String>,
}

/// Those that a hint depends on.
#[derive(Clone, Copy, Default, Deserialize)]
pub struct Params {
    pub max_tokens: Option<u32>,
    pub temperature: Option<f32>,
    pub top_k: Option<i64>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    pub ignore_eos: Option<bool>,
}

impl Line {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let line = rollout::parse_part::<Self>(bytes);
        if !line.as_ref().is_ok_and(|line| line.version == VERSION) {
            rollout::check_version(bytes)?;
        }
        line
    }

    /// An aborted sample says nothing of the policy's lengths, and a prompt that was only scored
    /// has none.
    pub fn is_finished(&self) -> bool {
        self.finish_reason != FinishReason::Abort && !self.token_ids.is_empty()
    }
}

/// The same in every run of one build.
pub fn hash(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(value)
}
