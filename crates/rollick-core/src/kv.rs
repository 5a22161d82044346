//! A back end's KV cache, as other threads copy it while steps run.

use crate::{BlockId, ExecutorError};

/// Caches with equal layouts can exchange bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KvLayout {
    /// Names the element type, and the order of the elements in a tile.
    pub format: &'static str,
    pub layers: usize,
    pub heads: usize,
    pub head_dim: usize,
    /// A tile is one head's keys and values for one block of one layer.
    pub tile_bytes: usize,
}

/// Copies one layer of some blocks. The bytes are tiles: head by head, and in a head block by block.
pub trait KvStore: Send + Sync {
    fn layout(&self) -> KvLayout;

    /// Places past the first `tokens` read as zeros, since they may hold another request's KV.
    ///
    /// # Safety
    /// The executor is alive and awake, and nothing writes those tokens meanwhile.
    unsafe fn read(
        &self,
        layer: usize,
        blocks: &[BlockId],
        tokens: usize,
        out: &mut [u8],
    ) -> Result<(), ExecutorError>;

    /// # Safety
    /// The executor is alive and awake, and nothing else uses the blocks meanwhile.
    unsafe fn write(
        &self,
        layer: usize,
        blocks: &[BlockId],
        bytes: &[u8],
    ) -> Result<(), ExecutorError>;
}
