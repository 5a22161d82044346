//! `rollick report`: what rollout files hold, as text, as JSON and as a page.

mod compare;
mod groups;
mod histogram;
mod page;
mod reward;
mod scan;
mod sort;
mod source;
mod spool;
mod study;

use std::path::PathBuf;

use anyhow::{Result, ensure};

use self::page::Page;
use self::source::Source;
use self::study::{Study, study};
use crate::cli::console;
use crate::cli::summary::tally::{Row, show};

const EXAMPLES: &str = "\
Examples:
  With rewards that you added to the lines, and a page to look through the samples:
    rollick report graded.jsonl --reward-key reward --html report.html
  Where two runs part:
    rollick report before.jsonl after.jsonl
  The shards of one run, for a program:
    rollick report part*.jsonl --merge --json";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES, allow_negative_numbers = true)]
pub struct Args {
    /// Rollout files, whose lines may be in any order; two are also compared; `-` is stdin
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Take the files as one, as for the shards of a run
    #[arg(long)]
    merge: bool,
    /// The key of each line, or of its metadata, that holds the reward; dots reach into objects
    #[arg(long, value_name = "KEY")]
    reward_key: Option<String>,
    /// The least reward that counts as a pass
    #[arg(long, value_name = "REWARD", default_value_t = 1.0, requires = "reward_key")]
    pass_threshold: f64,
    /// Print one JSON object instead of text
    #[arg(long)]
    json: bool,
    /// Also write one self-contained page, with histograms and the tokens of some groups
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Spells the page's tokens: a model folder, or a Hugging Face owner/name, of which only the
    /// tokenizer is downloaded (default: each line's model, if it is on this machine)
    #[arg(long, value_name = "MODEL", requires = "html")]
    tokenizer: Option<String>,
}

pub fn run(args: Args) -> Result<u8> {
    ensure!(args.pass_threshold.is_finite(), "--pass-threshold must be finite");
    ensure!(
        args.files.iter().filter(|&path| path == "-").count() < 2,
        "stdin can be read only once"
    );
    let files_each = if args.merge { args.files.len() } else { 1 };
    let sources: Vec<_> = args.files.chunks(files_each).map(Source).collect();
    let mut page = (args.html.as_deref())
        .map(|path| Page::new(path, &sources, args.tokenizer.as_deref()))
        .transpose()?;

    let mut all = Study::default();
    for together in sources.chunks(if sources.len() == 2 { 2 } else { 1 }) {
        let one = study(together, &args, page.as_mut().map(|page| &mut page.selection))?;
        all.files.extend(one.files);
        all.comparison = one.comparison;
    }
    console::print(if args.json { serde_json::to_string_pretty(&all)? } else { text(&all) })?;
    page.map_or(Ok(()), |page| page.write(&all, &sources))?;
    Ok(0)
}

fn text(study: &Study) -> String {
    let block = |title: &str, rows: Vec<Row>, hints: &[String]| {
        let hints = hints.iter().map(|hint| format!("hint: {hint}"));
        let lines = [title.into()].into_iter().chain(rows.iter().map(show)).chain(hints);
        lines.collect::<Vec<_>>().join("\n")
    };
    let files = study.files.iter().map(|file| block(&file.name, file.rows(), &file.hints));
    let comparison = study.comparison.iter().map(|both| block("compared", both.rows(), &[]));
    files.chain(comparison).collect::<Vec<_>>().join("\n\n")
}

fn number(value: f64) -> String {
    rounded(value, 4)
}

/// To so many significant digits, and with no trailing zero.
fn rounded(value: f64, digits: usize) -> String {
    let value: f64 = format!("{value:.*e}", digits - 1).parse().expect("a float's own text");
    match value.abs() {
        0.0 => "0".into(),
        1e-3..1e9 => value.to_string(),
        _ => format!("{value:e}"),
    }
}
