//! What a replay leaves unchecked. A training run's file has lines from many weights, and samples
//! that an abort or an update cut.

use std::collections::BTreeSet;

use crate::cli::console::count;
use crate::cli::rollout::Rollout;
use crate::{Adapter, EngineInfo};

/// How many weight versions a message names.
const MAX_VERSIONS: usize = 5;

#[derive(Default)]
pub struct Coverage {
    other_weights: u64,
    /// Of those lines, the first few that differ.
    versions: BTreeSet<String>,
    more_versions: bool,
    other_adapter: u64,
    unknown_weights: u64,
    empty: u64,
    /// Lines, and their tokens after the first update.
    spanning: (u64, u64),
}

impl Coverage {
    /// Whether to replay the line. With `skip_others`, it must be from the weights at hand.
    pub fn admits(
        &mut self,
        line: &Rollout,
        engine: &EngineInfo,
        adapters: &[Adapter],
        skip_others: bool,
    ) -> bool {
        let Rollout { origin, sample } = line;
        let is_given = |digest: &String| adapters.iter().any(|one| one.digest() == digest);
        if line.prefix() == Some(0) {
            self.empty += 1;
        } else if skip_others && origin.fingerprint.is_empty() {
            self.unknown_weights += 1;
        } else if skip_others && origin.fingerprint != engine.initial_fingerprint {
            self.other_weights += 1;
            if let Some(span) = origin.weight_versions.first() {
                if self.versions.len() < MAX_VERSIONS {
                    self.versions.insert(span.version.clone());
                }
                self.more_versions |= !self.versions.contains(&span.version);
            }
        } else if skip_others && !origin.params.adapter.iter().all(is_given) {
            self.other_adapter += 1;
        } else {
            let later = line.prefix().map_or(0, |first| sample.token_ids.len() - first) as u64;
            self.spanning = (self.spanning.0 + u64::from(later > 0), self.spanning.1 + later);
            return true;
        }
        false
    }

    /// One phrase for each kind of thing that was left out.
    pub fn unchecked(&self) -> Vec<String> {
        let mut versions: Vec<_> = self.versions.iter().map(|label| format!("{label:?}")).collect();
        versions.extend(self.more_versions.then(|| "and more".into()));
        let versions = match versions.is_empty() {
            true => String::new(),
            false => format!(" (weight versions {})", versions.join(", ")),
        };
        let (spanning, later) = self.spanning;
        let lines = [
            (self.other_weights, format!("from other weights{versions}")),
            (self.other_adapter, "from an adapter that was not given as --adapter".into()),
            (self.unknown_weights, "with no fingerprint".into()),
            (self.empty, "aborted before the first token".into()),
        ];
        (lines.into_iter().filter(|&(lines, _)| lines > 0))
            .map(|(lines, what)| format!("{} {what}", count(lines, "line")))
            .chain((spanning > 0).then(|| {
                let (later, spanning) = (count(later, "token"), count(spanning, "line"));
                format!("{later} that came after an update, in {spanning}")
            }))
            .collect()
    }
}
