//! Brings files into the cache. A blob gets its name only when its checksum is right.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::Path;
use std::sync::Mutex;
use std::thread;

use ring::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};

use crate::Error;
use crate::cache::{self, Cache};
use crate::client::{ATTEMPTS, Client, retry};
use crate::listing::{Entry, Listing};

/// Files at a time, as in Python.
const WORKERS: usize = 8;

/// How often a file is downloaded while its checksum is wrong.
const COPIES: usize = 3;

const BUFFER_BYTES: usize = 1 << 20;

/// Adds the files `names` to the snapshot of `commit`.
pub fn all(
    client: &Client,
    cache: &Cache,
    commit: &str,
    listing: &Listing,
    names: &[&str],
) -> Result<(), Error> {
    let new =
        names.iter().map(|&name| &listing[name]).filter(|new| !cache.blob(new.etag()).exists());
    let bytes = new.fold(0, |sum, entry| entry.size.saturating_add(sum));
    if bytes > 0 {
        tracing::info!("downloading {} ({} MB)", client.model, bytes.div_ceil(1_000_000));
    }
    let queue = Mutex::new(names.to_vec());
    let queue = || queue.lock().expect("no holder panics");
    let work = || loop {
        let Some(name) = queue().pop() else { return Ok(()) };
        let download = Download { client, commit, name, entry: &listing[name] };
        download.add_to(cache).inspect_err(|_| queue().clear())?;
    };
    thread::scope(|scope| {
        let workers: Vec<_> = names.iter().take(WORKERS).map(|_| scope.spawn(work)).collect();
        workers.into_iter().try_for_each(|worker| worker.join().expect("no worker panics"))
    })
}

struct Download<'a> {
    client: &'a Client<'a>,
    commit: &'a str,
    name: &'a str,
    entry: &'a Entry,
}

impl Download<'_> {
    fn add_to(&self, cache: &Cache) -> Result<(), Error> {
        let Self { commit, name, .. } = *self;
        let etag = self.entry.etag();
        let (lock_file, blob) = (cache.lock_file(etag), cache.blob(etag));
        let on_wait = || tracing::info!("waiting for another download of {name}");
        let _lock = cache::lock(&lock_file, on_wait).map_err(Error::writing(&lock_file))?;
        let link = cache.snapshot(commit).join(name);
        if link.is_file() {
            return Ok(());
        }
        if !blob.exists() {
            self.write_blob(&blob).map_err(|error| match error {
                Error::Outage(cause) => Error::Outage(format!("{name}: {cause}")),
                error => error,
            })?;
        }
        cache.link(commit, name, etag).map_err(Error::writing(&link))
    }

    /// Goes on from whatever an earlier process left.
    fn write_blob(&self, blob: &Path) -> Result<(), Error> {
        let partial = blob.with_extension("incomplete");
        let failed = Error::writing(&partial);
        let length = |file: &File| file.metadata().map(|found| found.len()).map_err(&failed);
        for _ in 0..COPIES {
            let mut file = cache::open_to_write(&partial).map_err(&failed)?;
            while let done = length(&file)?
                && done < self.entry.size
            {
                retry(ATTEMPTS, || match self.append(&mut file, done, &failed) {
                    // A connection that broke after it brought something is no failure.
                    Err(Error::Outage(_)) if length(&file)? > done => Ok(()),
                    outcome => outcome,
                })?;
            }
            if checksum(&mut file, self.entry).map_err(&failed)? == self.entry.etag() {
                file.sync_all().map_err(&failed)?;
                return match fs::rename(&partial, blob) {
                    // Where locks do not reach across machines, another may have named it first.
                    Err(_) if blob.exists() => Ok(()),
                    outcome => outcome.map_err(&failed),
                };
            }
            fs::remove_file(&partial).map_err(&failed)?;
        }
        Err(Error::outage("what arrived does not have the Hub's checksum"))
    }

    /// Writes what one request brings, from byte `done` on.
    fn append(
        &self,
        file: &mut File,
        done: u64,
        failed: impl Fn(io::Error) -> Error,
    ) -> Result<(), Error> {
        let (start, body) = self.client.file(self.commit, self.name, done)?;
        file.seek(SeekFrom::Start(start)).map_err(&failed)?;
        let (mut body, mut buffer) = (body.take(self.entry.size - start), vec![0; BUFFER_BYTES]);
        // Not `io::copy`, whose error does not say whether the network or the disk failed.
        while body.limit() > 0 {
            match body.read(&mut buffer).map_err(Error::outage)? {
                0 => return Err(Error::outage("the reply ended early")),
                len => file.write_all(&buffer[..len]).map_err(&failed)?,
            }
        }
        Ok(())
    }
}

/// Of the kind that is the entry's etag.
fn checksum(file: &mut File, entry: &Entry) -> io::Result<String> {
    let mut hash = Context::new(&SHA256);
    if entry.lfs_sha256.is_none() {
        hash = Context::new(&SHA1_FOR_LEGACY_USE_ONLY);
        hash.update(format!("blob {}\0", entry.size).as_bytes());
    }
    file.rewind()?;
    let mut buffer = vec![0; BUFFER_BYTES];
    while let len @ 1.. = file.read(&mut buffer)? {
        hash.update(&buffer[..len]);
    }
    Ok(hash.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect())
}
