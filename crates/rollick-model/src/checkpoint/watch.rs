//! Notices that a file was written while it was being read.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::ModelError;
use crate::tensor::Bytes;

pub(crate) const CHANGED: &str =
    "it changed while it was being read; try again once the checkpoint is completely written";
/// Small enough to stay in the cache.
const CHUNK_BYTES: usize = 256 << 10;

/// Its inode, its size, and when its content and its inode last changed. `None` for no file.
type Stamp = Option<(u64, u64, [i64; 4])>;

fn stamp(path: &Path) -> Stamp {
    let file = fs::metadata(path).ok()?;
    let times = [file.mtime(), file.mtime_nsec(), file.ctime(), file.ctime_nsec()];
    Some((file.ino(), file.len(), times))
}

/// Files as they were before they were read.
#[derive(Default)]
pub(crate) struct Watch {
    files: Vec<(PathBuf, Stamp)>,
    /// A mapped one could not be read.
    pub(super) faulted: Arc<AtomicBool>,
}

impl Watch {
    pub fn add(&mut self, path: PathBuf) {
        let stamp = stamp(&path);
        self.files.push((path, stamp));
    }

    pub fn check(&self) -> Result<(), ModelError> {
        if let Some((path, _)) = self.files.iter().find(|(path, before)| stamp(path) != *before) {
            return Err(ModelError::new(path, CHANGED));
        }
        match self.files.first().filter(|_| self.faulted.load(Ordering::SeqCst)) {
            Some((path, _)) => {
                let dir = path.parent().unwrap_or(path);
                Err(ModelError::new(dir, "the system could not read all of the weights' files"))
            }
            None => Ok(()),
        }
    }

    /// What `read` gives, unless a file changed. That would also be the cause of an error.
    pub fn during<T>(
        read: impl FnOnce(&mut Self) -> Result<T, ModelError>,
    ) -> Result<(T, Self), ModelError> {
        let mut watch = Self::default();
        let result = read(&mut watch);
        watch.check()?;
        Ok((result?, watch))
    }
}

/// Reads the file twice, since a stamp misses a write through a map, or one that had begun before.
pub(crate) fn copy(path: &Path) -> io::Result<Bytes> {
    let bytes = fs::read(path)?;
    let (mut again, mut rest) = (BufReader::with_capacity(CHUNK_BYTES, File::open(path)?), &*bytes);
    loop {
        let chunk = again.fill_buf()?;
        match (rest.strip_prefix(chunk), chunk.len()) {
            (Some([]), 0) => return Ok(Arc::new(bytes)),
            (Some(after), length @ 1..) => {
                rest = after;
                again.consume(length);
            }
            _ => return Err(io::Error::other(CHANGED)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::checkpoint::mapping;

    /// As after an error of the disk, the file's stamp says nothing.
    #[test]
    fn zeros_in_place_of_a_mapped_file_never_pass() {
        let (file, mut watch) = (tempfile::NamedTempFile::new().unwrap(), Watch::default());
        fs::write(&file, [1; 9]).unwrap();
        let bytes = mapping::map(file.path(), watch.faulted.clone()).unwrap();
        file.as_file().set_len(0).unwrap();
        watch.add(file.path().into());
        watch.check().unwrap();
        assert_eq!((*bytes).as_ref(), [0; 9]);
        assert!(watch.check().unwrap_err().problem.contains("could not read"));
    }
}
