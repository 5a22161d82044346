//! The `rollick` command. It is in the library so that the Python package can run it too.

mod adapters;
mod bench;
mod completions;
mod console;
mod coverage;
mod export;
mod generate;
mod lines;
mod replay;
mod report;
mod rollout;
mod serve;
mod source;
mod summary;
mod window;

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::Path;
use std::sync::mpsc::Sender;

use anyhow::{Result, ensure};
use clap::Parser;
pub use rollick_server::collective;
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

pub use self::lines::without_place;
pub use self::rollout::exchange;

const EXAMPLES: &str = "\
Examples:
  rollick generate HuggingFaceTB/SmolLM2-135M-Instruct --prompt 'Why is the sky blue?' -n 4
  rollick generate MODEL --input prompts.jsonl --output rollouts.jsonl -n 8 --max-tokens 512
  rollick replay MODEL rollouts.jsonl
  rollick report rollouts.jsonl --html report.html
  rollick bench MODEL
  rollick serve MODEL --port 8000";

/// A rollout engine for reinforcement learning on language models
#[derive(Parser)]
#[command(name = "rollick", version, after_help = EXAMPLES)]
enum Command {
    /// Sample completions of one prompt, or of each row of a file
    Generate(Box<generate::Args>),
    /// Sample a rollout file again and compare the bits
    Replay(replay::Args),
    /// Write a rollout file as Parquet
    Export(export::Args),
    /// Show what rollout files hold: lengths, rewards, pass@k, and where two of them part
    Report(report::Args),
    /// Measure throughput, as a share of this machine's limit
    Bench(bench::Args),
    /// Compile the CUDA kernels, and time each
    #[command(hide = true)]
    Kernels(bench::kernels::Args),
    /// Serve the model over HTTP
    Serve(Box<serve::Args>),
    /// Print a script that completes these commands in a shell
    Completions(completions::Args),
}

/// Runs a command line, whose first word is the program, and returns the exit status.
pub fn run(args: impl IntoIterator<Item = OsString>) -> u8 {
    run_with(args, None)
}

/// As [`run`]. A server sends its work with torch.distributed to `jobs`.
pub fn run_with(
    args: impl IntoIterator<Item = OsString>,
    jobs: Option<Sender<collective::Job>>,
) -> u8 {
    let command = Command::parse_from(args);
    log_to_stderr();
    survive_the_file_size_limit();
    let outcome = match command {
        Command::Generate(args) => generate::run(*args),
        Command::Replay(args) => replay::run(args),
        Command::Export(args) => export::run(args),
        Command::Report(args) => report::run(args),
        Command::Bench(args) => bench::run(args),
        Command::Kernels(args) => bench::kernels::run(args),
        Command::Serve(args) => serve::run(*args, jobs),
        Command::Completions(args) => completions::run(args),
    };
    outcome.unwrap_or_else(|error| {
        // `eprintln!` would panic on a closed pipe.
        _ = writeln!(io::stderr(), "error: {}", format!("{error:#}").replace('\n', " "));
        // As for clap's errors. Status 1 is a replay that differs.
        2
    })
}

/// The folder in which `path` is to be created.
fn folder_of(path: &Path) -> Result<&Path> {
    let folder = path.parent().filter(|&folder| folder != "").unwrap_or(Path::new("."));
    let (name, missing) = (path.display(), folder.display());
    ensure!(folder.is_dir(), "cannot create {name}: there is no folder {missing}");
    Ok(folder)
}

/// A write past `ulimit -f` then fails with its cause. By default it kills the process.
fn survive_the_file_size_limit() {
    #[cfg(unix)]
    // SAFETY: ignoring a signal installs no handler, so no code of ours runs in one.
    unsafe {
        libc::signal(libc::SIGXFSZ, libc::SIG_IGN);
    }
}

fn log_to_stderr() {
    let plain = tracing_subscriber::fmt::layer()
        .with_writer(io::stderr)
        .with_ansi(false)
        .without_time()
        .with_target(false)
        .log_internal_errors(false);
    // A target matches by prefix, so this covers each of our crates.
    let ours = Targets::new().with_target("rollick", Level::INFO);
    tracing_subscriber::registry().with(plain).with(ours).init();
}
