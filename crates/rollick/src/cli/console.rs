//! What a person sees: results on stdout, and progress on stderr.

use std::fmt::Display;
use std::io::{self, ErrorKind, Write};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// How many bad rows or differing lines are named. More would only bury the first.
pub const MAX_REPORTS: usize = 20;

/// How often progress is logged where there is no terminal to draw on.
const LOG_INTERVAL: Duration = Duration::from_secs(60);

/// Prints a line. A reader that has left, as `head` does, changes no exit status.
pub fn print(line: impl Display) -> Result<()> {
    match writeln!(io::stdout(), "{line}") {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        result => result.context("cannot write to stdout"),
    }
}

/// "1 row", "2 rows".
pub fn count(n: u64, noun: &str) -> String {
    format!("{n} {noun}{}", if n == 1 { "" } else { "s" })
}

/// "96 tokens in 1.20 s (80 tokens/s)".
pub fn rate(tokens: u64, elapsed: Duration) -> String {
    let seconds = elapsed.as_secs_f64();
    let rate = tokens as f64 / seconds.max(1e-9);
    format!("{} in {seconds:.2} s ({rate:.0} tokens/s)", count(tokens, "token"))
}

/// A progress bar on a terminal, and a line now and then in a log. Dropping it clears the bar.
pub struct Progress {
    bar: ProgressBar,
    what: &'static str,
    logged: Instant,
}

impl Progress {
    /// For work that has nothing to count.
    pub fn waiting(what: &'static str) -> Self {
        Self::new(ProgressBar::no_length(), "{spinner} {msg} [{elapsed}]", what)
    }

    /// `what` follows the count, as in "12 rows checked".
    pub fn spinner(what: &'static str) -> Self {
        Self::new(ProgressBar::no_length(), "{spinner} {human_pos} {msg} [{elapsed}]", what)
    }

    pub fn bar(what: &'static str, done: u64, total: u64) -> Self {
        let template = "{wide_bar} {human_pos}/{human_len} {msg} [{elapsed}, {eta} left]";
        let progress = Self::new(ProgressBar::new(total).with_position(done), template, what);
        // The work of an earlier run says nothing about this one's speed.
        progress.bar.reset_eta();
        progress
    }

    fn new(bar: ProgressBar, template: &str, what: &'static str) -> Self {
        let style = ProgressStyle::with_template(template).expect("a valid template");
        let bar = bar.with_style(style).with_message(what).with_finish(ProgressFinish::AndClear);
        if !bar.is_hidden() {
            bar.enable_steady_tick(Duration::from_millis(250));
        }
        Self { bar, what, logged: Instant::now() }
    }

    pub fn advance(&mut self) {
        self.bar.inc(1);
        if self.bar.is_hidden() && self.logged.elapsed() >= LOG_INTERVAL {
            self.logged = Instant::now();
            let total = self.bar.length().map(|total| format!("/{total}")).unwrap_or_default();
            tracing::info!("{}{total} {}", self.bar.position(), self.what);
        }
    }

    /// Prints a line without tearing the bar.
    pub fn print(&self, line: impl Display) -> Result<()> {
        self.bar.suspend(|| print(line))
    }
}
