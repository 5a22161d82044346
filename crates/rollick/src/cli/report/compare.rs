//! Where the samples of two files part.

use std::cmp::Ordering;
use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use serde::Serialize;
use serde_json::Value;

use super::groups::{Entry, Group};
use super::number;
use super::spool::{self, Spool};
use crate::SampleTotals;
use crate::cli::console::{count, percent};
use crate::cli::summary::tally::Row;

/// How many of the pairs that differ are named.
const NAMED: usize = 5;

/// A group of each file, or of only one.
pub type Pair = [Option<Group>; 2];

/// Matches the groups that two files have for one record.
pub fn pair(a: Vec<Group>, b: Vec<Group>) -> Vec<Pair> {
    // Alone, they are a pair even with other prompts, which is then where they part.
    let alone = a.len() == 1 && b.len() == 1;
    let [mut a, mut b] = [a, b].map(|groups| groups.into_iter().peekable());
    let mut pairs = Vec::new();
    loop {
        let order = match (a.peek(), b.peek()) {
            (None, None) => return pairs,
            _ if alone => Ordering::Equal,
            (Some(a), Some(b)) => a.first().prompt.cmp(&b.first().prompt),
            (Some(_), None) => Ordering::Less,
            (None, Some(_)) => Ordering::Greater,
        };
        pairs.push([a.next_if(|_| order.is_le()), b.next_if(|_| order.is_ge())]);
    }
}

/// How a sample differs from its counterpart.
#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(tag = "in", content = "token", rename_all = "lowercase")]
pub enum Difference {
    Prompt,
    /// The first token that is not the same, or that only one has.
    Tokens(usize),
    /// The tokens are the same, and this is the first with another logprob.
    Logprobs(usize),
}

impl Difference {
    pub fn describe(self) -> String {
        match self {
            Self::Prompt => "the prompts differ".into(),
            Self::Tokens(at) => format!("they part at token {at}"),
            Self::Logprobs(at) => format!("the logprobs differ from token {at}"),
        }
    }
}

#[derive(Serialize)]
struct Named {
    record: u64,
    sample: u32,
    #[serde(flatten)]
    difference: Difference,
}

#[derive(Serialize)]
pub struct Setting {
    name: String,
    values: [Value; 2],
}

#[derive(Default, Serialize)]
pub struct Comparison {
    pub pairs: u64,
    identical: u64,
    other_logprobs: u64,
    other_tokens: u64,
    other_prompt: u64,
    /// The samples of each file that the other lacks.
    unpaired: [u64; 2],
    median_parting_token: Option<u32>,
    /// Over the tokens before each pair parts.
    mean_logprob_gap: Option<f64>,
    max_logprob_gap: Option<f64>,
    first_differences: Vec<Named>,
    /// What differs between the first lines.
    settings: Vec<Setting>,
    /// The shared start of each pair that parts.
    #[serde(skip)]
    shared_starts: SampleTotals,
    #[serde(skip)]
    shared_tokens: u64,
    #[serde(skip)]
    gap_sum: f64,
}

impl Comparison {
    pub fn new(first_lines: [&str; 2]) -> Self {
        let [a, b] = first_lines.map(settings);
        let names: BTreeSet<_> = a.keys().chain(b.keys()).collect();
        let settings = names.into_iter().map(|name| Setting {
            name: name.clone(),
            values: [&a, &b].map(|side| side.get(name).cloned().unwrap_or_default()),
        });
        let settings = settings.filter(|setting| setting.values[0] != setting.values[1]).collect();
        Self { settings, ..Self::default() }
    }

    /// Returns the differences, by `sample`.
    pub fn add(
        &mut self,
        pair: &Pair,
        mut spools: [&mut Spool; 2],
    ) -> Result<BTreeMap<u32, Difference>> {
        let (mut differences, mut matched) = (BTreeMap::new(), 0);
        if let [Some(ours), Some(theirs)] = pair {
            for (a, b) in ours.0.iter().filter_map(|a| Some((a, theirs.sample(a.sample)?))) {
                matched += 1;
                let difference = self.differ([a, b], &mut spools).context(spool::FAILED)?;
                self.count(a, difference);
                differences.extend(difference.map(|difference| (a.sample, difference)));
            }
        }
        self.pairs += matched;
        for (unpaired, group) in self.unpaired.iter_mut().zip(pair) {
            *unpaired += group.as_ref().map_or(0, |group| group.0.len() as u64) - matched;
        }
        Ok(differences)
    }

    fn differ(
        &mut self,
        [a, b]: [&Entry; 2],
        spools: &mut [&mut Spool; 2],
    ) -> std::io::Result<Option<Difference>> {
        if a.prompt != b.prompt {
            return Ok(Some(Difference::Prompt));
        }
        let (a, b) = (spools[0].read(a.spooled())?, spools[1].read(b.spooled())?);
        let shared = a.iter().zip(&b).take_while(|&(a, b)| a >> 32 == b >> 32);
        let logprob = |packed: &u64| f64::from(f32::from_bits(*packed as u32));
        let (mut length, mut first_gap) = (0, None);
        for gap in shared.map(|(a, b)| (logprob(a) - logprob(b)).abs()) {
            first_gap = first_gap.or((gap > 0.0).then_some(length));
            self.gap_sum += gap;
            self.max_logprob_gap = Some(gap.max(self.max_logprob_gap.unwrap_or_default()));
            length += 1;
        }
        self.shared_tokens += length as u64;
        let parted = (length < a.len().max(b.len())).then_some(Difference::Tokens(length));
        Ok(parted.or(first_gap.map(Difference::Logprobs)))
    }

    fn count(&mut self, &Entry { record, sample, .. }: &Entry, difference: Option<Difference>) {
        match difference {
            None => self.identical += 1,
            Some(Difference::Prompt) => self.other_prompt += 1,
            Some(Difference::Logprobs(_)) => self.other_logprobs += 1,
            Some(Difference::Tokens(at)) => {
                self.other_tokens += 1;
                self.shared_starts.add(at as u32, 0.0, false);
            }
        }
        if let Some(difference) = difference.filter(|_| self.first_differences.len() < NAMED) {
            self.first_differences.push(Named { record, sample, difference });
        }
    }

    pub fn finish(self) -> Self {
        let (median, tokens) = (self.shared_starts.length_percentile(50), self.shared_tokens);
        Self {
            median_parting_token: (self.other_tokens > 0).then_some(median),
            mean_logprob_gap: (tokens > 0).then(|| self.gap_sum / tokens as f64),
            ..self
        }
    }

    pub fn rows(&self) -> Vec<Row> {
        if self.pairs == 0 {
            let none = "none; for the shards of one run, give --merge";
            return vec![("in both", none.into())];
        }
        let part = |count: u64| format!("{count} ({})", percent(count as f64 / self.pairs as f64));
        let mut both = count(self.pairs, "sample");
        let [a, b] = self.unpaired;
        if a + b > 0 {
            both += &format!("; {a} more only in the first, and {b} only in the second");
        }
        let mut rows = vec![("in both", both), ("identical", part(self.identical))];
        if self.other_logprobs > 0 {
            rows.push((
                "same tokens",
                format!("{}, with other logprobs", part(self.other_logprobs)),
            ));
        }
        if let Some(median) = self.median_parting_token {
            let parted = part(self.other_tokens);
            rows.push(("parted", format!("{parted}, half of them by token {median}")));
        }
        if self.other_prompt > 0 {
            rows.push(("other prompt", part(self.other_prompt)));
        }
        if let (Some(mean), Some(max)) = (self.mean_logprob_gap, self.max_logprob_gap) {
            let [mean, max] = [mean, max].map(number);
            rows.push(("logprob gap", format!("mean {mean}, max {max}, on the tokens in common")));
        }
        let settings = self.settings.iter().map(|Setting { name, values: [a, b] }| {
            format!("{}: {:.80} and {:.80}", name.escape_debug(), a.to_string(), b.to_string())
        });
        let named = self.first_differences.iter().map(|&Named { record, sample, difference }| {
            format!("record {record}, sample {sample}: {}", difference.describe())
        });
        rows.extend(under("settings", settings).chain(under("first ones", named)));
        rows
    }
}

fn under(label: &'static str, lines: impl Iterator<Item = String>) -> impl Iterator<Item = Row> {
    std::iter::once(label).chain(std::iter::repeat("")).zip(lines)
}

/// What decides a line's bits, beside its prompt.
pub fn settings(line: &str) -> BTreeMap<String, Value> {
    let line: Value = serde_json::from_str(line).unwrap_or_default();
    let own = ["model", "fingerprint", "numerics", "eos_token_ids"].map(|name| (name, &line[name]));
    let params = line["params"].as_object().into_iter().flatten();
    (own.into_iter().chain([("seed", &line["run"]["seed"])]))
        .chain(params.map(|(name, value)| (name.as_str(), value)))
        .map(|(name, value)| (name.into(), value.clone()))
        .collect()
}
