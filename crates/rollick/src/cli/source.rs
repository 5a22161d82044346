//! Opens a file or stdin, and takes off its gzip and its text encoding.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Read};
use std::path::Path;

use anyhow::{Context, Result, bail};
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::read::MultiGzDecoder;

/// How files start that are taken for datasets, and what to say of each.
const UNREADABLE: [(&[u8], &str); 8] = [
    (b"PK\x03\x04", "a workbook or a zip archive; save it as CSV UTF-8, or unpack it"),
    (b"\xd0\xcf\x11\xe0", "an Excel workbook; save it as CSV UTF-8"),
    (b"ARROW1", "an Arrow file; save it as Parquet"),
    (b"\xff\xff\xff\xff", "an Arrow stream; save it as Parquet"),
    (b"\x28\xb5\x2f\xfd", "compressed with zstd; pipe it through zstdcat"),
    (b"\xfd7zXZ", "compressed with xz; pipe it through xzcat"),
    (b"BZh9", "compressed with bzip2; pipe it through bzcat"),
    (b"version https://git-lfs", "a Git LFS pointer; fetch the data with git lfs pull"),
];

const MAGIC_BYTES: u64 = 32;

pub enum Source {
    Text(Text),
    Parquet,
}

/// UTF-8, unless the file has invalid bytes.
pub struct Text {
    pub reader: Box<dyn BufRead + Send>,
    pub encoding: Encoding,
}

#[derive(Clone, Copy)]
pub enum Encoding {
    Utf8,
    Utf16,
}

/// What messages call the file.
pub fn name(path: &Path) -> String {
    if path == "-" { "stdin".into() } else { path.display().to_string() }
}

/// In lower case, and empty if there is none.
pub fn extension(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_lowercase()
}

impl Source {
    /// `-` is stdin.
    pub fn open(path: &Path) -> Result<Self> {
        let name = name(path);
        let open = || -> io::Result<_> {
            let mut reader: Box<dyn Read + Send> =
                if path == "-" { Box::new(io::stdin()) } else { Box::new(File::open(path)?) };
            let mut magic = take_head(&mut reader, MAGIC_BYTES)?;
            if magic.starts_with(b"\x1f\x8b") {
                reader = Box::new(Gzip(MultiGzDecoder::new(Cursor::new(magic).chain(reader))));
                magic = take_head(&mut reader, MAGIC_BYTES)?;
            }
            Ok((magic, reader))
        };
        let (magic, rest) = open().with_context(|| format!("cannot read {name}"))?;
        // A page header or a footer follows, and neither starts as text does.
        if magic.starts_with(b"PAR1") && magic.get(4).is_none_or(u8::is_ascii_control) {
            return Ok(Self::Parquet);
        }
        if let Some((_, what)) = UNREADABLE.iter().find(|(start, _)| magic.starts_with(start)) {
            bail!("{name} is {what}");
        }
        let encoding = match magic[..] {
            [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => Encoding::Utf16,
            _ => Encoding::Utf8,
        };
        // UTF-8 passes through, so that invalid bytes are seen and not replaced.
        let decoded = (DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true))
            .build(Cursor::new(magic).chain(rest));
        Ok(Self::Text(Text { reader: Box::new(BufReader::new(decoded)), encoding }))
    }
}

impl Text {
    /// Up to `len` bytes, which are still there to be read.
    pub fn peek(&mut self, len: u64) -> io::Result<Vec<u8>> {
        let head = take_head(&mut self.reader, len)?;
        let rest = std::mem::replace(&mut self.reader, Box::new(io::empty()));
        self.reader = Box::new(Cursor::new(head.clone()).chain(rest));
        Ok(head)
    }
}

impl Encoding {
    /// A part of a [`Text`], or why it is not what its author wrote.
    pub fn check(self, bytes: &[u8]) -> Result<&str, String> {
        const FIX: &str = "save the file in UTF-8";
        let text = str::from_utf8(bytes)
            .map_err(|error| format!("byte {} is not UTF-8; {FIX}", error.valid_up_to() + 1))?;
        if matches!(self, Self::Utf16) && text.contains(char::REPLACEMENT_CHARACTER) {
            return Err(format!("it has invalid UTF-16, or U+FFFD, which stands for it; {FIX}"));
        }
        if text.contains('\0') {
            return Err(format!("it has NUL bytes, as UTF-16 without a BOM does; {FIX}"));
        }
        Ok(text)
    }
}

fn take_head(reader: &mut impl Read, len: u64) -> io::Result<Vec<u8>> {
    let mut head = Vec::new();
    reader.take(len).read_to_end(&mut head)?;
    Ok(head)
}

/// The decoder's own errors do not say that they are about gzip.
struct Gzip<R>(MultiGzDecoder<R>);

impl<R: Read> Read for Gzip<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).map_err(|error| match error.raw_os_error() {
            Some(_) => error,
            None => io::Error::other(format!("its gzip data is cut off or corrupt ({error})")),
        })
    }
}
