//! What a person sees: results on stdout, and progress on stderr.

use std::fmt::Display;
use std::io::{self, ErrorKind, Write};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// How many bad rows or differing lines are named. More would only bury the first.
pub const MAX_REPORTS: usize = 20;

/// Where there is no terminal to draw on, progress is logged at gaps that double from the first of
/// these to the second.
const LOG_GAPS: [Duration; 2] = [Duration::from_secs(5), Duration::from_secs(60)];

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

/// "12.5%". Only none is "0%", and only all is "100%".
pub fn percent(share: f64) -> String {
    match 100.0 * share {
        whole @ (0.0 | 100.0) => format!("{whole}%"),
        ..0.1 => "<0.1%".into(),
        99.9.. => ">99.9%".into(),
        percent => format!("{percent:.1}%"),
    }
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
    /// Dropping the sender ends the thread.
    logger: Option<(Sender<()>, JoinHandle<()>)>,
}

impl Progress {
    /// For work that has nothing to count.
    pub fn waiting(what: &'static str) -> Self {
        Self::new(ProgressBar::no_length(), "{spinner} {msg} [{elapsed}]", what)
            .logged(|bar| format!("{} for {} s", bar.message(), bar.elapsed().as_secs()))
    }

    /// `what` follows the count, as in "12 rows checked".
    pub fn spinner(what: &'static str) -> Self {
        Self::new(ProgressBar::no_length(), "{spinner} {human_pos} {msg} [{elapsed}]", what)
            .logged(|bar| format!("{} {}", bar.position(), bar.message()))
    }

    /// `detail` ends each line of the log.
    pub fn bar(
        what: &'static str,
        done: u64,
        total: u64,
        detail: impl Fn() -> String + Send + 'static,
    ) -> Self {
        let template = "{wide_bar} {human_pos}/{human_len} {msg} [{elapsed}, {eta} left]";
        let progress = Self::new(ProgressBar::new(total).with_position(done), template, what);
        // The work of an earlier run says nothing about this one's speed.
        progress.bar.reset_eta();
        progress.logged(move |bar| format!("{}/{total} {what}; {}", bar.position(), detail()))
    }

    fn new(bar: ProgressBar, template: &str, what: &'static str) -> Self {
        let style = ProgressStyle::with_template(template).expect("a valid template");
        let bar = bar.with_style(style).with_message(what).with_finish(ProgressFinish::AndClear);
        if !bar.is_hidden() {
            bar.enable_steady_tick(Duration::from_millis(250));
        }
        Self { bar, logger: None }
    }

    /// A thread logs the lines, since the count may stand still for minutes.
    fn logged(mut self, line: impl Fn(&ProgressBar) -> String + Send + 'static) -> Self {
        self.logger = self.bar.is_hidden().then(|| {
            let ((alive, ended), bar) = (mpsc::channel(), self.bar.clone());
            let log = move || {
                let [mut gap, longest] = LOG_GAPS;
                while ended.recv_timeout(gap) == Err(RecvTimeoutError::Timeout) {
                    tracing::info!("{}", line(&bar));
                    gap = longest.min(2 * gap);
                }
            };
            (alive, thread::spawn(log))
        });
        self
    }

    pub fn advance(&mut self) {
        self.bar.inc(1);
    }

    /// Prints a line without tearing the bar.
    pub fn print(&self, line: impl Display) -> Result<()> {
        self.bar.suspend(|| print(line))
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if let Some((alive, thread)) = self.logger.take() {
            drop(alive);
            _ = thread.join();
        }
    }
}
