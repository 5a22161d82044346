//! The non-blank lines of a JSON Lines file, in whatever form an editor or a shell saved it.

use std::fmt;
use std::io::{self, BufRead, Read};
use std::path::Path;

use anyhow::{Context, Result, bail};
use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer};

use crate::cli::source::{self, Source, Text};

pub struct Line {
    /// From 1, as an editor counts.
    pub number: u64,
    /// Trimmed; or what is wrong with the line.
    pub text: Result<String, String>,
}

pub struct Lines {
    /// For messages.
    pub name: String,
    text: Text,
    max_bytes: usize,
    number: u64,
    /// The last line was too long. Its rest is skipped only if the caller goes on.
    mid_line: bool,
}

impl Lines {
    /// `-` is stdin.
    pub fn open(path: &Path, max_bytes: usize) -> Result<Self> {
        let name = source::name(path);
        match Source::open(path)? {
            Source::Text(text) => Ok(Self::new(name, text, max_bytes)),
            Source::Parquet => bail!("{name} is Parquet; give the rollout file, in JSON Lines"),
        }
    }

    pub fn new(name: String, text: Text, max_bytes: usize) -> Self {
        Self { name, text, max_bytes, number: 0, mid_line: false }
    }

    fn read(&mut self) -> io::Result<Option<Line>> {
        if self.mid_line {
            self.text.reader.skip_until(b'\n')?;
            self.mid_line = false;
        }
        loop {
            let text = match read_line(&mut self.text.reader, self.max_bytes)? {
                RawLine::End => return Ok(None),
                RawLine::Bytes(bytes) => self.decode(&bytes),
                RawLine::TooLong => {
                    self.mid_line = true;
                    Err(format!(
                        "it is over the limit of {} MiB; put one JSON object on each line",
                        self.max_bytes >> 20
                    ))
                }
            };
            self.number += 1;
            if !text.as_ref().is_ok_and(String::is_empty) {
                return Ok(Some(Line { number: self.number, text }));
            }
        }
    }

    fn decode(&self, bytes: &[u8]) -> Result<String, String> {
        let text = self.text.encoding.check(bytes)?;
        // Concatenated files have a BOM at the start of each part.
        Ok(text.trim_start_matches('\u{feff}').trim().to_owned())
    }
}

impl Iterator for Lines {
    type Item = Result<Line>;

    fn next(&mut self) -> Option<Result<Line>> {
        self.read().with_context(|| format!("cannot read {}", self.name)).transpose()
    }
}

pub enum RawLine {
    /// With its newline, if it has one.
    Bytes(Vec<u8>),
    /// The reader is left inside the line.
    TooLong,
    End,
}

/// The next line, which may have `max_bytes` before its newline.
pub fn read_line(reader: &mut impl BufRead, max_bytes: usize) -> io::Result<RawLine> {
    let mut bytes = Vec::new();
    Ok(match reader.take(max_bytes as u64 + 1).read_until(b'\n', &mut bytes)? {
        0 => RawLine::End,
        len if len > max_bytes && !bytes.ends_with(b"\n") => RawLine::TooLong,
        _ => RawLine::Bytes(bytes),
    })
}

/// An object's entries, in order. A map would hide a repeated key.
pub struct Entries<V>(pub Vec<(String, V)>);

impl<'de, V: Deserialize<'de>> Deserialize<'de> for Entries<V> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Entries(Vec::new()))
    }
}

impl<'de, V: Deserialize<'de>> Visitor<'de> for Entries<V> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(entry) = map.next_entry()? {
            self.0.push(entry);
        }
        Ok(self)
    }
}

/// A message that ends with `error`, less the line and column that serde adds to it.
pub fn without_place<'a>(message: &'a str, error: &serde_json::Error) -> &'a str {
    let place = format!(" at line {} column {}", error.line(), error.column());
    message.strip_suffix(&place).unwrap_or(message)
}

/// What is wrong with one line of `json`, without serde's "line 1", which is not the file's.
pub fn json_problem(json: impl AsRef<[u8]>, error: &serde_json::Error) -> String {
    let (message, column) = (error.to_string(), error.column());
    let message = without_place(&message, error);
    let rest = json.as_ref().get(column.saturating_sub(1)..).unwrap_or_default();
    if error.is_data() {
        message.into()
    } else if rest.starts_with(b"NaN") || rest.starts_with(b"Infinity") {
        // Python's json module writes these by default.
        format!("column {column}: JSON has no NaN or Infinity; write null")
    } else {
        format!("invalid JSON at column {column}: {message}")
    }
}
