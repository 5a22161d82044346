//! The figures of a rollout file: after a run, and in `rollick report`.

pub mod hints;
pub mod line;
pub mod tally;

use std::collections::HashSet;
use std::time::Duration;

use anyhow::Result;

use self::line::{Line, hash};
use self::tally::Tally;
use crate::Engine;
use crate::cli::console::{count, percent};

/// Of a file run. Its groups come one after another, so only the last is remembered.
#[derive(Default)]
pub struct Summary {
    tally: Tally,
    record: Option<u64>,
    seen: HashSet<u64>,
}

impl Summary {
    pub fn add(&mut self, line: &[u8]) -> Result<()> {
        let line = Line::parse(line)?;
        if self.record.replace(line.record) != Some(line.record) {
            self.tally.groups += 1;
            self.seen.clear();
        }
        self.tally.add(&line);
        let is_duplicate = line.is_finished() && !self.seen.insert(hash(&line.token_ids));
        self.tally.finished.duplicates += u64::from(is_duplicate);
        Ok(())
    }

    pub fn log(&self, engine: &Engine) {
        let (mut rows, time) = (self.tally.figures().rows(), engine.time_spent());
        let mut hints = hints::of_samples(&self.tally);
        if !time.total().is_zero() {
            let part = |part: Duration| {
                let share = percent(part.div_duration_f64(time.total()));
                format!("{:.2} s ({share})", part.as_secs_f64())
            };
            let preemptions = count(engine.stats().preemptions, "time");
            rows.extend([
                ("prefill", part(time.prefill)),
                ("decode", part(time.decode)),
                ("preemption", format!("{}, {preemptions}", part(time.preemption))),
                ("last samples", part(time.tail)),
            ]);
            hints.extend(hints::of_time(&time, engine.info().kv_cache_tokens));
        }
        rows.iter().for_each(|row| tracing::info!("{}", tally::show(row)));
        hints.iter().for_each(|hint| tracing::info!("hint: {hint}"));
    }
}
