//! Finds the groups of a file whose lines are in any order, by sorting a few numbers for each line.

use std::collections::HashSet;
use std::ops::Range;

use anyhow::{Context, Result, ensure};

use super::sort::{Sorted, Sorter};
use super::spool;
use crate::cli::summary::line::{Line, hash};

/// About 10 MB.
const RUN_ROWS: usize = 1 << 17;

/// They are in memory together. It is 64 runs of the largest `n`.
const MAX_LINES_OF_RECORD: usize = 1 << 20;

const FIELDS: usize = 10;

/// What is remembered of a line.
#[derive(Clone)]
pub struct Entry {
    pub record: u64,
    /// Hashes.
    pub prompt: u64,
    run: u64,
    pub sample: u32,
    /// Among the lines of its source.
    pub index: u64,
    /// The hash of its tokens, if it finished.
    tokens: Option<u64>,
    pub reward: Option<f64>,
    pub prompt_length: usize,
    pub length: usize,
    spooled_at: u64,
}

impl Entry {
    pub fn new(line: &Line, index: u64, reward: Option<f64>, spooled_at: u64) -> Self {
        Self {
            record: line.record,
            prompt: hash(&line.prompt_token_ids),
            run: hash(&line.run.seed),
            sample: line.sample,
            index,
            tokens: line.is_finished().then(|| hash(&line.token_ids) | 1),
            reward,
            prompt_length: line.prompt_token_ids.len(),
            length: line.token_ids.len(),
            spooled_at,
        }
    }

    /// Where its tokens are, if they were spooled.
    pub fn spooled(&self) -> Range<u64> {
        self.spooled_at..self.spooled_at + self.length as u64
    }

    /// In the order to sort by.
    fn to_row(&self) -> [u64; FIELDS] {
        [
            self.record,
            self.prompt,
            self.run,
            self.sample.into(),
            self.index,
            self.tokens.unwrap_or(0),
            self.reward.unwrap_or(f64::NAN).to_bits(),
            self.prompt_length as u64,
            self.length as u64,
            self.spooled_at,
        ]
    }

    fn from_row(row: [u64; FIELDS]) -> Self {
        let [record, prompt, run, sample, index, tokens, reward, prompt_length, length, spooled_at] =
            row;
        Self {
            record,
            prompt,
            run,
            sample: sample as u32,
            index,
            tokens: Some(tokens).filter(|&hash| hash != 0),
            reward: Some(f64::from_bits(reward)).filter(|reward| !reward.is_nan()),
            prompt_length: prompt_length as usize,
            length: length as usize,
            spooled_at,
        }
    }
}

/// The samples of one prompt in one run, in the order of `sample`. It is never empty.
#[derive(Clone)]
pub struct Group(pub Vec<Entry>);

impl Group {
    pub fn first(&self) -> &Entry {
        &self.0[0]
    }

    pub fn sample(&self, sample: u32) -> Option<&Entry> {
        self.0.binary_search_by_key(&sample, |entry| entry.sample).ok().map(|at| &self.0[at])
    }

    /// For each sample, whether it has the tokens of an earlier one.
    pub fn duplicates(&self) -> impl Iterator<Item = bool> {
        let mut seen = HashSet::new();
        self.0.iter().map(move |entry| entry.tokens.is_some_and(|tokens| !seen.insert(tokens)))
    }

    pub fn rewards(&self) -> impl Iterator<Item = f64> {
        self.0.iter().filter_map(|entry| entry.reward)
    }

    /// `None` with under two rewards.
    pub fn has_variance(&self) -> Option<bool> {
        let mut rewards = self.rewards();
        let (first, second) = (rewards.next()?, rewards.next()?);
        Some(second != first || rewards.any(|reward| reward != first))
    }
}

pub struct Entries(Sorter<FIELDS>);

impl Entries {
    pub fn new() -> Self {
        Self(Sorter::new(RUN_ROWS))
    }

    pub fn push(&mut self, entry: &Entry) -> Result<()> {
        self.0.push(entry.to_row()).context(spool::FAILED)
    }

    pub fn into_groups(self) -> Result<Groups> {
        self.0.finish().map(Groups).context(spool::FAILED)
    }
}

pub struct Groups(Sorted<FIELDS>);

impl Groups {
    pub fn next_record(&self) -> Option<u64> {
        self.0.peek().map(|row| row[0])
    }

    /// The groups of that record, if it is the next: by prompt, and then in the file's order.
    pub fn take(&mut self, record: u64) -> Result<Vec<Group>> {
        let mut entries = Vec::new();
        while self.next_record() == Some(record) {
            ensure!(
                entries.len() < MAX_LINES_OF_RECORD,
                "over {MAX_LINES_OF_RECORD} lines have record {record}, which is the limit"
            );
            entries.extend(self.0.pop().context(spool::FAILED)?.map(Entry::from_row));
        }
        let mut groups = Vec::new();
        for run in entries.chunk_by(|a, b| (a.prompt, a.run) == (b.prompt, b.run)) {
            // A `sample` that comes again is of another run with the same seed.
            let first = groups.len();
            for repeats in run.chunk_by(|a, b| a.sample == b.sample) {
                groups.resize(groups.len().max(first + repeats.len()), Group(Vec::new()));
                for (group, entry) in groups[first..].iter_mut().zip(repeats) {
                    group.0.push(entry.clone());
                }
            }
        }
        groups.sort_by_key(|group| (group.first().prompt, group.first().index));
        Ok(groups)
    }
}
