//! The KV that a prefiller keeps for decoders that have not yet connected.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::{Arc, Mutex, MutexGuard};

use rollick_engine::HeldKv;
use tokio::time::Instant;

use super::protocol::{ALL_PROMPTS, Claim, PromptId, Secret};

pub(super) struct Lease {
    pub kv: Arc<HeldKv>,
    pub prompt: PromptId,
    pub expiry: Instant,
}

#[derive(Default)]
pub(super) struct Leases(Mutex<BTreeMap<Claim, Lease>>);

fn of_ticket(secret: Secret) -> RangeInclusive<Claim> {
    Claim { secret, prompt: 0 }..=Claim { secret, prompt: ALL_PROMPTS }
}

impl Leases {
    pub fn insert(&self, claim: Claim, lease: Lease) {
        self.lock().insert(claim, lease);
    }

    /// A lease can be taken once.
    pub fn take(&self, claim: Claim) -> Option<Lease> {
        self.lock().remove(&claim)
    }

    pub fn renew(&self, secret: Secret, expiry: Instant) {
        self.lock().range_mut(of_ticket(secret)).for_each(|(_, lease)| lease.expiry = expiry);
    }

    pub fn release(&self, secret: Secret) {
        self.lock().extract_if(of_ticket(secret), |_, _| true).for_each(drop);
    }

    /// Waits until the lease is gone. True if it was still here at its expiry.
    pub async fn expire(&self, claim: Claim) -> bool {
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
        self.0.lock().expect("no holder panics")
    }
}
