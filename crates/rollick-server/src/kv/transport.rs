//! What both roles share.

use std::sync::Arc;

use super::config::KvConfig;
use super::leases::Leases;
use super::stats::TransferStats;

pub(crate) struct Transport {
    pub config: KvConfig,
    /// Where tickets send decoders.
    pub host: String,
    pub port: u16,
    pub engine_id: String,
    pub(super) numerics: String,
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
pub(super) fn random_id() -> String {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).expect("the system gives random bytes");
    format!("{:032x}", u128::from_le_bytes(bytes))
}
