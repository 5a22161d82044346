//! The paged KV cache.
//!
//! A block holds a tile for each layer and KV head. A tile's keys and values are both panels of a
//! product: keys as `[dimension][token]`, values as `[16 dimensions][token][dimension]`.
//!
//! In the fast precision they are i16. A word then holds two dimensions of a key, or one dimension of
//! two tokens' values, and the keys are followed by a vector of their scales and one of the values'.
//!
//! The tiles of other blocks hold the pages of recurrent states, which state.rs lays out.

use rollick_core::setting::KV_CACHE_TOKENS;
use rollick_core::{BLOCK_SIZE, BlockCopy, BlockId, ExecutorError, KvLayout, KvStore};
use rollick_model::ModelConfig;

use crate::Precision;
use crate::integer::{factor, norm_limit, round};
use crate::memory::{Arena, CpuError, Grid, Split};
use crate::simd::{LANES, Lanes, Simd};
use crate::state::StateLayout;

const _: () = assert!(BLOCK_SIZE == LANES, "the scores of a block are one vector");

/// Sizes, in vectors.
#[derive(Clone, Copy)]
pub(crate) struct Layout {
    layers: usize,
    kv_heads: usize,
    head_dim: usize,
    pub precision: Precision,
    /// A tile starts with these two, and is no larger unless a page of a state needs more.
    keys: usize,
    values: usize,
    tile: usize,
    block: usize,
    pub state: Option<StateLayout>,
}

impl Layout {
    pub fn new(config: &ModelConfig, precision: Precision) -> Self {
        let (layers, kv_heads, head_dim) =
            (config.attention_layers().count(), config.num_kv_heads, config.head_dim);
        let state = StateLayout::new(config);
        let (keys, values) = match precision {
            Precision::Exact => (head_dim, head_dim.next_multiple_of(LANES)),
            Precision::Fast => (head_dim.div_ceil(2) + 2, head_dim.next_multiple_of(LANES) / 2),
        };
        let tile = (keys + values).max(state.map_or(0, |state| state.page));
        // An odd count keeps one head's tiles in successive blocks out of the same cache sets.
        let block = ((layers * kv_heads) | 1) * tile;
        Self { layers, kv_heads, head_dim, precision, keys, values, tile, block, state }
    }

    /// The blocks that one recurrent state takes.
    pub fn state_blocks(&self) -> usize {
        let blocks = |state: StateLayout| {
            state.pages().div_ceil(self.tile / state.page).div_ceil(self.layers * self.kv_heads)
        };
        self.state.map_or(0, blocks)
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
        let mut memory = Arena::default().grid(
            format!("the KV cache; lower {KV_CACHE_TOKENS}"),
            blocks,
            layout.block,
        )?;
        // SAFETY: the grid is only kept from here on, and its mapping does not move with it.
        let vectors: Split<Lanes> = unsafe { memory.split().detach() };
        Ok(Self { layout, vectors, floats: vectors.cast(), _memory: memory })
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
    /// Nothing else may use the block.
    pub unsafe fn clear(&self, block: BlockId) {
        // SAFETY: the caller has it alone.
        unsafe { self.vectors.row(block as usize) }.fill([0.0; LANES]);
    }

    /// One page of the state in `blocks`.
    ///
    /// # Safety
    /// Nothing else may use that page.
    #[expect(clippy::mut_from_ref, reason = "tasks take different pages")]
    pub unsafe fn page(&self, blocks: &[BlockId], page: usize) -> &mut [Lanes] {
        let Layout { layers, kv_heads, tile, state, .. } = self.layout;
        let len = state.expect("the model has state").page;
        let (index, within) = (page / (tile / len), page % (tile / len));
        let (block, index) = (blocks[index / (layers * kv_heads)], index % (layers * kv_heads));
        // SAFETY: the caller has the page alone.
        unsafe { self.vectors.part(block as usize, index * tile + within * len, len) }
    }

    /// # Safety
    /// Nothing may write the blocks that are read through it.
    pub unsafe fn head(&self, layer: usize, head: usize) -> HeadCache<'_> {
        let start = self.layout.tile_start(layer, head);
        HeadCache {
            keys: self.layout.keys,
            values: self.layout.values,
            start,
            vectors: self.vectors,
        }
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
        let Layout { layers, kv_heads: heads, head_dim, tile, precision, .. } = self.layout;
        let format = if precision == Precision::Exact { "f32 panels" } else { "i16 panels" };
        let tile_bytes = tile * size_of::<Lanes>();
        KvLayout { format, layers, heads, head_dim, tile_bytes }
    }

    unsafe fn read(
        &self,
        layer: usize,
        blocks: &[BlockId],
        tokens: usize,
        out: &mut [u8],
    ) -> Result<(), ExecutorError> {
        let (Layout { keys, values, tile, precision, .. }, vector) =
            (self.layout, size_of::<Lanes>());
        let tiles = self.tiles(layer, blocks.len()).zip(out.chunks_exact_mut(tile * vector));
        for ((index, start), out) in tiles {
            // SAFETY: with one plan at a time, no sample writes a block after it has ended.
            let stored = unsafe { self.vectors.view(blocks[index] as usize, start, tile) };
            out.copy_from_slice(bytemuck::cast_slice(stored));
            let used = tokens - index * BLOCK_SIZE;
            if used < BLOCK_SIZE {
                let (keys, values) = out[..(keys + values) * vector].split_at_mut(keys * vector);
                keys.chunks_mut(vector).for_each(|keys| keys[used * size_of::<f32>()..].fill(0));
                if precision == Precision::Exact {
                    values.chunks_mut(BLOCK_SIZE * vector).for_each(|v| v[used * vector..].fill(0));
                    continue;
                }
                for (index, value) in values.as_chunks_mut().0.iter_mut().enumerate() {
                    let token = index / (2 * LANES) % (BLOCK_SIZE / 2) * 2 + index % 2;
                    *value = if token < used { *value } else { [0; 2] };
                }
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
    keys: usize,
    values: usize,
    start: usize,
    vectors: Split<'a, Lanes>,
}

impl<'a> HeadCache<'a> {
    #[inline(always)]
    pub fn keys(&self, block: BlockId) -> &'a [Lanes] {
        // SAFETY: see `KvCache::head`.
        unsafe { self.vectors.view(block as usize, self.start, self.keys) }
    }

    #[inline(always)]
    pub fn values(&self, block: BlockId) -> &'a [Lanes] {
        // SAFETY: see `KvCache::head`.
        unsafe { self.vectors.view(block as usize, self.start + self.keys, self.values) }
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
    pub unsafe fn store<S: Simd>(
        &self,
        s: S,
        block: BlockId,
        token: usize,
        head: usize,
        key: &[f32],
        value: &[f32],
    ) {
        let keys = self.layout.tile_start(self.layer, head);
        let values = keys + self.layout.keys;
        // SAFETY: every float written below belongs to this head and token.
        let part = |start, len| unsafe { self.floats.part(block as usize, start, len) };
        // A transfer sends whole tiles, so their padding must not keep another request's state.
        if token == 0 {
            let used = self.layout.keys + self.layout.values;
            part((keys + used) * LANES, (self.layout.tile - used) * LANES).fill(0.0);
        }
        if self.layout.precision == Precision::Fast {
            // A value needs no bound on its norm, since the weights that it meets have one on their sum.
            let factors = [factor(s, key, norm_limit(key.len())), factor(s, value, f32::INFINITY)];
            let put = |vector: usize, place: usize, x: i16| {
                // SAFETY: as above.
                unsafe {
                    self.floats.cast::<i16>().part(block as usize, vector * 2 * LANES + place, 1)
                        [0] = x
                };
            };
            let padded =
                |x: &[f32], at: usize, factor: f32| x.get(at).map_or(0, |x| round(x * factor));
            for pair in 0..key.len().div_ceil(2) {
                let words = [0, 1].map(|half| padded(key, 2 * pair + half, factors[0]));
                part((keys + pair) * LANES + token, 1)[0] = bytemuck::cast(words);
            }
            for dimension in 0..value.len().next_multiple_of(LANES) {
                let vector = values + (dimension / LANES * BLOCK_SIZE + token) / 2;
                put(
                    vector,
                    dimension % LANES * 2 + token % 2,
                    padded(value, dimension, factors[1]),
                );
            }
            for (vector, factor) in (values - 2..).zip(factors) {
                part(vector * LANES + token, 1)[0] = factor.recip();
            }
            return;
        }
        for (dimension, &x) in key.iter().enumerate() {
            part((keys + dimension) * LANES + token, 1)[0] = x;
        }
        for (panel, x) in value.chunks(LANES).enumerate() {
            let lanes = part((values + panel * BLOCK_SIZE + token) * LANES, LANES);
            lanes[..x.len()].copy_from_slice(x);
            lanes[x.len()..].fill(0.0);
        }
    }
}
