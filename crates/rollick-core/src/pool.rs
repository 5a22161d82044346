//! KV blocks and the prefix cache over them.
//!
//! - A block is held (referenced), idle (unreferenced but cached), empty, or never yet used.
//! - Empty blocks are reused before new ones are touched, so memory follows the work. Idle blocks
//!   are evicted least recently used first.
//! - A key is a BLAKE3 chain over all the tokens up to some point in a block. Keys cannot be made to
//!   collide, so a hit needs no comparison of tokens.
//! - Every operation is O(1).

use std::collections::HashMap;

use hashlink::LinkedHashSet;

/// Tokens in a KV block.
pub const BLOCK_SIZE: usize = 16;

pub type BlockId = u32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct PrefixKey(blake3::Hash);

impl PrefixKey {
    pub fn root(salt: Option<&str>) -> Self {
        Self(blake3::hash(salt.unwrap_or_default().as_bytes()))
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
}

pub(crate) struct BlockPool {
    capacity: usize,
    max_idle: usize,
    /// The blocks that have ever been used.
    blocks: Vec<Block>,
    empty: Vec<BlockId>,
    idle: LinkedHashSet<BlockId>,
    index: HashMap<PrefixKey, BlockId>,
}

impl BlockPool {
    /// With `max_idle` blocks idle, the pool evicts rather than touch new memory.
    pub fn new(capacity: usize, max_idle: usize) -> Self {
        let (blocks, empty, idle, index) = Default::default();
        Self { capacity, max_idle, blocks, empty, idle, index }
    }

    pub fn held(&self) -> usize {
        self.touched() - self.empty.len() - self.idle.len()
    }

    pub fn touched(&self) -> usize {
        self.blocks.len()
    }

    pub fn available(&self) -> usize {
        self.capacity - self.held()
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
            id
        });
        self.blocks[id as usize].references = 1;
        id
    }

    /// Adds a reference to a held or idle block.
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
            0 if block.keys.is_empty() => self.empty.push(id),
            0 => _ = self.idle.insert(id),
            _ => {}
        }
    }

    pub fn lookup(&self, key: &PrefixKey) -> Option<BlockId> {
        self.index.get(key).copied()
    }

    /// Offers a held block to the cache. False if another block already has that prefix.
    pub fn publish(&mut self, key: PrefixKey, id: BlockId) -> bool {
        let new = !self.index.contains_key(&key);
        if new {
            self.index.insert(key, id);
            self.blocks[id as usize].keys.push(key);
        }
        new
    }

    /// Forgets every prefix. Held blocks stay with their holders.
    pub fn clear_cache(&mut self) {
        for (_, id) in self.index.drain() {
            self.blocks[id as usize].keys.clear();
        }
        self.empty.extend(self.idle.drain());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cache(pool: &mut BlockPool, token: u32) -> PrefixKey {
        let key = PrefixKey::root(None).extend([token].into_iter());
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
    fn a_bound_on_idle_blocks_bounds_the_memory_touched() {
        let mut pool = BlockPool::new(1000, 3);
        (0..100).for_each(|token| _ = cache(&mut pool, token));
        assert_eq!((pool.touched(), pool.available()), (4, 1000));
    }
}
