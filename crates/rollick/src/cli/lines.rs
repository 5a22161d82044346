//! The non-blank lines of a JSON Lines file, in whatever form an editor or a shell saved it.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use anyhow::{Context, Result};
use encoding_rs_io::DecodeReaderBytesBuilder;

pub struct Line {
    /// From 1, as an editor counts.
    pub number: u64,
    /// Trimmed; or what is wrong with the line.
    pub text: Result<String, String>,
}

pub struct Lines {
    /// For messages.
    pub name: String,
    reader: Box<dyn BufRead>,
    utf16: bool,
    max_bytes: usize,
    number: u64,
    /// The last line was too long. Its rest is skipped only if the caller goes on.
    mid_line: bool,
}

impl Lines {
    /// `-` is stdin.
    pub fn open(path: &Path, max_bytes: usize) -> Result<Self> {
        let stdin = path == "-";
        let name = if stdin { "stdin".into() } else { path.display().to_string() };
        let open = || -> io::Result<_> {
            let source: Box<dyn Read> =
                if stdin { Box::new(io::stdin()) } else { Box::new(File::open(path)?) };
            let mut source = BufReader::new(source);
            let utf16 = matches!(source.fill_buf()?, [0xff, 0xfe, ..] | [0xfe, 0xff, ..]);
            Ok((source, utf16))
        };
        let (source, utf16) = open().with_context(|| format!("cannot read {name}"))?;
        // UTF-8 passes through, so that invalid bytes are seen and not replaced.
        let decoded = DecodeReaderBytesBuilder::new().utf8_passthru(true).build(source);
        let reader = Box::new(BufReader::new(decoded));
        Ok(Self { name, reader, utf16, max_bytes, number: 0, mid_line: false })
    }

    fn read(&mut self) -> io::Result<Option<Line>> {
        if self.mid_line {
            self.reader.skip_until(b'\n')?;
            self.mid_line = false;
        }
        loop {
            let text = match read_line(&mut self.reader, self.max_bytes)? {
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
        const FIX: &str = "save the file as plain JSON Lines in UTF-8";
        let text = str::from_utf8(bytes)
            .map_err(|error| format!("byte {} is not UTF-8; {FIX}", error.valid_up_to() + 1))?;
        if self.utf16 && text.contains(char::REPLACEMENT_CHARACTER) {
            return Err(format!("it has invalid UTF-16, or U+FFFD, which stands for it; {FIX}"));
        }
        if text.contains('\0') {
            return Err(format!("it has NUL bytes, as UTF-16 without a BOM does; {FIX}"));
        }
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

/// What is wrong with one line of `json`, without serde's "line 1", which is not the file's.
pub fn json_problem(json: impl AsRef<[u8]>, error: &serde_json::Error) -> String {
    let (message, column) = (error.to_string(), error.column());
    let place = format!(" at line {} column {column}", error.line());
    let message = message.strip_suffix(&place).unwrap_or(&message);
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
