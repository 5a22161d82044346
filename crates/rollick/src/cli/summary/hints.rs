//! For each thing that looks wrong, one line with the flag that helps.

use std::time::Duration;

use super::line::Params;
use super::tally::Tally;
use crate::TimeSpent;
use crate::cli::console::percent;

/// The shares from which a hint is given.
const CUT: f64 = 0.1;
const DUPLICATES: f64 = 0.25;
const PREEMPTION: f64 = 0.05;
const TAIL: f64 = 0.3;

/// Below this, a typical token had a chance of under 2%, and the text is seldom language.
const NOISE_LOGPROB: f64 = -4.0;

/// A shorter tail is not worth a change, whatever its share.
const LEAST_TAIL: Duration = Duration::from_secs(5);

pub fn of_samples(tally: &Tally) -> Vec<String> {
    let Some(all) = tally.figures().finished else { return Vec::new() };
    let share = |count: u64| count as f64 / all.samples as f64;
    let mut hints = Vec::new();
    if share(tally.cut_by_flag) >= CUT {
        let share = percent(share(tally.cut_by_flag));
        hints.push(format!("{share} of the samples were cut off; raise --max-tokens"));
    }
    if share(tally.cut_by_context) >= CUT {
        hints.push(format!(
            "{} of the samples filled the context; raise --max-model-len or --kv-cache-tokens, if \
             the model's own context is longer",
            percent(share(tally.cut_by_context))
        ));
    }
    if all.duplicate_share >= DUPLICATES {
        let (share, cure) = (percent(all.duplicate_share), more_variety(&tally.params));
        hints.push(format!("{share} of the samples repeat another of their group; {cure}"));
    }
    if all.mean_logprob < NOISE_LOGPROB && tally.params.temperature > Some(1.0) {
        hints.push("the tokens are so unlikely that they may be noise; lower --temperature".into());
    }
    hints
}

fn more_variety(params: &Params) -> &'static str {
    if params.temperature == Some(0.0) {
        "--temperature 0 always gives the same one, so raise it or use -n 1"
    } else if params.top_k > Some(0) {
        "raise --top-k or --temperature"
    } else if params.top_p.is_some_and(|top_p| top_p < 1.0) {
        "raise --top-p or --temperature"
    } else if params.min_p > Some(0.0) {
        "lower --min-p or raise --temperature"
    } else {
        "raise --temperature"
    }
}

pub fn of_time(time: &TimeSpent, kv_cache_tokens: usize) -> Vec<String> {
    let share = |part: Duration| part.div_duration_f64(time.total());
    let mut hints = Vec::new();
    if share(time.preemption) >= PREEMPTION {
        hints.push(format!(
            "{} of the time went to samples that were preempted; raise --kv-cache-tokens from \
             {kv_cache_tokens}, or lower --max-num-seqs",
            percent(share(time.preemption))
        ));
    }
    if share(time.tail) >= TAIL && time.tail >= LEAST_TAIL {
        hints.push(format!(
            "{} of the time went to the last few samples; lower --max-tokens, or give each run \
             more prompts",
            percent(share(time.tail))
        ));
    }
    hints
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn time_that_was_lost_names_a_flag() {
        let hints = |seconds: [u64; 3]| {
            let mut time = TimeSpent::default();
            [time.decode, time.preemption, time.tail] = seconds.map(Duration::from_secs);
            of_time(&time, 4096).join("\n")
        };
        assert!(hints([90, 10, 0]).contains("preempted; raise --kv-cache-tokens from 4096"));
        assert!(hints([60, 0, 40]).starts_with("40.0% of the time went to the last few samples"));
        assert_eq!([[80, 1, 19], [1, 0, 2], [0, 0, 0]].map(hints), [""; 3]);
    }
}
