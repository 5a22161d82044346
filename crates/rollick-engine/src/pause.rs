//! The kinds of pause, sleep and wake.

use std::str::FromStr;

/// What a pause or a sleep does with the requests in progress.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PauseMode {
    /// They end with their tokens so far. New ones are refused.
    Abort,
    /// They finish first. New ones are refused.
    Wait,
    /// They stop where they are and go on later. New ones wait with them.
    Keep,
}

impl FromStr for PauseMode {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        match name {
            "abort" => Ok(Self::Abort),
            "wait" => Ok(Self::Wait),
            "keep" => Ok(Self::Keep),
            _ => Err(format!("must be abort, wait or keep, got {name:?}")),
        }
    }
}

/// What a pause or a sleep means for new requests, and what ends a pause.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum PauseRules {
    /// As [`PauseMode`] says. Only a resume ends a pause.
    #[default]
    Refuse,
    /// What trainers assume of vLLM: new requests always wait, and waking also ends a pause.
    Vllm,
    /// What they assume of SGLang: new requests always wait, and only a resume ends a pause.
    Sglang,
}

/// What a wake names. Memory is taken back once wakes have named both of its parts, since an update
/// needs neither.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct WakeTags {
    pub weights: bool,
    pub kv_cache: bool,
    /// Ends a pause too, unless the engine sleeps on.
    pub scheduling: bool,
}

impl WakeTags {
    pub const MEMORY: Self = Self { weights: true, kv_cache: true, scheduling: false };
}

/// What a sleep does with the weights. It always frees the KV cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SleepLevel {
    /// Level 1: they wait in host memory.
    Offload,
    /// Level 2: they are dropped, and updates must bring every tensor back.
    Discard,
}

impl TryFrom<u8> for SleepLevel {
    type Error = String;

    fn try_from(level: u8) -> Result<Self, String> {
        match level {
            1 => Ok(Self::Offload),
            2 => Ok(Self::Discard),
            _ => Err(format!("must be 1 or 2, got {level}")),
        }
    }
}
