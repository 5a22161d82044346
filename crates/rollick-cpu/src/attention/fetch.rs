//! Keeps memory busy during attention, by fetching KV well before its first use.

use crate::simd::{LANES, Lanes};
use crate::tile::Ahead;

/// It stays at most this many runs, which is 192 KB of the L2 cache, ahead of the arithmetic.
const MAX_LEAD: usize = 192;

/// KV in about the order of first use, in runs of sixteen vectors.
#[derive(Default)]
pub(super) struct Fetcher {
    /// Addresses.
    runs: Vec<usize>,
    fetched: usize,
    used: usize,
}

impl Fetcher {
    pub fn clear(&mut self) {
        self.runs.clear();
        (self.fetched, self.used) = (0, 0);
    }

    /// The parts take turns. Touching each one early sets the hardware's own prefetching going in
    /// all of them, and that reads faster than one stream of ours.
    pub fn push<'a>(&mut self, parts: impl Iterator<Item = &'a [Lanes]> + Clone) {
        let len = parts.clone().next().map_or(0, <[_]>::len);
        for start in (0..len).step_by(LANES) {
            self.runs.extend(parts.clone().map(|part| part[start..].as_ptr().addr()));
        }
    }

    /// The arithmetic is about to read the next `runs` for the first time.
    #[inline(always)]
    pub fn advance(&mut self, runs: usize) {
        self.used += runs;
        self.fetched = self.fetched.max(self.used);
    }

    /// What to fetch during the next sixteen steps. Waiting is fetching the same run again.
    #[inline(always)]
    pub fn ahead(&mut self) -> Ahead<1> {
        self.fetched += usize::from(self.fetched < self.used + MAX_LEAD);
        let run = self.runs[self.fetched.min(self.runs.len()) - 1];
        Ahead { streams: [std::ptr::without_provenance(run)], stride: size_of::<Lanes>() }
    }
}
