//! A prompt's KV, on its way to or from another engine. The bytes move on the caller's thread.

use std::fmt;
use std::ops::Range;
use std::sync::{Arc, Mutex, mpsc};

use rollick_core::{BLOCK_SIZE, BlockId, ExecutorError, KvLayout, KvStore};

use crate::holds::Outcome;
use crate::worker::Command;

/// A request's part in a prefill/decode split.
#[derive(Default)]
pub struct Handoff {
    pub(crate) export: bool,
    pub(crate) import: Option<flume::Sender<KvImport>>,
}

impl Handoff {
    /// With `export`, the output of a request that is not aborted has its prompt's KV.
    pub fn new(export: bool) -> Self {
        Self { export, import: None }
    }

    /// Has the request ask for its prompt's KV, once the cache has room. The future gives `None` if
    /// the request has ended or needs none.
    pub fn import(&mut self) -> impl Future<Output = Option<KvImport>> + use<> {
        let (sender, receiver) = flume::bounded(1);
        self.import = Some(sender);
        async move { receiver.into_recv_async().await.ok() }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum KvError {
    /// An abort, an update or a sleep took the blocks back.
    #[error("the KV is no longer held")]
    Revoked,
    #[error("{0}")]
    Device(ExecutorError),
}

/// The engine empties it to take the blocks back, so it is locked for the length of each copy.
pub(crate) type Access = Arc<Mutex<Option<Arc<dyn KvStore>>>>;

/// Blocks for all of a prompt but its last token. Dropping it gives them back.
///
/// The blocks of a recurrent state travel like full blocks of KV, and come just after those.
pub struct HeldKv {
    pub layout: KvLayout,
    /// Of the weights that the KV belongs to.
    pub fingerprint: Arc<str>,
    pub state_blocks: usize,
    /// Zero unless routed experts are recorded.
    pub routes_per_token: usize,
    pub(crate) routes: Vec<u16>,
    pub(crate) blocks: Vec<BlockId>,
    pub(crate) tokens: usize,
    pub(crate) access: Access,
    pub(crate) id: u64,
    pub(crate) outcome: Outcome,
    pub(crate) commands: mpsc::Sender<Command>,
}

impl HeldKv {
    pub fn blocks(&self) -> &[BlockId] {
        &self.blocks
    }

    /// The routed experts of an export's tokens, from that block on.
    pub fn routes(&self, first_block: usize) -> &[u16] {
        self.routes.get(first_block * BLOCK_SIZE * self.routes_per_token..).unwrap_or_default()
    }

    pub fn is_revoked(&self) -> bool {
        !self.access.lock().is_ok_and(|store| store.is_some())
    }

    /// Copies out one layer of some of its blocks, in the order of [`KvStore`].
    pub fn read(&self, layer: usize, blocks: Range<usize>, out: &mut [u8]) -> Result<(), KvError> {
        let tokens = self.tokens + self.state_blocks * BLOCK_SIZE - blocks.start * BLOCK_SIZE;
        // SAFETY: the engine neither writes held blocks nor frees them while we have access.
        self.copy(layer, blocks, out.len(), |store, ids| unsafe {
            store.read(layer, ids, tokens, out)
        })
    }

    fn copy(
        &self,
        layer: usize,
        blocks: Range<usize>,
        bytes: usize,
        copy: impl FnOnce(&dyn KvStore, &[BlockId]) -> Result<(), ExecutorError>,
    ) -> Result<(), KvError> {
        let KvLayout { layers, heads, tile_bytes, .. } = self.layout;
        assert!(layer < layers && bytes == blocks.len() * heads * tile_bytes);
        let (ids, access) = (&self.blocks[blocks], self.access.lock().or(Err(KvError::Revoked))?);
        copy(access.as_deref().ok_or(KvError::Revoked)?, ids).map_err(KvError::Device)
    }
}

impl Drop for HeldKv {
    fn drop(&mut self) {
        _ = self.commands.send(Command::Release(self.id, std::mem::take(&mut self.outcome)));
    }
}

impl fmt::Debug for HeldKv {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("HeldKv").field("tokens", &self.tokens).finish_non_exhaustive()
    }
}

/// Blocks that a request waits for. If this is dropped, the request computes them itself.
pub struct KvImport {
    pub(crate) held: HeldKv,
    pub(crate) first_block: usize,
    pub(crate) written_blocks: usize,
    pub(crate) routes: Vec<u16>,
    pub(crate) alive: flume::Receiver<()>,
}

impl KvImport {
    pub fn held(&self) -> &HeldKv {
        &self.held
    }

    /// The blocks that the prefix cache lacked.
    pub fn missing(&self) -> Range<usize> {
        self.first_block..self.held.blocks.len()
    }

    pub fn write(
        &mut self,
        layer: usize,
        blocks: Range<usize>,
        bytes: &[u8],
    ) -> Result<(), KvError> {
        assert!(blocks.start >= self.first_block, "those blocks are shared");
        self.written_blocks += blocks.len();
        // SAFETY: these blocks are ours alone, and the engine does not free them while we have access.
        self.held.copy(layer, blocks, bytes.len(), |store, ids| unsafe {
            store.write(layer, ids, bytes)
        })
    }

    /// How many ids of routed experts it still lacks.
    pub fn missing_routes(&self) -> usize {
        (self.held.tokens - self.first_block * BLOCK_SIZE) * self.held.routes_per_token
            - self.routes.len()
    }

    pub fn add_routes(&mut self, ids: impl IntoIterator<Item = u16>) {
        self.routes.extend(ids);
    }

    /// Ends when the engine has taken the blocks back.
    pub fn revoked(&self) -> impl Future<Output = ()> + use<> {
        let alive = self.alive.clone();
        async move { _ = alive.into_recv_async().await }
    }

    /// Lets the request run on the KV. Every layer of each missing block has come, and every route.
    pub fn commit(mut self) {
        assert_eq!(self.written_blocks, self.missing().len() * self.held.layout.layers);
        assert_eq!(self.missing_routes(), 0);
        self.held.outcome = Outcome::Loaded(self.routes);
    }

    /// Ends the request with [`EngineError::Transfer`](crate::EngineError::Transfer).
    pub fn fail(mut self, cause: String) {
        self.held.outcome = Outcome::Failed(cause);
    }
}
