//! Causal attention over paged KV, the same for prefill and decode.
//!
//! Neighbouring rows, which are tokens of one prompt or samples of one, walk their blocks in step, so
//! that blocks they share are read from memory once.

mod fetch;
mod floats;
mod integers;

use std::ops::Range;

use rollick_core::{BLOCK_SIZE, BlockId};

use crate::Precision;
use crate::kv::HeadCache;
use crate::simd::Simd;

/// The most rows that walk together.
pub(crate) const ROWS_TOGETHER: usize = 8;

/// One token's query heads that share a KV head.
pub(crate) struct Query<'a> {
    pub heads: &'a [f32],
    pub out: &'a mut [f32],
    pub blocks: &'a [BlockId],
    /// The positions that it sees.
    pub visible: Range<usize>,
}

impl Query<'_> {
    #[inline(always)]
    fn visible_blocks(&self) -> Range<usize> {
        self.visible.start / BLOCK_SIZE..self.visible.end.div_ceil(BLOCK_SIZE)
    }
}

/// One thread's working memory. It grows to the longest context seen, and shares no cache line
/// with another thread's.
#[derive(Default)]
#[repr(align(128))]
pub(crate) struct Scratch {
    floats: floats::Scratch,
    integers: integers::Scratch,
}

pub(crate) struct Attention<'a, S> {
    pub s: S,
    pub cache: HeadCache<'a>,
    pub head_dim: usize,
    /// Multiplies the scores. It is positive.
    pub scale: f32,
}

impl<S: Simd> Attention<'_, S> {
    pub fn run(&self, precision: Precision, queries: &mut [Query], scratch: &mut Scratch) {
        match precision {
            Precision::Exact => self.run_floats(queries, &mut scratch.floats),
            Precision::Fast if self.s.has_vnni() => {
                self.run_integers::<true>(queries, &mut scratch.integers)
            }
            Precision::Fast => self.run_integers::<false>(queries, &mut scratch.integers),
        }
    }
}
