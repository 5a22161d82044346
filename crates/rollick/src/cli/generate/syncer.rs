//! Puts a growing file on the disk every few seconds, so that a power cut loses no more.

use std::fs::File;
use std::io;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread;
use std::time::Duration;

const INTERVAL: Duration = Duration::from_secs(2);

/// It has a thread, so that sampling never waits for the disk, and a line never waits for the next.
pub struct Syncer {
    written: SyncSender<()>,
    /// The system reports a failed write only once, so the thread must pass it on.
    outcome: Receiver<io::Result<()>>,
    /// Dropped to end the thread's pause.
    awake: SyncSender<()>,
}

impl Syncer {
    pub fn start(file: File) -> io::Result<Self> {
        let (written, writes) = mpsc::sync_channel(1);
        let (awake, pause) = mpsc::sync_channel(0);
        let (report, outcome) = mpsc::channel();
        thread::Builder::new().name("rollick-sync".into()).spawn(move || {
            let synced = writes.iter().try_for_each(|()| {
                _ = pause.recv_timeout(INTERVAL);
                file.sync_data()
            });
            drop(file);
            _ = report.send(synced);
        })?;
        Ok(Self { written, outcome, awake })
    }

    /// Call it after each write. An error is that of an earlier one.
    pub fn wrote(&self) -> io::Result<()> {
        _ = self.written.try_send(());
        self.outcome.try_recv().unwrap_or(Ok(()))
    }

    /// Returns when every write is on the disk.
    pub fn finish(self) -> io::Result<()> {
        drop((self.written, self.awake));
        self.outcome.recv().map_err(io::Error::other)?
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    /// Linux refuses to sync this file, which shows each attempt.
    fn syncer() -> Syncer {
        Syncer::start(File::create("/dev/null").unwrap()).unwrap()
    }

    #[test]
    fn a_write_is_synced_though_nothing_follows_it() {
        let syncer = syncer();
        syncer.wrote().unwrap();
        assert!(syncer.outcome.recv_timeout(Duration::from_secs(300)).unwrap().is_err());
    }

    #[test]
    fn a_failed_sync_is_reported_by_a_later_write_or_at_the_end() {
        let (early, late) = (syncer(), syncer());
        early.wrote().unwrap();
        assert!(early.finish().is_err());
        assert!((0..30_000).any(|_| {
            thread::sleep(Duration::from_millis(10));
            late.wrote().is_err()
        }));
    }
}
