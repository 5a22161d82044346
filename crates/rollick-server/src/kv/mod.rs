//! Moves a prompt's KV from the server that prefilled it to the one that decodes it.
//!
//! A prefiller leases the KV and answers with a ticket. The decoder claims the lease by
//! connecting, and the lease then lasts no longer than that connection.

mod config;
mod decoder;
mod leases;
mod prefiller;
mod protocol;
mod stats;
mod transport;

pub(crate) use self::config::KvConfig;
pub(crate) use self::decoder::Redemption;
pub(crate) use self::prefiller::{Offer, listen};
pub(crate) use self::protocol::PromptId;
pub(crate) use self::transport::Transport;
