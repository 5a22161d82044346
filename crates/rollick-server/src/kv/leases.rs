//! The KV that a prefiller keeps for decoders that have not yet connected.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use rollick_engine::HeldKv;
use tokio::time::Instant;

use super::protocol::{ALL_PROMPTS, Claim, PromptId, Secret};

pub(super) struct Lease {
    pub kv: Arc<HeldKv>,
    pub prompt: PromptId,
    pub expiry: Instant,
}

#[derive(Default)]
pub(crate) struct Leases {
    unclaimed: Mutex<BTreeMap<Claim, Lease>>,
    /// Those that a decoder's connection has taken.
    claimed: Mutex<Vec<Weak<HeldKv>>>,
}

fn of_ticket(secret: Secret) -> RangeInclusive<Claim> {
    Claim { secret, prompt: 0 }..=Claim { secret, prompt: ALL_PROMPTS }
}

impl Leases {
    pub(super) fn insert(&self, claim: Claim, lease: Lease) {
        self.lock().insert(claim, lease);
    }

    /// A lease can be taken once.
    pub(super) fn take(&self, claim: Claim) -> Option<Lease> {
        let mut unclaimed = self.lock();
        let lease = unclaimed.remove(&claim)?;
        let mut claimed = self.claimed.lock().expect("no holder panics");
        claimed.retain(|kv| kv.strong_count() > 0);
        claimed.push(Arc::downgrade(&lease.kv));
        Some(lease)
    }

    /// Whether a decoder could still fetch any KV.
    pub fn any_open(&self) -> bool {
        let unclaimed = self.lock();
        let claimed = self.claimed.lock().expect("no holder panics");
        let all = unclaimed.values().map(|lease| lease.kv.clone());
        all.chain(claimed.iter().filter_map(Weak::upgrade)).any(|kv| !kv.is_revoked())
    }

    pub(super) fn renew(&self, secret: Secret, expiry: Instant) {
        self.lock().range_mut(of_ticket(secret)).for_each(|(_, lease)| lease.expiry = expiry);
    }

    pub(super) fn release(&self, secret: Secret) {
        self.lock().extract_if(of_ticket(secret), |_, _| true).for_each(drop);
    }

    /// Waits until the lease is gone. True if it was still here at its expiry.
    pub(super) async fn expire(&self, claim: Claim) -> bool {
        loop {
            let Some(expiry) = self.lock().get(&claim).map(|lease| lease.expiry) else {
                return false;
            };
            if expiry <= Instant::now() {
                return self.take(claim).is_some();
            }
            tokio::time::sleep_until(expiry).await;
        }
    }

    fn lock(&self) -> MutexGuard<'_, BTreeMap<Claim, Lease>> {
        self.unclaimed.lock().expect("no holder panics")
    }
}
