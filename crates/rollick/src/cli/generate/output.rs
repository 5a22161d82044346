//! The rollout file of a run: never overwritten, held by one run at a time, unbuffered, and synced.

use std::fs::{File, TryLockError};
use std::io::{BufReader, ErrorKind, Seek, Write};
use std::iter;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::syncer::Syncer;
use crate::cli::folder_of;
use crate::cli::lines::{RawLine, read_line};
use crate::cli::rollout::MAX_LINE_BYTES;
use crate::cli::rollout::exchange::promises_another_format;

pub struct OutputFile {
    pub path: PathBuf,
    file: File,
    syncer: Syncer,
}

impl OutputFile {
    /// The file that `--resume` is to finish, if there is one. It changes and creates nothing.
    pub fn existing(path: &Path, resume: bool) -> Result<Option<Self>> {
        let name = path.display();
        ensure!(path != "-", "--output must be a file, so that the run can be resumed");
        match path.metadata() {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                ensure!(
                    !promises_another_format(path),
                    "--output is plain JSON Lines, so that a run can be resumed, and {name} would \
                     not be what its name says; end it in .jsonl, and for Parquet run `rollick \
                     export` afterwards"
                );
                return Ok(None);
            }
            found => {
                let found = found.with_context(|| format!("cannot open {name}"))?;
                ensure!(found.is_file(), "--output must be a file, and {name} is not one");
            }
        }
        ensure!(
            resume,
            "{name} exists and is never overwritten; pass --resume to finish its run, or choose \
             another --output"
        );
        let file = File::options().read(true).append(true).open(path);
        Self::lock(path, file.with_context(|| format!("cannot open {name}"))?).map(Some)
    }

    pub fn create(path: &Path) -> Result<Self> {
        let file = File::options().append(true).create_new(true).open(path);
        let file = file.with_context(|| format!("cannot create {}", path.display()))?;
        // The name must outlast a power cut too. Not every file system can sync a folder.
        _ = File::open(folder_of(path)?).and_then(|folder| folder.sync_all());
        Self::lock(path, file)
    }

    fn lock(path: &Path, file: File) -> Result<Self> {
        let name = path.display();
        match file.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => bail!("another run is writing {name}"),
            // Some cluster file systems have no locks, and a run must still work there.
            Err(TryLockError::Error(error)) => {
                tracing::warn!("cannot lock {name} ({error}), so let no other run write it");
            }
        }
        let syncer = file.try_clone().and_then(Syncer::start);
        let syncer = syncer.with_context(|| format!("cannot open {name}"))?;
        Ok(Self { path: path.into(), file, syncer })
    }

    /// A nameless file beside `path`. The system's temporary folder may be in memory.
    pub fn scratch_file(path: &Path) -> Result<File> {
        let dir = folder_of(path)?;
        tempfile::tempfile_in(dir).with_context(|| format!("cannot write in {}", dir.display()))
    }

    /// The lines so far, from the first. Each has its newline, unless it was cut.
    pub fn lines(&self) -> Result<impl Iterator<Item = Result<Vec<u8>>>> {
        let failed = || format!("cannot read {}", self.path.display());
        (&self.file).rewind().with_context(failed)?;
        let mut reader = BufReader::new(&self.file);
        let mut read = move || match read_line(&mut reader, MAX_LINE_BYTES)? {
            RawLine::Bytes(line) => Ok(Some(line)),
            RawLine::End => Ok(None),
            RawLine::TooLong => bail!(
                "a line is over the limit of {} MiB, so it is not a rollout",
                MAX_LINE_BYTES >> 20
            ),
        };
        Ok(iter::from_fn(move || read().with_context(failed).transpose()))
    }

    /// Drops an unfinished line.
    pub fn truncate(&self, len: u64) -> Result<()> {
        self.file.set_len(len).with_context(|| self.write_failed())
    }

    /// One write, so that a kill loses no line that is finished.
    pub fn append(&mut self, line: &[u8]) -> Result<()> {
        self.file
            .write_all(line)
            .and_then(|()| self.syncer.wrote())
            .with_context(|| self.write_failed())
    }

    /// A network file system may report a full disk only now.
    pub fn close(self) -> Result<()> {
        let failed = self.write_failed();
        self.syncer.finish().and_then(|()| self.file.sync_all()).context(failed)
    }

    fn write_failed(&self) -> String {
        format!("cannot write {} (--resume goes on from its last whole line)", self.path.display())
    }
}
