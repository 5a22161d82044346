//! Copies KV blocks to and from the host, on a stream of its own so that steps go on.

use std::sync::{Mutex, MutexGuard};

use rollick_core::{BLOCK_SIZE, BlockId, ExecutorError, KvLayout, KvStore};
use rollick_model::ModelConfig;

use crate::gpu::{Copier, Span};
use crate::kv_cache::KvCache;
use crate::layout::fragment_index;

/// 16 by 16 values in bf16.
const FRAGMENT_BYTES: usize = 512;

pub(crate) struct Store {
    layout: KvLayout,
    cache: KvCache,
    copier: Mutex<Box<dyn Copier>>,
}

impl Store {
    pub fn new(model: &ModelConfig, cache: KvCache, copier: Box<dyn Copier>) -> Self {
        let layout = KvLayout {
            format: "bf16 fragments",
            layers: cache.layers,
            heads: model.num_kv_heads,
            head_dim: model.head_dim,
            tile_bytes: cache.block_bytes / model.num_kv_heads,
        };
        Self { layout, cache, copier: Mutex::new(copier) }
    }

    fn copier(&self) -> MutexGuard<'_, Box<dyn Copier>> {
        self.copier.lock().expect("no holder panics")
    }

    /// Neighbouring blocks take one copy.
    fn spans(&self, layer: usize, blocks: &[BlockId]) -> Vec<Span> {
        let span = |run: &[BlockId]| Span {
            start: self.cache.layer(layer) + u64::from(run[0]) * self.cache.block_bytes as u64,
            bytes: run.len() * self.cache.block_bytes,
        };
        blocks.chunk_by(|&block, &next| next == block + 1).map(span).collect()
    }

    /// For each tile of a transfer, its block and where it starts among the device's bytes.
    fn tiles(&self, blocks: usize) -> impl Iterator<Item = (usize, usize)> {
        let KvLayout { heads, tile_bytes, .. } = self.layout;
        let tile = move |head, block| (block, (block * heads + head) * tile_bytes);
        (0..heads).flat_map(move |head| (0..blocks).map(move |block| tile(head, block)))
    }
}

impl KvStore for Store {
    fn layout(&self) -> KvLayout {
        self.layout
    }

    unsafe fn read(
        &self,
        layer: usize,
        blocks: &[BlockId],
        tokens: usize,
        out: &mut [u8],
    ) -> Result<(), ExecutorError> {
        let (mut copier, size) = (self.copier(), self.layout.tile_bytes);
        // SAFETY: the executor is awake, so the cache is allocated.
        let stored = unsafe { copier.download(&self.spans(layer, blocks)) }?;
        for ((block, start), tile) in self.tiles(blocks.len()).zip(out.chunks_exact_mut(size)) {
            tile.copy_from_slice(&stored[start..][..size]);
            clear_from(tokens - block * BLOCK_SIZE, tile);
        }
        Ok(())
    }

    unsafe fn write(
        &self,
        layer: usize,
        blocks: &[BlockId],
        bytes: &[u8],
    ) -> Result<(), ExecutorError> {
        let size = self.layout.tile_bytes;
        let mut fill = |staged: &mut [u8]| {
            for ((_, start), tile) in self.tiles(blocks.len()).zip(bytes.chunks_exact(size)) {
                staged[start..][..size].copy_from_slice(tile);
            }
        };
        // SAFETY: the executor is awake, and no step uses these blocks.
        Ok(unsafe { self.copier().upload(&self.spans(layer, blocks), &mut fill) }?)
    }
}

/// Zeros a tile's tokens from `first` on. See `place_head`.
fn clear_from(first: usize, tile: &mut [u8]) {
    let (keys, values) = tile.split_at_mut(tile.len() / 2);
    for token in first..BLOCK_SIZE {
        let fragments = keys.chunks_mut(FRAGMENT_BYTES).zip(values.chunks_mut(FRAGMENT_BYTES));
        for (keys, values) in fragments {
            for dimension in 0..16 {
                keys.as_chunks_mut().0[fragment_index(token, dimension)] = [0; 2];
                values.as_chunks_mut().0[fragment_index(dimension, token)] = [0; 2];
            }
        }
    }
}
