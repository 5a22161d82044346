//! Sums over the lines of a file, and the figures that come of them.

use std::collections::BTreeMap;

use serde::Serialize;

use super::line::{Line, Params};
use crate::cli::console::{count, percent};
use crate::{FinishReason, SampleTotals};

#[derive(Default)]
pub struct Tally {
    pub lines: u64,
    pub aborted: u64,
    /// The caller counts these, and the duplicates, since it knows which lines belong together.
    pub groups: u64,
    pub finished: SampleTotals,
    /// How many samples were cut off at each length.
    pub cut_lengths: BTreeMap<u32, u64>,
    /// Of those that could have stopped, the ones that `max_tokens` cut, and that the context did.
    pub cut_by_flag: u64,
    pub cut_by_context: u64,
    /// Of the first line.
    pub params: Params,
}

#[derive(Serialize)]
pub struct Figures {
    pub samples: u64,
    pub groups: u64,
    pub aborted: u64,
    /// Null if no sample finished.
    pub finished: Option<Finished>,
}

/// The names are those of Python's `Stats`.
#[derive(Serialize)]
pub struct Finished {
    pub samples: u64,
    pub tokens: u64,
    pub mean_length: f64,
    pub min_length: u32,
    pub median_length: u32,
    pub p95_length: u32,
    pub max_length: u32,
    pub cut_samples: u64,
    pub cut_share: f64,
    pub duplicate_samples: u64,
    pub duplicate_share: f64,
    pub mean_logprob: f64,
}

/// A label, and its figures in words.
pub type Row = (&'static str, String);

impl Tally {
    pub fn add(&mut self, line: &Line) {
        if self.lines == 0 {
            self.params = line.params;
        }
        self.lines += 1;
        self.aborted += u64::from(line.finish_reason == FinishReason::Abort);
        if !line.is_finished() {
            return;
        }
        let (length, cut) =
            (line.token_ids.len() as u32, line.finish_reason == FinishReason::Length);
        self.finished.add(length, line.logprobs.iter().copied().map(f64::from).sum(), cut);
        if cut {
            *self.cut_lengths.entry(length).or_default() += 1;
        }
        if cut && line.params.ignore_eos != Some(true) {
            let by_context =
                line.token_limit.is_some() && line.token_limit != line.params.max_tokens;
            *if by_context { &mut self.cut_by_context } else { &mut self.cut_by_flag } += 1;
        }
    }

    pub fn figures(&self) -> Figures {
        let totals = &self.finished;
        let share = |count: u64| count as f64 / totals.samples as f64;
        let finished = (totals.samples > 0).then(|| Finished {
            samples: totals.samples,
            tokens: totals.tokens,
            mean_length: share(totals.tokens),
            min_length: totals.length_percentile(0),
            median_length: totals.length_percentile(50),
            p95_length: totals.length_percentile(95),
            max_length: totals.length_percentile(100),
            cut_samples: totals.cut,
            cut_share: share(totals.cut),
            duplicate_samples: totals.duplicates,
            duplicate_share: share(totals.duplicates),
            mean_logprob: totals.logprob_sum / totals.tokens as f64,
        });
        Figures { samples: self.lines, groups: self.groups, aborted: self.aborted, finished }
    }
}

impl Figures {
    pub fn rows(&self) -> Vec<Row> {
        let mut samples = format!("{} in {}", self.samples, count(self.groups, "group"));
        if self.aborted > 0 {
            samples += &format!(", {} of them aborted", self.aborted);
        }
        let mut rows = vec![("samples", samples)];
        if let Some(all) = &self.finished {
            let Finished { mean_length, min_length, median_length, p95_length, max_length, .. } =
                all;
            let lengths = format!(
                "mean {mean_length:.1}, min {min_length}, median {median_length}, p95 {p95_length}, \
                 max {max_length}"
            );
            let part = |count, share| format!("{count} ({})", percent(share));
            rows.extend([
                ("length", lengths),
                ("cut off", part(all.cut_samples, all.cut_share)),
                ("duplicates", part(all.duplicate_samples, all.duplicate_share)),
                ("mean logprob", format!("{:.3}", all.mean_logprob)),
            ]);
        }
        rows
    }
}

pub fn show((label, figures): &Row) -> String {
    format!("  {label:<14}{figures}")
}
