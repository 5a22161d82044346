//! The paged KV cache, in f32.
//!
//! A block holds a tile for each layer and KV head. A tile's keys and values are both panels of a
//! product: keys as `[dimension][token]`, values as `[16 dimensions][token][dimension]`.

use rollick_core::{BLOCK_SIZE, BlockCopy, BlockId, ExecutorError, KvLayout, KvStore};
use rollick_model::ModelConfig;

use crate::memory::{Arena, CpuError, Grid, Split};
use crate::simd::{LANES, Lanes};

const _: () = assert!(BLOCK_SIZE == LANES, "the scores of a block are one vector");

/// Sizes, in vectors.
#[derive(Clone, Copy)]
pub(crate) struct Layout {
    layers: usize,
    kv_heads: usize,
    head_dim: usize,
    tile: usize,
    block: usize,
}

impl Layout {
    pub fn new(config: &ModelConfig) -> Self {
        let (layers, kv_heads, head_dim) =
            (config.num_layers(), config.num_kv_heads, config.head_dim);
        let tile = head_dim + head_dim.next_multiple_of(LANES);
        // An odd count keeps one head's tiles in successive blocks out of the same cache sets.
        Self { layers, kv_heads, head_dim, tile, block: ((layers * kv_heads) | 1) * tile }
    }

    pub fn block_bytes(&self) -> usize {
        self.block * size_of::<Lanes>()
    }

    fn tile_start(&self, layer: usize, head: usize) -> usize {
        (layer * self.kv_heads + head) * self.tile
    }
}

/// Steps and transfers use it at the same time. The scheduler gives each its own blocks to write.
pub(crate) struct KvCache {
    pub layout: Layout,
    vectors: Split<'static, Lanes>,
    floats: Split<'static, f32>,
    _memory: Grid,
}

impl KvCache {
    pub fn new(layout: Layout, blocks: usize) -> Result<Self, CpuError> {
        let mut memory =
            Arena::default().grid("the KV cache; lower --kv-cache-tokens", blocks, layout.block)?;
        // SAFETY: the grid is only kept from here on, and its mapping does not move with it.
        let (vectors, floats) = unsafe { (memory.split().detach(), memory.split().detach()) };
        Ok(Self { layout, vectors, floats, _memory: memory })
    }

    /// # Safety
    /// Nothing else may write `from` or use `to`.
    pub unsafe fn copy(&self, BlockCopy { from, to }: BlockCopy) {
        // SAFETY: the caller has `to` alone, and the two differ.
        unsafe {
            let from = self.vectors.view(from as usize, 0, self.layout.block);
            self.vectors.row(to as usize).copy_from_slice(from);
        }
    }

    /// # Safety
    /// Nothing may write the blocks that are read through it.
    pub unsafe fn head(&self, layer: usize, head: usize) -> HeadCache<'_> {
        let start = self.layout.tile_start(layer, head);
        HeadCache { head_dim: self.layout.head_dim, start, vectors: self.vectors }
    }

    pub fn writer(&self, layer: usize) -> Writer<'_> {
        Writer { layout: self.layout, layer, floats: self.floats }
    }

    /// The index in `blocks` and the start in its block of each tile, in the order of a transfer.
    fn tiles(&self, layer: usize, blocks: usize) -> impl Iterator<Item = (usize, usize)> {
        let starts = (0..self.layout.kv_heads).map(move |head| self.layout.tile_start(layer, head));
        starts.flat_map(move |start| (0..blocks).map(move |index| (index, start)))
    }
}

impl KvStore for KvCache {
    fn layout(&self) -> KvLayout {
        let Layout { layers, kv_heads: heads, head_dim, tile, .. } = self.layout;
        let tile_bytes = tile * size_of::<Lanes>();
        KvLayout { format: "f32 panels", layers, heads, head_dim, tile_bytes }
    }

    unsafe fn read(
        &self,
        layer: usize,
        blocks: &[BlockId],
        tokens: usize,
        out: &mut [u8],
    ) -> Result<(), ExecutorError> {
        let (Layout { head_dim, tile, .. }, vector) = (self.layout, size_of::<Lanes>());
        let tiles = self.tiles(layer, blocks.len()).zip(out.chunks_exact_mut(tile * vector));
        for ((index, start), out) in tiles {
            // SAFETY: with one plan at a time, no sample writes a block after it has ended.
            let stored = unsafe { self.vectors.view(blocks[index] as usize, start, tile) };
            out.copy_from_slice(bytemuck::cast_slice(stored));
            let used = tokens - index * BLOCK_SIZE;
            if used < BLOCK_SIZE {
                let (keys, values) = out.split_at_mut(head_dim * vector);
                keys.chunks_mut(vector).for_each(|keys| keys[used * size_of::<f32>()..].fill(0));
                values.chunks_mut(BLOCK_SIZE * vector).for_each(|v| v[used * vector..].fill(0));
            }
        }
        Ok(())
    }

    unsafe fn write(
        &self,
        layer: usize,
        blocks: &[BlockId],
        bytes: &[u8],
    ) -> Result<(), ExecutorError> {
        let tile = self.layout.tile;
        let tiles = bytes.chunks_exact(tile * size_of::<Lanes>());
        for ((index, start), bytes) in self.tiles(layer, blocks.len()).zip(tiles) {
            // SAFETY: the caller has the blocks alone.
            let stored = unsafe { self.vectors.part(blocks[index] as usize, start, tile) };
            bytemuck::cast_slice_mut(stored).copy_from_slice(bytes);
        }
        Ok(())
    }
}

/// One KV head of one layer.
#[derive(Clone, Copy)]
pub(crate) struct HeadCache<'a> {
    head_dim: usize,
    start: usize,
    vectors: Split<'a, Lanes>,
}

impl<'a> HeadCache<'a> {
    #[inline(always)]
    pub fn keys(&self, block: BlockId) -> &'a [Lanes] {
        // SAFETY: see `KvCache::head`.
        unsafe { self.vectors.view(block as usize, self.start, self.head_dim) }
    }

    #[inline(always)]
    pub fn values(&self, block: BlockId) -> &'a [Lanes] {
        let (start, len) = (self.start + self.head_dim, self.head_dim.next_multiple_of(LANES));
        // SAFETY: see `KvCache::head`.
        unsafe { self.vectors.view(block as usize, start, len) }
    }
}

/// Lets tasks store into one layer.
pub(crate) struct Writer<'a> {
    layout: Layout,
    layer: usize,
    floats: Split<'a, f32>,
}

impl Writer<'_> {
    /// # Safety
    /// No other task may store this head of this token of the block.
    #[inline(always)]
    pub unsafe fn store(
        &self,
        block: BlockId,
        token: usize,
        head: usize,
        key: &[f32],
        value: &[f32],
    ) {
        let keys = self.layout.tile_start(self.layer, head);
        let values = keys + self.layout.head_dim;
        // SAFETY: every float written below belongs to this head and token.
        let part = |start, len| unsafe { self.floats.part(block as usize, start, len) };
        for (dimension, &x) in key.iter().enumerate() {
            part((keys + dimension) * LANES + token, 1)[0] = x;
        }
        for (panel, x) in value.chunks(LANES).enumerate() {
            part((values + panel * BLOCK_SIZE + token) * LANES, x.len()).copy_from_slice(x);
        }
    }
}
