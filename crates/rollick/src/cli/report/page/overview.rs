//! The top of the page: each file's figures as tiles, and its charts.

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::Value;

use crate::cli::console::{count, percent};
use crate::cli::report::histogram::Bins;
use crate::cli::report::reward::{PassAt, RewardFigures, Rewards};
use crate::cli::report::study::FileReport;
use crate::cli::report::{compare, number};

/// The most labels under a histogram.
const LABELS: usize = 7;

#[derive(Serialize)]
pub struct Overview<'a> {
    name: &'a str,
    settings: Vec<(String, String)>,
    /// A label, a figure, and a remark.
    tiles: Vec<(String, String, String)>,
    hints: &'a [String],
    charts: Vec<Chart>,
}

#[derive(Serialize)]
struct Chart {
    title: &'static str,
    /// What the marked part of a bar stands for.
    marked: Option<&'static str>,
    /// The value at the top.
    top: String,
    bars: Vec<Bar>,
}

/// Heights are shares of the chart's.
#[derive(Serialize)]
struct Bar {
    height: f64,
    marked: f64,
    label: Option<String>,
    caption: Option<String>,
    title: String,
}

impl<'a> Overview<'a> {
    /// `all` gives the charts their common length axis.
    pub fn new(file: &'a FileReport, all: &[FileReport]) -> Self {
        let finished = all.iter().filter_map(|file| file.figures.finished.as_ref());
        let longest = finished.map(|finished| finished.max_length).max().unwrap_or(0);
        let lengths = file.figures.finished.as_ref().map(|_| length_chart(file, longest));
        let charts = (lengths.into_iter())
            .chain(file.rewards.as_ref().map(reward_chart))
            .chain(file.reward.as_ref().map(pass_chart));
        let (name, hints, settings) = (&file.name, &file.hints, settings(&file.first_line));
        Self { name, settings, tiles: tiles(file), hints, charts: charts.collect() }
    }
}

/// The usual ones, of the first line.
fn settings(line: &str) -> Vec<(String, String)> {
    let names = ["model", "n", "max_tokens", "temperature", "top_p", "logprobs_mode", "numerics"];
    let mut all = compare::settings(line);
    let shown = names.into_iter().filter_map(|name| match all.remove_entry(name)? {
        (_, Value::Null) => None,
        (name, Value::String(text)) => Some((name, format!("{text:.200}"))),
        (name, value) => Some((name, format!("{:.200}", value.to_string()))),
    });
    shown.collect()
}

fn tiles(file: &FileReport) -> Vec<(String, String, String)> {
    let (figures, mut tiles) = (&file.figures, Vec::new());
    let mut tile = |label: &str, figure: String, remark| tiles.push((label.into(), figure, remark));
    let mut groups = format!("in {}", count(figures.groups, "group"));
    groups.extend((figures.aborted > 0).then(|| format!(", {} aborted", figures.aborted)));
    tile("Samples", figures.samples.to_string(), groups);
    if let Some(all) = &figures.finished {
        let spread = format!("median {}, p95 {}", all.median_length, all.p95_length);
        tile("Mean length", format!("{:.1}", all.mean_length), spread);
        tile("Cut off", percent(all.cut_share), count(all.cut_samples, "sample"));
        tile("Duplicates", percent(all.duplicate_share), count(all.duplicate_samples, "sample"));
        tile("Mean logprob", format!("{:.3}", all.mean_logprob), count(all.tokens, "token"));
    }
    if let Some(reward) = &file.reward {
        let mut range = format!("from {} to {}", number(reward.min), number(reward.max));
        range.extend((reward.missing > 0).then(|| format!(", {} without", reward.missing)));
        tile("Mean reward", number(reward.mean), range);
        if let Some(&PassAt { k, value, .. }) = reward.pass_at_k.last() {
            let passing = format!("reward ≥ {}", reward.pass_threshold);
            tile(&format!("pass@{k}"), format!("{value:.3}"), passing);
        }
        if let Some(flat) = &reward.no_variance {
            let split = format!("all fail {}, all pass {}", flat.all_fail, flat.all_pass);
            tile("No variance", percent(flat.share), split);
        }
    }
    tiles
}

fn length_chart(file: &FileReport, longest: u32) -> Chart {
    let bins = Bins::new([0.0, longest.into()], true);
    let binned = |lengths: &BTreeMap<u32, u64>| {
        let mut counts = vec![0; bins.count];
        lengths.iter().for_each(|(&length, count)| counts[bins.of(length.into())] += count);
        counts
    };
    let (all, cut) = (binned(&file.tally.finished.lengths), binned(&file.tally.cut_lengths));
    let marked = (file.tally.finished.cut > 0).then_some("cut off");
    Chart { marked, ..histogram("Length in tokens", &bins, &all, &cut) }
}

fn reward_chart(rewards: &Rewards) -> Chart {
    histogram("Reward", &rewards.bins, &rewards.histogram, &[])
}

fn histogram(title: &'static str, bins: &Bins, counts: &[u64], marked: &[u64]) -> Chart {
    let top = counts.iter().copied().max().unwrap_or(0);
    let every = [1, 2, 5].into_iter().find(|every| counts.len() <= LABELS * every).unwrap_or(10);
    let bars = counts.iter().enumerate().map(|(bin, &samples)| Bar {
        height: samples as f64 / top as f64,
        marked: marked.get(bin).map_or(0.0, |&marked| marked as f64 / top as f64),
        label: bin.is_multiple_of(every).then(|| bins.label(bin)),
        caption: (every == 1).then(|| samples.to_string()),
        title: format!("{}: {}", bins.describe(bin), count(samples, "sample")),
    });
    Chart { title, marked: None, top: top.to_string(), bars: bars.collect() }
}

fn pass_chart(reward: &RewardFigures) -> Chart {
    let is_roomy = reward.pass_at_k.len() <= LABELS;
    let bars = reward.pass_at_k.iter().enumerate().map(|(at, &PassAt { k, value, groups })| Bar {
        height: value,
        marked: 0.0,
        label: (is_roomy || at.is_multiple_of(2)).then(|| k.to_string()),
        caption: is_roomy.then(|| format!("{value:.2}")),
        title: format!("pass@{k}: {value:.3}, over {}", count(groups, "group")),
    });
    Chart { title: "pass@k", marked: None, top: "1".into(), bars: bars.collect() }
}
