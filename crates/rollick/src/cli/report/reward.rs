//! Reads rewards, and gives pass@k and the share of groups with no variance.

use std::collections::BTreeMap;

use anyhow::{Result, bail, ensure};
use serde::Serialize;
use serde_json::Value;
use serde_json::value::RawValue;

use super::groups::Group;
use super::histogram::Bins;
use crate::cli::console::{count, percent};
use crate::cli::summary::tally::Row;

/// Sums and ranges of such rewards stay finite.
const MAX_REWARD: f64 = 1e100;

/// The share of groups with no variance from which a hint is given.
const NO_VARIANCE: f64 = 0.5;

type Object<'a> = BTreeMap<String, &'a RawValue>;

fn object(json: &str) -> Object<'_> {
    serde_json::from_str(json).unwrap_or_default()
}

/// A key as it is spelt, or else as a path with dots.
fn find<'a>(within: &Object<'a>, key: &str) -> Option<&'a RawValue> {
    within.get(key).copied().or_else(|| {
        let (first, rest) = key.split_once('.')?;
        find(&object(within.get(first)?.get()), rest)
    })
}

fn metadata<'a>(line: &Object<'a>) -> Object<'a> {
    line.get("metadata").map(|metadata| object(metadata.get())).unwrap_or_default()
}

/// The line's own key, or else that of its metadata. `None` if it is null or absent.
pub fn read(line: &str, key: &str) -> Result<Option<f64>> {
    let line = object(line);
    let Some(json) = find(&line, key).or_else(|| find(&metadata(&line), key)) else {
        return Ok(None);
    };
    let reward = match serde_json::from_str(json.get()) {
        Ok(Value::Null) => return Ok(None),
        Ok(Value::Bool(passed)) => Some(f64::from(passed)),
        Ok(Value::Number(number)) => number.as_f64(),
        // As a column of a CSV file is.
        Ok(Value::String(text)) => text.trim().parse().ok(),
        Ok(Value::Object(_)) => bail!("`{key}` is an object; give --reward-key {key}.KEY"),
        _ => None,
    };
    let Some(reward) = reward else {
        bail!("`{key}` must be a number, true, false or null, got {:.40}", json.get());
    };
    ensure!(reward.abs() <= MAX_REWARD, "`{key}` must be within ±{MAX_REWARD:e}, got {reward:e}");
    Ok(Some(reward))
}

/// For one who gave a key that no line has.
pub fn keys_of(line: &str) -> String {
    let line = object(line);
    let inner = metadata(&line).into_keys().map(|key| format!("metadata.{key}"));
    let keys = line.into_keys().chain(inner).map(|key| key.escape_debug().to_string());
    keys.take(100).collect::<Vec<_>>().join(", ")
}

/// The chance that `k` of `n` samples, drawn without replacement, include one of the `passed`.
fn pass_at(k: usize, n: usize, passed: usize) -> f64 {
    let all_fail =
        (0..k).map(|drawn| (n - passed).saturating_sub(drawn) as f64 / (n - drawn) as f64);
    1.0 - all_fail.product::<f64>()
}

pub struct Rewards {
    threshold: f64,
    range: [f64; 2],
    pub bins: Bins,
    pub histogram: Vec<u64>,
    samples: u64,
    missing: u64,
    sum: f64,
    /// Groups, by how many rewards they have and how many of those pass.
    outcomes: BTreeMap<(usize, usize), u64>,
    varied: u64,
    /// Groups with no variance: those that fail, and those that pass.
    flat: [u64; 2],
}

#[derive(Serialize)]
pub struct RewardFigures {
    pub samples: u64,
    pub missing: u64,
    pub mean: f64,
    pub min: f64,
    pub max: f64,
    pub pass_threshold: f64,
    pub pass_at_k: Vec<PassAt>,
    /// Null if no group has two rewards.
    pub no_variance: Option<NoVariance>,
}

#[derive(Serialize)]
pub struct PassAt {
    pub k: usize,
    pub value: f64,
    /// Those with at least `k` rewards.
    pub groups: u64,
}

#[derive(Serialize)]
pub struct NoVariance {
    pub groups: u64,
    pub share: f64,
    pub all_fail: u64,
    pub all_pass: u64,
}

impl Rewards {
    /// `range` is the least and the greatest of the rewards to come.
    pub fn new(threshold: f64, range: [f64; 2], bins: Bins) -> Self {
        Self {
            threshold,
            range,
            histogram: vec![0; bins.count],
            bins,
            samples: 0,
            missing: 0,
            sum: 0.0,
            outcomes: BTreeMap::new(),
            varied: 0,
            flat: [0; 2],
        }
    }

    pub fn add(&mut self, group: &Group) {
        let (mut n, mut passed) = (0, 0);
        for reward in group.rewards() {
            (n, passed) = (n + 1, passed + usize::from(reward >= self.threshold));
            self.sum += reward;
            self.histogram[self.bins.of(reward)] += 1;
        }
        self.samples += n as u64;
        self.missing += (group.0.len() - n) as u64;
        *self.outcomes.entry((n, passed)).or_default() += 1;
        match group.has_variance() {
            Some(true) => self.varied += 1,
            Some(false) => self.flat[usize::from(passed > 0)] += 1,
            None => {}
        }
    }

    pub fn figures(&self) -> RewardFigures {
        let largest = self.outcomes.keys().next_back().map_or(0, |&(n, _)| n);
        let ks = (0..).map(|power| 1 << power).take_while(|&k| k < largest).chain([largest]);
        let mean_pass = |k| {
            let (mut sum, mut groups) = (0.0, 0);
            for (&(n, passed), &count) in self.outcomes.range((k, 0)..) {
                (sum, groups) = (sum + count as f64 * pass_at(k, n, passed), groups + count);
            }
            PassAt { k, value: sum / groups as f64, groups }
        };
        let ([all_fail, all_pass], [min, max]) = (self.flat, self.range);
        let (flat, all) = (all_fail + all_pass, all_fail + all_pass + self.varied);
        let share = flat as f64 / all as f64;
        RewardFigures {
            samples: self.samples,
            missing: self.missing,
            mean: self.sum / self.samples as f64,
            min,
            max,
            pass_threshold: self.threshold,
            pass_at_k: ks.map(mean_pass).collect(),
            no_variance: (all > 0).then_some(NoVariance {
                groups: flat,
                share,
                all_fail,
                all_pass,
            }),
        }
    }
}

impl RewardFigures {
    pub fn rows(&self) -> Vec<Row> {
        let [mean, min, max] = [self.mean, self.min, self.max].map(super::number);
        let mut reward = format!("mean {mean}, min {min}, max {max}");
        if self.missing > 0 {
            reward += &format!("; none on {}", count(self.missing, "line"));
        }
        let passes = self.pass_at_k.iter().map(|&PassAt { k, value, groups }| {
            match groups == self.pass_at_k[0].groups {
                true => format!("@{k} {value:.3}"),
                false => format!("@{k} {value:.3} (of {})", count(groups, "group")),
            }
        });
        let mut rows = vec![("reward", reward), ("pass", Vec::from_iter(passes).join(", "))];
        if let Some(NoVariance { groups, share, all_fail, all_pass }) = self.no_variance {
            let (groups, share) = (count(groups, "group"), percent(share));
            let flat =
                format!("{groups} ({share}): all fail in {all_fail}, all pass in {all_pass}");
            rows.push(("no variance", flat));
        }
        rows
    }

    pub fn hints(&self) -> Vec<String> {
        let (threshold, mut hints) = (self.pass_threshold, Vec::new());
        if self.min < self.max && (self.max < threshold || self.min >= threshold) {
            let which = if self.max < threshold { "no" } else { "every" };
            hints.push(format!("{which} reward is {threshold} or more; set --pass-threshold"));
        }
        if let Some(flat) = self.no_variance.as_ref().filter(|flat| flat.share >= NO_VARIANCE) {
            let kind = if flat.all_fail > flat.all_pass { "easier" } else { "harder" };
            hints.push(format!(
                "{} of the groups have equal rewards, and so no advantage; raise -n, or use {kind} \
                 prompts",
                percent(flat.share)
            ));
        }
        hints
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pass_at_k_is_the_share_of_all_subsets_that_hold_a_pass() {
        for n in 1..=12 {
            for (passed, k) in (0..=n).flat_map(|passed| (1..=n).map(move |k| (passed, k))) {
                let subsets = || (0u32..1 << n).filter(|subset| subset.count_ones() as usize == k);
                let hits = subsets().filter(|subset| subset & ((1 << passed) - 1) != 0).count();
                let share = hits as f64 / subsets().count() as f64;
                assert!((pass_at(k, n, passed) - share).abs() < 1e-12, "{k} of {n}, {passed} pass");
            }
        }
    }

    #[test]
    fn the_largest_group_overflows_nothing() {
        assert!((pass_at(8192, 16_384, 1) - 0.5).abs() < 1e-9);
        assert_eq!([pass_at(16_384, 16_384, 0), pass_at(16_384, 16_384, 1)], [0.0, 1.0]);
    }
}
