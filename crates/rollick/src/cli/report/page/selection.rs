//! Chooses the groups that a page has room for.

use std::collections::{BTreeMap, BTreeSet};

use super::tokens::MAX_SAMPLE_TOKENS;
use crate::cli::report::compare::{Difference, Pair};
use crate::cli::report::groups::Entry;
use crate::cli::summary::line::hash;

const MAX_GROUPS: usize = 200;
const MAX_SAMPLES_OF_GROUP: usize = 16;

/// Each is an element of the page, and a browser opens this many in a second or two.
const MAX_TOKENS: usize = 100_000;

pub struct Chosen {
    pub record: u64,
    /// The samples that are shown, as each file has them.
    pub rows: Vec<Row>,
    pub left_out: usize,
    /// Of whole groups, and true if it is of either file's.
    pub has_duplicates: bool,
    pub has_variance: Option<bool>,
    pub mean_rewards: [Option<f64>; 2],
}

pub struct Row {
    pub sample: u32,
    pub sides: [Option<Side>; 2],
    pub difference: Option<Difference>,
}

pub struct Side {
    pub entry: Entry,
    pub is_duplicate: bool,
}

/// Keeps the groups that differ before those that do not, and otherwise a fixed random draw.
#[derive(Default)]
pub struct Selection {
    pub offered: u64,
    best: BTreeMap<(bool, u64, u64), Chosen>,
}

impl Selection {
    pub fn offer(&mut self, pair: Pair, differences: BTreeMap<u32, Difference>) {
        self.offered += 1;
        let rank = (differences.is_empty(), hash(self.offered), self.offered);
        let is_full = self.best.len() == MAX_GROUPS;
        if is_full && self.best.last_key_value().is_some_and(|(worst, _)| rank > *worst) {
            return;
        }
        self.best.insert(rank, Chosen::new(&pair, &differences));
        if is_full {
            self.best.pop_last();
        }
    }

    /// Those that fit, by record.
    pub fn finish(self) -> Vec<Chosen> {
        let mut tokens = 0;
        let fitting = self.best.into_iter().take_while(|(_, chosen)| {
            let lengths = chosen.sides().map(|(_, side)| side.entry.length.min(MAX_SAMPLE_TOKENS));
            tokens += lengths.sum::<usize>();
            tokens <= MAX_TOKENS
        });
        let in_order: BTreeMap<_, _> =
            fitting.map(|((.., place), chosen)| (place, chosen)).collect();
        in_order.into_values().collect()
    }
}

// So that the first group always fits.
const _: () = assert!(2 * MAX_SAMPLES_OF_GROUP * MAX_SAMPLE_TOKENS <= MAX_TOKENS);

impl Chosen {
    fn new(pair: &Pair, differences: &BTreeMap<u32, Difference>) -> Self {
        let groups = || pair.iter().flatten();
        let mut sides = pair.each_ref().map(|group| {
            let flagged = group.iter().flat_map(|group| group.0.iter().zip(group.duplicates()));
            BTreeMap::from_iter(flagged.map(|(entry, is_duplicate)| {
                (entry.sample, Side { entry: entry.clone(), is_duplicate })
            }))
        });
        let has_duplicates = sides.iter().flatten().any(|(_, side)| side.is_duplicate);
        let all: BTreeSet<u32> = sides.iter().flat_map(BTreeMap::keys).copied().collect();
        let same = all.iter().filter(|sample| !differences.contains_key(sample));
        let shown: BTreeSet<_> =
            differences.keys().chain(same).take(MAX_SAMPLES_OF_GROUP).collect();
        let row = |&sample: &u32| Row {
            sample,
            sides: sides.each_mut().map(|side| side.remove(&sample)),
            difference: differences.get(&sample).copied(),
        };
        Self {
            record: groups().next().expect("a pair has a group").first().record,
            left_out: all.len() - shown.len(),
            rows: shown.into_iter().map(row).collect(),
            has_duplicates,
            has_variance: groups().filter_map(|group| group.has_variance()).max(),
            mean_rewards: pair.each_ref().map(|group| {
                let rewards: Vec<_> = group.as_ref()?.rewards().collect();
                (!rewards.is_empty()).then(|| rewards.iter().sum::<f64>() / rewards.len() as f64)
            }),
        }
    }

    /// Each sample that is shown, with the index of its file.
    pub fn sides(&self) -> impl Iterator<Item = (usize, &Side)> {
        let sides = self.rows.iter().flat_map(|row| row.sides.iter().enumerate());
        sides.filter_map(|(file, side)| Some((file, side.as_ref()?)))
    }
}
