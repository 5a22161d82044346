//! The blocks of one sample's recurrent state.
//!
//! KV serves any prefix of its tokens, but a state serves only the position where it stands. So a
//! sample stops at chosen positions, leaves its state there as a snapshot, and goes on in a copy.
//! A sample that starts from a snapshot makes the same copy.

use std::collections::VecDeque;
use std::mem::{replace, take};

use crate::pool::BlockPool;
use crate::{BlockCopy, BlockId};

/// Each list is empty or one whole state. For a model without state, all are empty.
#[derive(Default)]
pub(crate) struct State {
    /// What the sample's rows read and write.
    pub own: Vec<BlockId>,
    /// The state before the prompt's last token, kept for an export or for siblings that wait.
    pub of_prompt: Vec<BlockId>,
    /// A snapshot that its next plan must first copy into `own`.
    source: Vec<BlockId>,
    /// The positions ahead at which it leaves a snapshot, each with the blocks to go on in.
    stops: VecDeque<(usize, Vec<BlockId>)>,
}

impl State {
    /// The caller has a reference to `source`, and has checked that the pool has room.
    pub fn new(size: usize, source: Vec<BlockId>, stops: &[usize], pool: &mut BlockPool) -> Self {
        let stops = stops.iter().map(|&position| (position, pool.allocate_many(size))).collect();
        Self { own: pool.allocate_many(size), of_prompt: Vec::new(), source, stops }
    }

    pub fn next_stop(&self) -> Option<usize> {
        self.stops.front().map(|&(position, _)| position)
    }

    /// Whether `own` holds the state, as opposed to waiting for a copy of it.
    pub fn is_own(&self) -> bool {
        !self.own.is_empty() && self.source.is_empty()
    }

    /// The copies that its next rows need. Each comes with the reference to its source.
    pub fn take_copies(&mut self) -> impl Iterator<Item = BlockCopy> {
        take(&mut self.source).into_iter().zip(&self.own).map(|(from, &to)| BlockCopy { from, to })
    }

    /// If the rows just planned end at a stop, moves on to fresh blocks and returns the ones left.
    pub fn leave_at(&mut self, position: usize) -> Option<Vec<BlockId>> {
        let (_, fresh) = self.stops.pop_front_if(|(stop, _)| *stop == position)?;
        self.source = replace(&mut self.own, fresh);
        Some(self.source.clone())
    }

    pub fn release(&mut self, pool: &mut BlockPool) {
        let Self { own, of_prompt, source, stops } = take(self);
        let unused = stops.into_iter().map(|(_, blocks)| blocks);
        unused.chain([own, source, of_prompt]).for_each(|blocks| pool.release_all(blocks));
    }
}
