//! `rollick export`: a rollout file as Parquet.

mod columns;
mod shape;

use std::fs::File;
use std::io::{BufRead, BufReader, BufWriter, Seek, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};

use self::columns::Writer;
use self::shape::Shape;
use crate::cli::console::{Progress, count};
use crate::cli::lines::{Line, Lines};
use crate::cli::rollout::{MAX_LINE_BYTES, Rollout};
use crate::cli::{folder_of, source};

const EXAMPLES: &str = "\
Examples:
  rollick export rollouts.jsonl rollouts.parquet
  cat part*.jsonl | rollick export - rollouts.parquet";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Lines that `rollick generate` wrote, with any keys that were added to them; `-` is stdin
    #[arg(value_name = "IN")]
    rollouts: PathBuf,
    /// The Parquet file to write, one row for each line; it is never overwritten
    #[arg(value_name = "OUT")]
    output: PathBuf,
}

pub fn run(Args { rollouts, output }: Args) -> Result<u8> {
    let name = output.display();
    ensure!(
        matches!(source::extension(&output).as_str(), "parquet" | "pq"),
        "export writes Parquet, so {name} must end in .parquet"
    );
    ensure!(!output.exists(), "{name} exists and is never overwritten");
    let lines = Lines::open(&rollouts, MAX_LINE_BYTES)?;
    let (folder, failed) = (folder_of(&output)?, || format!("cannot write {name}"));

    // The schema must be known before the first row is written, and the lines may be a stream.
    let mut spool = BufWriter::new(tempfile::tempfile_in(folder).with_context(failed)?);
    let (shape, rows) = survey(lines, |line| writeln!(spool, "{line}").with_context(failed))?;
    spool.rewind().with_context(failed)?;
    write(spool.into_parts().0, shape, rows, folder, &output).with_context(failed)?;
    tracing::info!("wrote {} to {name}", count(rows, "row"));
    Ok(0)
}

/// Checks each line and hands it to `keep`. Returns the shape that holds them all, and their count.
fn survey(lines: Lines, mut keep: impl FnMut(&str) -> Result<()>) -> Result<(Shape, u64)> {
    let name = lines.name.clone();
    let (mut shape, mut rows) = (Shape::Null, 0);
    let mut progress = Progress::spinner("lines checked");
    for line in lines {
        let Line { number, text } = line?;
        let place = || format!("{name}, line {number}");
        let text = text.map_err(|problem| anyhow!(problem)).with_context(place)?;
        Rollout::parse(text.as_bytes()).with_context(place)?;
        shape.admit_line(&text).with_context(place)?;
        keep(&text)?;
        rows += 1;
        progress.advance();
    }
    ensure!(rows > 0, "{name} has no rollouts");
    Ok((shape, rows))
}

/// The file gets its name only when it is whole.
fn write(spool: File, shape: Shape, rows: u64, folder: &Path, path: &Path) -> Result<()> {
    // Made as any other file is, since a temporary one is for its owner alone.
    let file = tempfile::Builder::new().make_in(folder, |path| File::create_new(path))?;
    let mut writer = Writer::new(file.as_file(), shape)?;
    let name = path.display().to_string();
    let mut progress = Progress::bar("rows", 0, rows, move || format!("writing {name}"));
    for line in BufReader::new(spool).lines() {
        writer.push(&line?)?;
        progress.advance();
    }
    writer.close()?;
    file.as_file().sync_all()?;
    file.persist_noclobber(path).map_err(|failure| failure.error)?;
    Ok(())
}
