//! Numbers that wait in a nameless temporary file. All are written before any is read.

use std::fs::File;
use std::io::{self, BufWriter, Read, Seek, SeekFrom, Write};
use std::ops::Range;

pub const FAILED: &str = "cannot use a temporary file; set TMPDIR to a folder with room";

#[derive(Default)]
pub struct Spool {
    /// Made at the first write, so that a small report needs no disk.
    file: Option<BufWriter<File>>,
    len: u64,
}

impl Spool {
    /// Returns their places.
    pub fn append(&mut self, numbers: impl Iterator<Item = u64>) -> io::Result<Range<u64>> {
        let (file, start) = match &mut self.file {
            Some(file) => (file, self.len),
            none => (none.insert(BufWriter::new(tempfile::tempfile()?)), 0),
        };
        for number in numbers {
            file.write_all(&number.to_ne_bytes())?;
            self.len += 1;
        }
        Ok(start..self.len)
    }

    pub fn read(&mut self, places: Range<u64>) -> io::Result<Vec<u64>> {
        let file = self.file.as_mut().expect("the places came from `append`");
        file.seek(SeekFrom::Start(8 * places.start))?;
        let mut numbers = vec![[0; 8]; (places.end - places.start) as usize];
        file.get_mut().read_exact(numbers.as_flattened_mut())?;
        Ok(numbers.into_iter().map(u64::from_ne_bytes).collect())
    }
}
