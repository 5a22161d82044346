//! The engine's side of the blocks that transfers hold.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use rollick_core::{BLOCK_SIZE, Hold, KvStore, RequestId, Scheduler};

use crate::handoff::{Access, HeldKv, KvImport, Outcome, Release};

/// Revokes access when it is dropped. That waits for at most one copy.
struct Guard(Access);

impl Drop for Guard {
    fn drop(&mut self) {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = None;
    }
}

struct Entry {
    guard: Guard,
    hold: Hold,
    /// The request that waits, and what tells its transfer of a revocation.
    import: Option<(RequestId, flume::Sender<()>)>,
}

pub(crate) struct Holds {
    /// The cache, and the fingerprint of the weights. `None` during a sleep.
    pub source: Option<(Arc<dyn KvStore>, Arc<str>)>,
    entries: HashMap<u64, Entry>,
    imports: HashMap<RequestId, u64>,
    serial: u64,
    routes_per_token: usize,
    release: Release,
}

impl Holds {
    pub fn new(release: Release, routes_per_token: usize) -> Self {
        let (entries, imports) = Default::default();
        Self { source: None, entries, imports, serial: 0, routes_per_token, release }
    }

    pub fn export(&mut self, hold: Hold) -> HeldKv {
        self.lend(hold, None)
    }

    pub fn import(&mut self, request: RequestId, hold: Hold) -> KvImport {
        let ((sender, alive), first_block) = (flume::bounded(0), hold.filled());
        let held = self.lend(hold, Some((request, sender)));
        self.imports.insert(request, held.id);
        KvImport { held, first_block, written_bytes: 0, routes: Vec::new(), alive }
    }

    /// Returns the request that must fail, and why. A hold that was revoked is no error.
    pub fn release(
        &mut self,
        id: u64,
        outcome: Outcome,
        scheduler: &mut Scheduler,
    ) -> Option<(RequestId, String)> {
        let Entry { guard, hold, import } = self.entries.remove(&id)?;
        drop(guard);
        let Some((request, _)) = import else {
            scheduler.release(hold);
            return None;
        };
        self.imports.remove(&request);
        let loaded = if let Outcome::Loaded(routes) = &outcome { Some(&routes[..]) } else { None };
        scheduler.end_import(request, hold, loaded);
        if let Outcome::Failed(cause) = outcome { Some((request, cause)) } else { None }
    }

    pub fn revoke_import(&mut self, request: RequestId, scheduler: &mut Scheduler) {
        if let Some(&id) = self.imports.get(&request) {
            self.release(id, Outcome::Dropped, scheduler);
        }
    }

    pub fn revoke_exports(&mut self, scheduler: &mut Scheduler) {
        let exports = self.entries.iter().filter(|(_, entry)| entry.import.is_none());
        for id in Vec::from_iter(exports.map(|(&id, _)| id)) {
            self.release(id, Outcome::Dropped, scheduler);
        }
    }

    pub fn revoke_all(&mut self, scheduler: &mut Scheduler) {
        for id in Vec::from_iter(self.entries.keys().copied()) {
            self.release(id, Outcome::Dropped, scheduler);
        }
    }

    fn lend(&mut self, mut hold: Hold, import: Option<(RequestId, flume::Sender<()>)>) -> HeldKv {
        let (store, fingerprint) = self.source.clone().expect("steps run only when awake");
        self.serial += 1;
        let (full, partial) = hold.blocks().split_at(hold.tokens() / BLOCK_SIZE);
        let held = HeldKv {
            layout: store.layout(),
            fingerprint,
            blocks: [full, hold.state(), partial].concat(),
            tokens: hold.tokens(),
            state_blocks: hold.state().len(),
            routes_per_token: self.routes_per_token,
            routes: hold.take_routes(),
            access: Arc::new(Mutex::new(Some(store))),
            id: self.serial,
            outcome: Outcome::Dropped,
            release: self.release.clone(),
        };
        self.entries.insert(held.id, Entry { guard: Guard(held.access.clone()), hold, import });
        held
    }
}
