//! CSV and TSV, as spreadsheets save them.

use std::cmp::Reverse;
use std::io::{BufRead, Read};
use std::iter;

use anyhow::{Context, Result, anyhow, bail, ensure};
use csv::ByteRecord;
use serde_json::Value;

use super::json::compact;
use super::recorder::Recorder;
use crate::cli::console::count;
use crate::cli::generate::row::{PromptKey, TOOLS};
use crate::cli::lines::{Line, json_problem};
use crate::cli::source::{Encoding, Text};

const SEPARATORS: [u8; 4] = *b",;\t|";

/// For a table of one column. Its header shows no separator, so any of them may be text.
const NO_SEPARATOR: u8 = 0;

/// The header is looked for among this many rows.
const HEAD_ROWS: usize = 50;

pub fn rows(
    name: &str,
    text: Text,
    head: &[u8],
    key: PromptKey,
) -> Result<impl Iterator<Item = Result<Line>> + use<>> {
    let first_line = head.split(|byte| b"\r\n".contains(byte)).next().unwrap_or_default();
    text.encoding.check(first_line).map_err(|problem| anyhow!("line 1: {problem}"))?;
    let (separator, above) = find_header(head, key)?;
    let mut records = Records::new(text.reader, separator);
    let header = records.nth(above).context("it has no header")??;
    if above > 0 {
        let (line, above) = (header.line, count(above as u64, "row"));
        tracing::warn!("{name}: the header is on line {line}; skipping {above} above it");
    }
    let table = Table::new(header, text.encoding, key)?;
    Ok(records.filter_map(move |record| match record {
        // Concatenated files have a header at the start of each part.
        Ok(record) if names(&record.cells).eq(names(&table.header)) => None,
        Ok(record) => Some(Ok(Line { number: record.line, text: table.row(&record) })),
        Err(error) => Some(Err(error)),
    }))
}

fn reader<R: Read>(source: R, separator: u8) -> csv::Reader<R> {
    csv::ReaderBuilder::new()
        .delimiter(separator)
        .has_headers(false)
        .flexible(true)
        .from_reader(source)
}

fn names(cells: &ByteRecord) -> impl Iterator<Item = String> {
    let name = |cell| String::from_utf8_lossy(cell).trim_start_matches('\u{feff}').trim().into();
    cells.iter().map(name)
}

/// How many cells are not blank.
fn filled(cells: &ByteRecord) -> usize {
    cells.iter().filter(|cell| !cell.trim_ascii().is_empty()).count()
}

fn as_wide(rows: &[ByteRecord], cells: &ByteRecord) -> usize {
    rows.iter().filter(|row| row.len() == cells.len()).count()
}

/// The separator, and how many rows that are not blank lie above the header. The header names a
/// prompt column, and rows above it must have fewer cells, as titles do.
fn find_header(head: &[u8], key: PromptKey) -> Result<(u8, usize)> {
    let read = |separator| -> Vec<_> {
        let rows = reader(head, separator).into_byte_records().flatten();
        rows.filter(|cells| filled(cells) > 0).take(HEAD_ROWS).collect()
    };
    let is_header = |cells: &ByteRecord| {
        names(cells).any(|name| key.names().any(|key| key.to_lowercase() == name.to_lowercase()))
    };
    let readings = SEPARATORS.map(|separator| (separator, read(separator)));
    let all = || {
        readings.iter().flat_map(|(separator, rows)| {
            rows.iter().enumerate().map(move |(at, cells)| (*separator, rows, at, cells))
        })
    };
    // A title may name that column too, and so may a prompt that is split at the wrong separator.
    let header =
        all().filter(|(.., cells)| is_header(cells)).min_by_key(|&(_, rows, at, cells)| {
            let below = &rows[at + 1..];
            let fits_most = 2 * as_wide(below, cells) > below.len();
            (!fits_most, filled(cells) == 1, at, Reverse(cells.len()))
        });
    let Some((separator, rows, at, header)) = header else {
        // The likeliest header is as wide as most rows are.
        let likeliest = all().min_by_key(|&(_, rows, at, cells)| {
            (filled(cells) == 1, Reverse(as_wide(rows, cells)), at)
        });
        bail!(key.missing(likeliest.into_iter().flat_map(|(.., cells)| names(cells))));
    };
    // A line such as `sep=;` is a note to Excel.
    let mut above = rows[..at].iter().filter(|cells| !cells[0].starts_with(b"sep="));
    if let Some(rival) = above.find(|cells| filled(cells) >= filled(header)) {
        bail!(
            "either of two rows may be its header; delete the rows above the real one. If that is \
             the upper one, {}",
            key.missing(names(rival))
        );
    }
    Ok(match header.len() {
        1 => (NO_SEPARATOR, read(NO_SEPARATOR).iter().position(is_header).unwrap_or(at)),
        _ => (separator, at),
    })
}

struct Record {
    /// Where it starts.
    line: u64,
    cells: ByteRecord,
}

/// The rows that are not blank.
struct Records {
    reader: csv::Reader<Recorder<Box<dyn BufRead>>>,
    separator: u8,
    line: u64,
    after_cr: bool,
}

impl Records {
    fn new(source: Box<dyn BufRead>, separator: u8) -> Self {
        let reader = reader(Recorder::new(source), separator);
        Self { reader, separator, line: 1, after_cr: false }
    }

    fn read(&mut self) -> Result<Option<Record>> {
        loop {
            let (mut cells, start) = (ByteRecord::new(), self.reader.position().byte());
            let found = self.reader.read_byte_record(&mut cells);
            if !found.with_context(|| format!("line {}", self.line))? {
                return Ok(None);
            }
            let len = (self.reader.position().byte() - start) as usize;
            let written: Vec<u8> = self.reader.get_mut().bytes.drain(..len).collect();
            let gap = written.iter().take_while(|byte| b"\r\n".contains(byte)).count();
            let line = self.pass(&written[..gap]);
            self.pass(&written[gap..]);
            // Fatal, since the open quote may have swallowed any number of rows.
            ensure!(
                quotes_close(&written[gap..], &cells, self.separator),
                "line {line}: a cell starts with a quote and does not end with one, so the file \
                 is cut off or misquoted; quote the whole cell, and double the quotes inside it"
            );
            if filled(&cells) > 0 {
                return Ok(Some(Record { line, cells }));
            }
        }
    }

    /// The line after `bytes`. The library's count knows only LF.
    fn pass(&mut self, bytes: &[u8]) -> u64 {
        for &byte in bytes {
            self.line += u64::from(byte == b'\r' || byte == b'\n' && !self.after_cr);
            self.after_cr = byte == b'\r';
        }
        self.line
    }
}

impl Iterator for Records {
    type Item = Result<Record>;

    fn next(&mut self) -> Option<Result<Record>> {
        self.read().transpose()
    }

    /// The default would drop the errors of the rows that it skips.
    fn nth(&mut self, n: usize) -> Option<Result<Record>> {
        iter::from_fn(|| self.next()).take(n).find(Result::is_err).or_else(|| self.next())
    }
}

/// The library never refuses a row: it reads `"a" b` as `a b`, and closes a quote at the file's end.
fn quotes_close(mut written: &[u8], cells: &ByteRecord, separator: u8) -> bool {
    cells.iter().all(|cell| {
        let quoted = written.starts_with(b"\"");
        let quotes = if quoted { 2 + cell.iter().filter(|&&byte| byte == b'"').count() } else { 0 };
        let Some((own, rest)) = written.split_at_checked(cell.len() + quotes) else { return false };
        written = rest.strip_prefix(&[separator]).unwrap_or(rest);
        let doubled =
            cell.iter().flat_map(|byte| iter::repeat_n(byte, 1 + usize::from(*byte == b'"')));
        !quoted || own.iter().eq(b"\"".iter().chain(doubled).chain(b"\""))
    })
}

enum Kind {
    Metadata,
    /// Metadata that has no name. It is left out where it is empty, as after a last separator.
    Unnamed,
    /// Text, or messages as JSON.
    Prompt,
    Json,
}

struct Table {
    header: ByteRecord,
    columns: Vec<(String, Kind)>,
    /// Whether a space follows each separator.
    spaced: bool,
    encoding: Encoding,
}

impl Table {
    fn new(Record { line, cells }: Record, encoding: Encoding, key: PromptKey) -> Result<Self> {
        encoding.check(cells.as_slice()).map_err(|problem| anyhow!("line {line}: {problem}"))?;
        let given: Vec<_> = names(&cells).collect();
        let column = |(name, number): (&String, u32)| {
            // Headers are often capitalized.
            let known = key.names().chain([TOOLS]).find(|&key| {
                key == name
                    || key.to_lowercase() == name.to_lowercase() && !given.iter().any(|n| n == key)
            });
            match known {
                Some(key) if matches!(key, "messages" | TOOLS) || key.ends_with("_ids") => {
                    (key.into(), Kind::Json)
                }
                Some(key) => (key.into(), Kind::Prompt),
                None if name.is_empty() => (format!("column {number}"), Kind::Unnamed),
                None => (name.clone(), Kind::Metadata),
            }
        };
        let columns = given.iter().zip(1..).map(column).collect();
        let spaced = cells.iter().skip(1).all(|cell| cell.starts_with(b" "));
        Ok(Self { header: cells, columns, spaced, encoding })
    }

    fn row(&self, Record { cells, .. }: &Record) -> Result<String, String> {
        if self.spaced && cells.iter().skip(1).any(|cell| cell.starts_with(b" \"")) {
            return Err("a space comes before a cell's opening quote; remove it".into());
        }
        if cells.len() != self.columns.len() {
            let cause = match cells.len() < self.columns.len() {
                true => "it is cut off, or is no row of the table",
                false => "put quotes around a cell that holds the separator",
            };
            let (own, header) = (count(cells.len() as u64, "cell"), self.columns.len());
            return Err(format!("it has {own} and the header has {header}; {cause}"));
        }
        let mut entries = Vec::new();
        for (at, (cell, (name, kind))) in cells.iter().zip(&self.columns).enumerate() {
            let cell = cell.strip_prefix(b" ").filter(|_| self.spaced && at > 0).unwrap_or(cell);
            let value = self.encoding.check(cell).and_then(|text| kind.value(text));
            if let Some(value) = value.map_err(|problem| format!("`{name}`: {problem}"))? {
                entries.push(format!("{}:{value}", Value::from(name.as_str())));
            }
        }
        Ok(format!("{{{}}}", entries.join(",")))
    }
}

impl Kind {
    /// A cell as JSON, or `None` if the row is to lack its key.
    fn value(&self, cell: &str) -> Result<Option<String>, String> {
        let starts_messages = |quote: char| {
            let first = cell.trim_start().strip_prefix('[')?.trim_start().strip_prefix('{')?;
            let key = first.trim_start().strip_prefix(quote)?.split_once(quote)?.0;
            matches!(key, "role" | "content").then_some(())
        };
        let is_json = match self {
            Self::Unnamed | Self::Json if cell.trim().is_empty() => return Ok(None),
            Self::Prompt if cell.is_empty() => return Ok(Some("null".into())),
            Self::Prompt | Self::Json if starts_messages('\'').is_some() => {
                return Err("it holds messages as Python prints them, which is not JSON; save \
                            the table as Parquet or JSON Lines"
                    .into());
            }
            Self::Prompt => starts_messages('"').is_some(),
            Self::Json => true,
            Self::Metadata | Self::Unnamed => false,
        };
        Ok(Some(if is_json {
            serde_json::from_str::<Value>(cell).map_err(|error| json_problem(cell, &error))?;
            compact(cell)
        } else {
            // Tools that change a file's line ends change those inside its cells too.
            Value::from(cell.replace("\r\n", "\n").replace('\r', "\n")).to_string()
        }))
    }
}
