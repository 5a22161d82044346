//! KV blocks and the prefix cache over them.
//!
//! - A block is in use (referenced), idle (unreferenced but cached), empty, or never yet used.
//! - Empty blocks are reused before new ones are touched, so memory follows the work. Idle blocks
//!   are evicted least recently used first.
//! - A key is a BLAKE3 chain over all the tokens up to some point in a block. Keys cannot be made to
//!   collide, so a hit needs no comparison of tokens.
//! - A recurrent state lives in blocks too, so one size bounds both. A cached one is a snapshot,
//!   under the key of the tokens that it has seen. Evicting one of its blocks frees them all.
//! - No operation's time grows with the pool.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, HashMap};

use hashlink::LinkedHashSet;

/// Tokens in a KV block.
pub const BLOCK_SIZE: usize = 16;

pub type BlockId = u32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct PrefixKey(blake3::Hash);

impl PrefixKey {
    pub fn root(salt: Option<&str>, adapter: Option<&str>) -> Self {
        let [salt, adapter] =
            [salt, adapter].map(|text| blake3::hash(text.unwrap_or("").as_bytes()));
        Self(blake3::keyed_hash(adapter.as_bytes(), salt.as_bytes()))
    }

    pub fn short(&self) -> u64 {
        u64::from_le_bytes(*self.0.as_bytes().first_chunk().expect("it has 32 bytes"))
    }

    /// The key of this prefix followed by at most a block of `tokens`.
    pub fn extend(&self, tokens: impl Iterator<Item = u32>) -> Self {
        let mut bytes = [0; 4 * BLOCK_SIZE];
        let mut len = 0;
        for token in tokens {
            bytes[len..len + 4].copy_from_slice(&token.to_le_bytes());
            len += 4;
        }
        Self(blake3::keyed_hash(self.0.as_bytes(), &bytes[..len]))
    }
}

#[derive(Default)]
struct Block {
    references: u32,
    /// A prompt's last block has one key for the prompt's end and, once full, one for its own.
    keys: Vec<PrefixKey>,
    /// The snapshot that it is a part of.
    snapshot: Option<PrefixKey>,
}

impl Block {
    fn is_cached(&self) -> bool {
        !self.keys.is_empty() || self.snapshot.is_some()
    }
}

struct Snapshot {
    position: usize,
    blocks: Vec<BlockId>,
}

pub(crate) struct BlockPool {
    capacity: usize,
    max_idle: usize,
    /// The blocks that have ever been used.
    blocks: Vec<Block>,
    empty: Vec<BlockId>,
    idle: LinkedHashSet<BlockId>,
    index: HashMap<PrefixKey, BlockId>,
    snapshots: HashMap<PrefixKey, Snapshot>,
    /// How many snapshots each position has, so that a lookup hashes only at those.
    snapshot_positions: BTreeMap<usize, usize>,
}

impl BlockPool {
    /// With `max_idle` blocks idle, the pool evicts rather than touch new memory.
    pub fn new(capacity: usize, max_idle: usize) -> Self {
        let (blocks, empty, idle, index, snapshots, snapshot_positions) = Default::default();
        Self { capacity, max_idle, blocks, empty, idle, index, snapshots, snapshot_positions }
    }

    pub fn in_use(&self) -> usize {
        self.touched() - self.empty.len() - self.idle.len()
    }

    pub fn touched(&self) -> usize {
        self.blocks.len()
    }

    pub fn available(&self) -> usize {
        self.capacity - self.in_use()
    }

    pub fn is_idle(&self, id: BlockId) -> bool {
        self.blocks[id as usize].references == 0
    }

    /// Takes a block. The caller has checked that one is available.
    pub fn allocate(&mut self) -> BlockId {
        let id = self.empty.pop().unwrap_or_else(|| {
            if self.touched() < self.capacity && self.idle.len() <= self.max_idle {
                self.blocks.push(Block::default());
                return (self.touched() - 1) as BlockId;
            }
            let id = self.idle.pop_front().expect("a block is available");
            for key in self.blocks[id as usize].keys.drain(..) {
                self.index.remove(&key);
            }
            if let Some(key) = self.blocks[id as usize].snapshot {
                self.drop_snapshot(&key);
            }
            id
        });
        self.blocks[id as usize].references = 1;
        id
    }

    pub fn allocate_many(&mut self, count: usize) -> Vec<BlockId> {
        (0..count).map(|_| self.allocate()).collect()
    }

    /// Adds a reference to a block that is in use or idle.
    pub fn share(&mut self, id: BlockId) {
        if self.is_idle(id) {
            self.idle.remove(&id);
        }
        self.blocks[id as usize].references += 1;
    }

    pub fn release(&mut self, id: BlockId) {
        let block = &mut self.blocks[id as usize];
        block.references -= 1;
        match block.references {
            0 if !block.is_cached() => self.empty.push(id),
            0 => _ = self.idle.insert(id),
            _ => {}
        }
    }

    pub fn share_all(&mut self, ids: &[BlockId]) {
        ids.iter().for_each(|&id| self.share(id));
    }

    /// Last first, so that the cache evicts a chain from its end.
    pub fn release_all(&mut self, ids: Vec<BlockId>) {
        ids.into_iter().rev().for_each(|id| self.release(id));
    }

    pub fn lookup(&self, key: &PrefixKey) -> Option<BlockId> {
        self.index.get(key).copied()
    }

    /// Offers a block in use to the cache. False if another in use already has that prefix. An idle one
    /// gives way, since its eviction would cut the chain of a sample that still runs.
    pub fn publish(&mut self, key: PrefixKey, id: BlockId) -> bool {
        if let Some(earlier) = self.lookup(&key) {
            if !self.is_idle(earlier) {
                return false;
            }
            self.blocks[earlier as usize].keys.retain(|own| *own != key);
            self.free_if_unused(earlier);
        }
        self.index.insert(key, id);
        self.blocks[id as usize].keys.push(key);
        true
    }

    pub fn snapshots(&self) -> usize {
        self.snapshots.len()
    }

    pub fn snapshot(&self, key: &PrefixKey) -> Option<&[BlockId]> {
        self.snapshots.get(key).map(|snapshot| &snapshot.blocks[..])
    }

    /// The positions up to `limit` at which some snapshot lies, the furthest first.
    pub fn snapshot_positions(&self, limit: usize) -> impl Iterator<Item = usize> {
        self.snapshot_positions.range(..=limit).rev().map(|(&position, _)| position)
    }

    /// Offers the cache a state in use that nothing will write again, in place of an earlier copy.
    pub fn publish_snapshot(&mut self, key: PrefixKey, position: usize, blocks: &[BlockId]) {
        self.drop_snapshot(&key);
        blocks.iter().for_each(|&id| self.blocks[id as usize].snapshot = Some(key));
        self.snapshots.insert(key, Snapshot { position, blocks: blocks.into() });
        *self.snapshot_positions.entry(position).or_default() += 1;
    }

    /// Makes a snapshot, if there is one, the last to be evicted.
    pub fn refresh_snapshot(&mut self, key: &PrefixKey) {
        for id in self.snapshots.get(key).into_iter().flat_map(|snapshot| &snapshot.blocks) {
            self.idle.to_back(id);
        }
    }

    /// Forgets every prefix. Blocks in use stay with their users.
    pub fn clear_cache(&mut self) {
        for (_, id) in self.index.drain() {
            self.blocks[id as usize].keys.clear();
        }
        for id in self.snapshots.drain().flat_map(|(_, snapshot)| snapshot.blocks) {
            self.blocks[id as usize].snapshot = None;
        }
        self.snapshot_positions.clear();
        self.empty.extend(self.idle.drain());
    }

    fn drop_snapshot(&mut self, key: &PrefixKey) {
        let Some(Snapshot { position, blocks }) = self.snapshots.remove(key) else { return };
        match self.snapshot_positions.entry(position) {
            Entry::Occupied(count) if *count.get() == 1 => _ = count.remove(),
            count => *count.or_default() -= 1,
        }
        for id in blocks {
            self.blocks[id as usize].snapshot = None;
            self.free_if_unused(id);
        }
    }

    fn free_if_unused(&mut self, id: BlockId) {
        if !self.blocks[id as usize].is_cached() && self.idle.remove(&id) {
            self.empty.push(id);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cache(pool: &mut BlockPool, token: u32) -> PrefixKey {
        let key = PrefixKey::root(None, None).extend([token].into_iter());
        let id = pool.allocate();
        pool.publish(key, id);
        pool.release(id);
        key
    }

    #[test]
    fn the_least_recently_used_prefix_is_evicted() {
        let mut pool = BlockPool::new(2, usize::MAX);
        let (first, second) = (cache(&mut pool, 1), cache(&mut pool, 2));
        let hit = pool.lookup(&first).unwrap();
        pool.share(hit);
        pool.release(hit);
        pool.allocate();
        assert_eq!((pool.lookup(&first), pool.lookup(&second)), (Some(hit), None));
    }

    #[test]
    fn evicting_one_block_of_a_snapshot_frees_the_rest_before_any_other_prefix() {
        let (mut pool, key) = (BlockPool::new(4, usize::MAX), PrefixKey::root(None, None));
        let state = pool.allocate_many(3);
        pool.publish_snapshot(key, 5, &state);
        pool.release_all(state);
        let later = cache(&mut pool, 1);
        assert_eq!(Vec::from_iter(pool.snapshot_positions(9)), [5]);
        pool.allocate();
        assert_eq!((pool.snapshot(&key), pool.snapshot_positions(9).count()), (None, 0));
        pool.allocate_many(2);
        assert!(pool.lookup(&later).is_some());
    }

    #[test]
    fn a_bound_on_idle_blocks_bounds_the_memory_touched() {
        let mut pool = BlockPool::new(1000, 3);
        (0..100).for_each(|token| _ = cache(&mut pool, token));
        assert_eq!((pool.touched(), pool.available()), (4, 1000));
    }
}
