//! Reads a prompt file of any format as rows, each the text of one JSON object.

mod json;
mod parquet;
mod parquet_value;
mod recorder;
mod table;

use std::num::NonZeroU64;
use std::path::Path;

use anyhow::{Context, Result};

use super::row::{MAX_ROW_BYTES, PromptKey};
use crate::cli::lines::{Line, Lines};
use crate::cli::source::{self, Source};

/// The start of a text file, which tells its format and holds a table's header.
const HEAD_BYTES: u64 = 1 << 20;

#[derive(clap::Args)]
pub struct DatasetFlags {
    /// The column that holds the prompt, as text, messages or token ids
    #[arg(long, value_name = "NAME", conflicts_with = "prompt")]
    prompt_key: Option<String>,
    /// Read only the first N rows; shards divide those
    #[arg(long, value_name = "N", conflicts_with = "prompt", value_parser = parse_limit)]
    limit: Option<NonZeroU64>,
}

fn parse_limit(text: &str) -> Result<NonZeroU64, &'static str> {
    text.parse().map_err(|_| "expected a number of rows, at least 1")
}

impl DatasetFlags {
    pub fn prompt_key(&self) -> PromptKey<'_> {
        PromptKey(self.prompt_key.as_deref())
    }
}

type Rows = Box<dyn Iterator<Item = Result<Line>>>;

pub struct Dataset {
    pub name: String,
    /// What the number of a row counts: "line" or "row".
    pub unit: &'static str,
    /// An error is about the whole file, and no row may be asked for after it.
    pub rows: Rows,
}

enum Format {
    JsonLines,
    /// An array of objects, or objects that span lines.
    Json,
    Table,
}

impl Dataset {
    pub fn open(path: &Path, flags: &DatasetFlags) -> Result<Self> {
        let (name, key) = (source::name(path), flags.prompt_key());
        let failed = format!("cannot read {name}");
        let (unit, rows) = match Source::open(path)? {
            Source::Parquet => ("row", in_context(parquet::rows(path, key), failed)?),
            Source::Text(mut text) => {
                let head = text.peek(HEAD_BYTES).context(failed.clone())?;
                match Format::of(path, &head) {
                    Format::JsonLines => {
                        ("line", Box::new(Lines::new(name.clone(), text, MAX_ROW_BYTES)) as Rows)
                    }
                    Format::Json => ("row", in_context(Ok(json::rows(text)), failed)?),
                    Format::Table => {
                        ("line", in_context(table::rows(&name, text, &head, key), failed)?)
                    }
                }
            }
        };
        let limit = flags.limit.map_or(usize::MAX, |limit| limit.get() as usize);
        Ok(Self { name, unit, rows: Box::new(rows.take(limit)) })
    }
}

fn in_context(
    rows: Result<impl Iterator<Item = Result<Line>> + 'static>,
    failed: String,
) -> Result<Rows> {
    let rows = rows.context(failed.clone())?;
    Ok(Box::new(rows.map(move |row| row.with_context(|| failed.clone()))))
}

impl Format {
    /// The name decides only what the text leaves open: JSON Lines may start with a bad row, and
    /// a table's cells may hold JSON.
    fn of(path: &Path, head: &[u8]) -> Self {
        let extension = match source::extension(path) {
            gz if gz == "gz" => source::extension(&path.with_extension("")),
            other => other,
        };
        let mut lines = head.trim_ascii().split(|&byte| byte == b'\n').map(<[u8]>::trim_ascii);
        match (lines.next().unwrap_or_default(), extension.as_str()) {
            (b"{", _) => Self::Json,
            ([] | [b'{', ..], _) => Self::JsonLines,
            (_, "csv" | "tsv") => Self::Table,
            ([b'[', ..], _) => Self::Json,
            (_, "json" | "jsonl" | "ndjson") => Self::JsonLines,
            _ if lines.any(|line| line.starts_with(b"{")) => Self::JsonLines,
            _ => Self::Table,
        }
    }
}
