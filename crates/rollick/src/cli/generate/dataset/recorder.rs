//! Keeps the bytes that a parser reads, so that a row has a limit and can be seen as written.

use std::collections::VecDeque;
use std::io::{self, Read};

use crate::cli::generate::row::MAX_ROW_BYTES;

pub struct Recorder<R> {
    reader: R,
    pub bytes: VecDeque<u8>,
}

impl<R> Recorder<R> {
    pub fn new(reader: R) -> Self {
        Self { reader, bytes: VecDeque::new() }
    }
}

impl<R: Read> Read for Recorder<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.bytes.len() > MAX_ROW_BYTES {
            return Err(io::Error::other(format!(
                "a row is over the limit of {} MiB, or has a quote that is never closed",
                MAX_ROW_BYTES >> 20
            )));
        }
        let len = self.reader.read(buffer)?;
        self.bytes.extend(&buffer[..len]);
        Ok(len)
    }
}
