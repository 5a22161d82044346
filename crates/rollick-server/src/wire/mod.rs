//! The parts of requests and replies that several routes have.

pub(crate) mod body;
pub(crate) mod common;
pub(crate) mod conversation;
pub(crate) mod details;
pub(crate) mod fields;
pub(crate) mod kv_transfer;
pub(crate) mod logprobs;
pub(crate) mod message;
pub(crate) mod npy;
pub(crate) mod options;
pub(crate) mod piece;
pub(crate) mod prompts;
pub(crate) mod sampling;
pub(crate) mod structure;
