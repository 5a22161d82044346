//! Sorts rows of numbers in bounded memory: sorted runs go to a nameless file, and are merged.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::io;
use std::ops::Range;

use super::spool::Spool;

/// The rows that are read from a run at a time.
const READ_ROWS: usize = 128;

pub struct Sorter<const N: usize> {
    run_rows: usize,
    rows: Vec<[u64; N]>,
    spool: Spool,
    runs: Vec<Run<N>>,
}

struct Run<const N: usize> {
    /// In the spool.
    unread: Range<u64>,
    read: VecDeque<[u64; N]>,
}

/// The rows, least first.
pub struct Sorted<const N: usize> {
    spool: Spool,
    runs: Vec<Run<N>>,
    /// The least row of each run, with the run's index.
    heads: BinaryHeap<Reverse<([u64; N], usize)>>,
}

impl<const N: usize> Sorter<N> {
    pub fn new(run_rows: usize) -> Self {
        Self { run_rows, rows: Vec::new(), spool: Spool::default(), runs: Vec::new() }
    }

    pub fn push(&mut self, row: [u64; N]) -> io::Result<()> {
        if self.rows.len() == self.run_rows {
            self.rows.sort_unstable();
            let unread = self.spool.append(self.rows.drain(..).flatten())?;
            self.runs.push(Run { unread, read: VecDeque::new() });
        }
        self.rows.push(row);
        Ok(())
    }

    pub fn finish(mut self) -> io::Result<Sorted<N>> {
        self.rows.sort_unstable();
        self.runs.push(Run { unread: 0..0, read: self.rows.into() });
        let mut sorted = Sorted { spool: self.spool, runs: self.runs, heads: BinaryHeap::new() };
        (0..sorted.runs.len()).try_for_each(|run| sorted.advance(run))?;
        Ok(sorted)
    }
}

impl<const N: usize> Sorted<N> {
    pub fn peek(&self) -> Option<&[u64; N]> {
        self.heads.peek().map(|Reverse((row, _))| row)
    }

    pub fn pop(&mut self) -> io::Result<Option<[u64; N]>> {
        let Some(Reverse((row, run))) = self.heads.pop() else { return Ok(None) };
        self.advance(run)?;
        Ok(Some(row))
    }

    fn advance(&mut self, index: usize) -> io::Result<()> {
        let Run { unread, read } = &mut self.runs[index];
        if read.is_empty() && !unread.is_empty() {
            let end = unread.end.min(unread.start + (READ_ROWS * N) as u64);
            read.extend(self.spool.read(unread.start..end)?.as_chunks::<N>().0);
            unread.start = end;
        }
        self.heads.extend(read.pop_front().map(|row| Reverse((row, index))));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rows_come_back_sorted_wherever_the_runs_end() {
        let mut random = fastrand::Rng::with_seed(0);
        for (count, run_rows) in [(0, 4), (4, 4), (5, 4), (9, 1), (1000, 128), (1000, 300)] {
            let mut rows: Vec<_> = (0..count).map(|_| [random.u64(..9), random.u64(..)]).collect();
            let mut sorter = Sorter::new(run_rows);
            rows.iter().for_each(|&row| sorter.push(row).unwrap());
            assert!(sorter.rows.len() <= run_rows);
            let mut sorted = sorter.finish().unwrap();
            rows.sort();
            assert_eq!(Vec::from_iter(std::iter::from_fn(|| sorted.pop().unwrap())), rows);
        }
    }
}
