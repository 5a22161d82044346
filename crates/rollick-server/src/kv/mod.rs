//! Moves a prompt's KV from the server that prefilled it to the one that decodes it.
//!
//! A prefiller leases the blocks and answers with a ticket. The decoder claims the lease by
//! connecting, and the lease then lasts no longer than that connection.

mod config;
mod decoder;
mod leases;
mod prefiller;
mod protocol;
mod stats;

use std::sync::Arc;

pub(crate) use self::config::KvConfig;
pub(crate) use self::decoder::Redemption;
use self::leases::Leases;
pub(crate) use self::prefiller::{Offer, listen};
pub(crate) use self::protocol::PromptId;
pub(crate) use self::stats::TransferStats;

/// What both roles share.
pub(crate) struct Transport {
    pub config: KvConfig,
    /// Where tickets send decoders.
    pub host: String,
    pub port: u16,
    pub engine_id: String,
    numerics: String,
    pub leases: Leases,
    pub stats: TransferStats,
}

impl Transport {
    pub fn new(config: KvConfig, (host, port): (String, u16), numerics: String) -> Arc<Self> {
        let (leases, stats) = (Leases::default(), TransferStats::new());
        Arc::new(Self { config, host, port, engine_id: random_id(), numerics, leases, stats })
    }
}

/// 128 bits that nobody can guess.
fn random_id() -> String {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).expect("the system gives random bytes");
    format!("{:032x}", u128::from_le_bytes(bytes))
}
