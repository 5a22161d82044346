//! The paged KV cache, in f32.
//!
//! A block holds a tile for each layer and KV head. A tile's keys and values are both panels of a
//! product: keys as `[dimension][token]`, values as `[16 dimensions][token][dimension]`.

use rollick_core::{BLOCK_SIZE, BlockCopy, BlockId};
use rollick_model::ModelConfig;

use crate::memory::{CpuError, Grid, Split};
use crate::simd::{LANES, Lanes};

const _: () = assert!(BLOCK_SIZE == LANES, "the scores of a block are one vector");

/// Sizes, in vectors.
#[derive(Clone, Copy)]
pub(crate) struct Layout {
    kv_heads: usize,
    head_dim: usize,
    tile: usize,
    block: usize,
}

impl Layout {
    pub fn new(config: &ModelConfig) -> Self {
        let (kv_heads, head_dim) = (config.num_kv_heads, config.head_dim);
        let tile = head_dim + head_dim.next_multiple_of(LANES);
        // An odd count keeps one head's tiles in successive blocks out of the same cache sets.
        Self { kv_heads, head_dim, tile, block: ((config.num_layers() * kv_heads) | 1) * tile }
    }

    pub fn block_bytes(&self) -> usize {
        self.block * size_of::<Lanes>()
    }

    fn tile_start(&self, layer: usize, head: usize) -> usize {
        (layer * self.kv_heads + head) * self.tile
    }
}

pub(crate) struct KvCache {
    layout: Layout,
    blocks: Grid,
}

impl KvCache {
    pub fn new(layout: Layout, blocks: usize) -> Result<Self, CpuError> {
        Ok(Self {
            layout,
            blocks: Grid::new("the KV cache; lower --kv-cache-tokens", blocks, layout.block)?,
        })
    }

    pub fn copy(&mut self, BlockCopy { from, to }: BlockCopy) {
        let size = self.layout.block;
        let start = from as usize * size;
        self.blocks.all_mut().copy_within(start..start + size, to as usize * size);
    }

    pub fn head(&self, layer: usize, head: usize) -> HeadCache<'_> {
        let tiles = &self.blocks.all()[self.layout.tile_start(layer, head)..];
        HeadCache { layout: self.layout, tiles }
    }

    pub fn writer(&mut self, layer: usize) -> Writer<'_> {
        Writer { layout: self.layout, layer, floats: self.blocks.split() }
    }
}

/// One KV head of one layer.
#[derive(Clone, Copy)]
pub(crate) struct HeadCache<'a> {
    layout: Layout,
    tiles: &'a [Lanes],
}

impl<'a> HeadCache<'a> {
    #[inline(always)]
    pub fn keys(&self, block: BlockId) -> &'a [Lanes] {
        &self.tiles[block as usize * self.layout.block..][..self.layout.head_dim]
    }

    /// Dimensions `16 * panel..` of the block's tokens.
    #[inline(always)]
    pub fn values(&self, block: BlockId, panel: usize) -> &'a [Lanes] {
        let start = block as usize * self.layout.block + self.layout.head_dim + panel * BLOCK_SIZE;
        &self.tiles[start..][..BLOCK_SIZE]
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
