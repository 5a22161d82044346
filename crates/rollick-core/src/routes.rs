//! The experts that each cached token was routed to.
//!
//! They are kept by block, beside the KV, so whatever finds a token's KV finds its experts too.

use std::ops::Range;

use crate::{BLOCK_SIZE, BlockCopy, BlockId};

pub(crate) struct Routes {
    /// Ids for each token. With none, nothing is kept.
    width: usize,
    /// Grows to the highest block written.
    ids: Vec<u16>,
}

impl Routes {
    pub fn new(width: usize) -> Self {
        Self { width, ids: Vec::new() }
    }

    pub fn is_on(&self) -> bool {
        self.width > 0
    }

    /// Stores the ids of consecutive tokens, from `position` of a block table on.
    pub fn write(&mut self, table: &[BlockId], position: usize, ids: &[u16]) {
        for (position, ids) in (position..).zip(ids.chunks_exact(self.width.max(1))) {
            let start = self.room(table[position / BLOCK_SIZE]).start;
            self.ids[start + position % BLOCK_SIZE * self.width..][..self.width]
                .copy_from_slice(ids);
        }
    }

    pub fn read(&self, table: &[BlockId], positions: Range<usize>) -> Vec<u16> {
        let mut ids = Vec::with_capacity(positions.len() * self.width);
        for position in positions.take_while(|_| self.is_on()) {
            let place = table[position / BLOCK_SIZE] as usize * BLOCK_SIZE + position % BLOCK_SIZE;
            ids.extend(&self.ids[place * self.width..][..self.width]);
        }
        ids
    }

    pub fn copy(&mut self, BlockCopy { from, to }: BlockCopy) {
        let (from, to) = (self.room(from), self.room(to));
        self.ids.copy_within(from, to.start);
    }

    fn room(&mut self, block: BlockId) -> Range<usize> {
        let len = BLOCK_SIZE * self.width;
        let end = (block as usize + 1) * len;
        self.ids.resize(self.ids.len().max(end), 0);
        end - len..end
    }
}
