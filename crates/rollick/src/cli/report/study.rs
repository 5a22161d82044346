//! Takes one source, or two side by side, from lines to figures.

use anyhow::Result;
use serde::Serialize;

use super::Args;
use super::compare::{self, Comparison};
use super::histogram::Bins;
use super::page::Selection;
use super::reward::{RewardFigures, Rewards};
use super::scan::{Scan, scan};
use super::source::Source;
use crate::cli::summary::hints;
use crate::cli::summary::tally::{Figures, Row, Tally};

#[derive(Default, Serialize)]
pub struct Study {
    pub files: Vec<FileReport>,
    pub comparison: Option<Comparison>,
}

#[derive(Serialize)]
pub struct FileReport {
    pub name: String,
    #[serde(flatten)]
    pub figures: Figures,
    pub reward: Option<RewardFigures>,
    pub hints: Vec<String>,
    #[serde(skip)]
    pub tally: Tally,
    #[serde(skip)]
    pub rewards: Option<Rewards>,
    #[serde(skip)]
    pub first_line: String,
}

impl FileReport {
    fn new(source: Source, Scan { tally, first_line, .. }: Scan, rewards: Option<Rewards>) -> Self {
        let reward = rewards.as_ref().map(Rewards::figures);
        let mut hints = hints::of_samples(&tally);
        hints.extend(reward.iter().flat_map(RewardFigures::hints));
        let (name, figures) = (source.name(), tally.figures());
        Self { name, figures, reward, hints, tally, rewards, first_line }
    }

    pub fn rows(&self) -> Vec<Row> {
        let mut rows = self.figures.rows();
        rows.extend(self.reward.iter().flat_map(RewardFigures::rows));
        rows
    }
}

/// Each pair of groups is offered to `selection`.
pub fn study(
    sources: &[Source],
    args: &Args,
    mut selection: Option<&mut Selection>,
) -> Result<Study> {
    let key = args.reward_key.as_deref();
    let scans = sources.iter().map(|&source| scan(source, key, sources.len() == 2));
    let mut scans = scans.collect::<Result<Vec<_>>>()?;
    let mut rewards: Vec<_> = (scans.iter())
        .map(|scan| key.map(|_| Rewards::new(args.pass_threshold, scan.reward_range, bins(&scans))))
        .collect();
    let mut comparison = match &scans[..] {
        [a, b] => Some(Comparison::new([&a.first_line, &b.first_line])),
        _ => None,
    };
    while let Some(record) = scans.iter().filter_map(|scan| scan.groups.next_record()).min() {
        let mut sides = [Vec::new(), Vec::new()];
        for ((scan, rewards), groups) in scans.iter_mut().zip(&mut rewards).zip(&mut sides) {
            *groups = scan.groups.take(record)?;
            for group in &*groups {
                scan.tally.groups += 1;
                scan.tally.finished.duplicates += group.duplicates().map(u64::from).sum::<u64>();
                rewards.iter_mut().for_each(|rewards| rewards.add(group));
            }
        }
        let [a, b] = sides;
        for pair in compare::pair(a, b) {
            let differences = match (&mut comparison, &mut scans[..]) {
                (Some(comparison), [a, b]) => {
                    comparison.add(&pair, [&mut a.tokens, &mut b.tokens])?
                }
                _ => Default::default(),
            };
            if let Some(selection) = &mut selection {
                selection.offer(pair, differences);
            }
        }
    }
    let files = (sources.iter().zip(scans).zip(rewards))
        .map(|((&source, scan), rewards)| FileReport::new(source, scan, rewards));
    Ok(Study { files: files.collect(), comparison: comparison.map(Comparison::finish) })
}

/// The same for both files, so that their histograms can be compared.
fn bins(scans: &[Scan]) -> Bins {
    let ends = || scans.iter().flat_map(|scan| scan.reward_range);
    let range = [ends().fold(f64::INFINITY, f64::min), ends().fold(f64::NEG_INFINITY, f64::max)];
    Bins::new(range, scans.iter().all(|scan| scan.whole_rewards))
}
