//! A prompt's KV, on its way to or from another engine. The bytes move on the caller's thread.

use std::fmt;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use rollick_core::{BLOCK_SIZE, BlockId, ExecutorError, KvLayout, KvStore};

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

/// How a transfer ended.
#[derive(Default)]
pub(crate) enum Outcome {
    #[default]
    Dropped,
    /// With the routed experts of the tokens that came.
    Loaded(Vec<u16>),
    Failed(String),
}

/// Tells the engine's thread that the hold of that id is over.
pub(crate) type Release = Arc<dyn Fn(u64, Outcome) + Send + Sync>;

/// Some of a transfer's bytes. Both sides list the same parts, in the same order.
pub struct KvPart {
    pub bytes: usize,
    content: Content,
}

enum Content {
    /// One layer of a run of blocks, in the order of [`KvStore`].
    Blocks { layer: usize, blocks: Range<usize> },
    /// Some ids of routed experts.
    Routes(Range<usize>),
}

/// Blocks for all of a prompt but its last token. Dropping it gives them back.
///
/// The blocks of a recurrent state travel like full blocks of KV, and come just after those.
pub struct HeldKv {
    pub(crate) layout: KvLayout,
    /// Of the weights that the KV belongs to.
    pub fingerprint: Arc<str>,
    pub(crate) state_blocks: usize,
    /// Zero unless routed experts are recorded.
    pub(crate) routes_per_token: usize,
    pub(crate) routes: Vec<u16>,
    pub(crate) blocks: Vec<BlockId>,
    pub(crate) tokens: usize,
    pub(crate) access: Access,
    pub(crate) id: u64,
    pub(crate) outcome: Outcome,
    pub(crate) release: Release,
}

impl HeldKv {
    /// What vLLM's tickets list. They mean nothing to another engine.
    pub fn ids(&self) -> &[u32] {
        &self.blocks
    }

    /// Two engines can exchange KV only if this is the same.
    pub fn format(&self) -> String {
        let KvLayout { format, layers, heads, head_dim, tile_bytes } = self.layout;
        let mut text = format!("{format} {layers} {heads} {head_dim} {tile_bytes}");
        if self.state_blocks + self.routes_per_token > 0 {
            text += &format!(" {} {}", self.state_blocks, self.routes_per_token);
        }
        text
    }

    /// What an importer lacks, from its [`KvImport::start`] on. A part has up to `max_bytes`, or
    /// one layer of one block if that is more.
    pub fn parts(&self, start: usize, max_bytes: usize) -> impl Iterator<Item = KvPart> + use<> {
        let runs = move |all: Range<usize>, item_bytes: usize| {
            let (run, end) = ((max_bytes / item_bytes).max(1), all.end);
            let items = all.step_by(run).map(move |first| first..end.min(first + run));
            items.map(move |items| (items.len() * item_bytes, items))
        };
        let (layout, blocks) = (self.layout, start..self.blocks.len());
        let layer = move |layer| {
            let runs = runs(blocks.clone(), layout.heads * layout.tile_bytes);
            runs.map(move |(bytes, blocks)| (bytes, Content::Blocks { layer, blocks }))
        };
        let ids = start * BLOCK_SIZE * self.routes_per_token..self.tokens * self.routes_per_token;
        let routes = runs(ids, size_of::<u16>()).map(|(bytes, ids)| (bytes, Content::Routes(ids)));
        let all = (0..layout.layers).flat_map(layer).chain(routes);
        all.map(|(bytes, content)| KvPart { bytes, content })
    }

    pub fn is_revoked(&self) -> bool {
        !self.access.lock().is_ok_and(|store| store.is_some())
    }

    pub fn read(&self, part: &KvPart, out: &mut [u8]) -> Result<(), KvError> {
        match &part.content {
            &Content::Blocks { layer, ref blocks } => {
                let tokens =
                    self.tokens + self.state_blocks * BLOCK_SIZE - blocks.start * BLOCK_SIZE;
                // SAFETY: the engine neither writes held blocks nor frees them while we have access.
                self.copy(layer, blocks.clone(), out.len(), |store, ids| unsafe {
                    store.read(layer, ids, tokens, out)
                })
            }
            Content::Routes(ids) => {
                let places = out.as_chunks_mut().0.iter_mut();
                places.zip(&self.routes[ids.clone()]).for_each(|(out, id)| *out = id.to_le_bytes());
                Ok(())
            }
        }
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
        (self.release)(self.id, std::mem::take(&mut self.outcome));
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
    pub(crate) written_bytes: usize,
    pub(crate) routes: Vec<u16>,
    pub(crate) alive: flume::Receiver<()>,
}

impl KvImport {
    pub fn held(&self) -> &HeldKv {
        &self.held
    }

    /// Where the prefix cache stopped having the prompt, for [`HeldKv::parts`].
    pub fn start(&self) -> usize {
        self.first_block
    }

    /// Parts must come in their order.
    pub fn write(&mut self, part: &KvPart, bytes: &[u8]) -> Result<(), KvError> {
        self.written_bytes += bytes.len();
        match &part.content {
            &Content::Blocks { layer, ref blocks } => {
                assert!(blocks.start >= self.first_block, "those blocks are shared");
                // SAFETY: these blocks are ours alone, and the engine does not free them while we
                // have access.
                self.held.copy(layer, blocks.clone(), bytes.len(), |store, ids| unsafe {
                    store.write(layer, ids, bytes)
                })
            }
            Content::Routes(_) => {
                self.routes.extend(bytes.as_chunks().0.iter().map(|&id| u16::from_le_bytes(id)));
                Ok(())
            }
        }
    }

    /// Ends when the engine has taken the blocks back.
    pub fn revoked(&self) -> impl Future<Output = ()> + use<> {
        let alive = self.alive.clone();
        async move { _ = alive.into_recv_async().await }
    }

    /// Lets the request run on the KV. Every part has come.
    pub fn commit(mut self) {
        let parts = self.held.parts(self.first_block, u32::MAX as usize);
        assert_eq!(self.written_bytes, parts.map(|part| part.bytes).sum::<usize>());
        self.held.outcome = Outcome::Loaded(self.routes);
    }

    /// Ends the request with [`EngineError::Transfer`](crate::EngineError::Transfer).
    pub fn fail(mut self, cause: String) {
        self.held.outcome = Outcome::Failed(cause);
    }
}
