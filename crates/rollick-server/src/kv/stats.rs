//! What the metrics and the log say of transfers.

use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;

use crate::metrics::histogram;

pub(crate) struct TransferStats {
    seconds: Histogram,
    bytes: Counter,
    pub(super) failures: Counter,
    expiries: Counter,
    window: Mutex<Window>,
}

/// Since the last line of the log.
#[derive(Default)]
struct Window {
    seconds: Vec<f64>,
    bytes: usize,
    expiries: usize,
}

impl TransferStats {
    pub(super) fn new() -> Self {
        let (bytes, failures, expiries, window) = Default::default();
        Self { seconds: histogram(-4..=1), bytes, failures, expiries, window }
    }

    pub(super) fn transferred(&self, bytes: usize, time: Duration) {
        self.seconds.observe(time.as_secs_f64());
        self.bytes.inc_by(bytes as u64);
        let mut window = self.window();
        window.seconds.push(time.as_secs_f64());
        window.bytes += bytes;
    }

    pub(super) fn lease_expired(&self) {
        self.expiries.inc();
        self.window().expiries += 1;
    }

    pub fn register(&self, registry: &mut Registry) {
        let help = "From the order to read a prompt's KV to its last byte";
        registry.register("rollick:kv_transfer_seconds", help, self.seconds.clone());
        for (name, help, counter) in [
            ("rollick:kv_transfer_bytes", "KV that came from prefillers", &self.bytes),
            ("rollick:kv_transfer_failures", "Prompts whose KV did not come", &self.failures),
            ("rollick:kv_leases_expired", "Leases that no decoder read in time", &self.expiries),
        ] {
            registry.register(name, help, counter.clone());
        }
    }

    /// Logs what has happened since the last call.
    pub fn log(&self) {
        let Window { mut seconds, bytes, expiries } = std::mem::take(&mut *self.window());
        if expiries > 0 {
            tracing::warn!("{expiries} KV leases expired unread; see --kv-lease-seconds");
        }
        if seconds.is_empty() {
            return;
        }
        seconds.sort_by(f64::total_cmp);
        let (count, total, megabytes) =
            (seconds.len(), seconds.iter().sum::<f64>(), bytes as f64 / 1e6);
        tracing::info!(
            "KV transfers {count}, mean {:.2} ms, P90 {:.2} ms, {:.2} MB each, {:.0} MB/s",
            1e3 * total / count as f64,
            1e3 * seconds[(9 * count).div_ceil(10) - 1],
            megabytes / count as f64,
            megabytes / total,
        );
    }

    fn window(&self) -> MutexGuard<'_, Window> {
        self.window.lock().expect("no holder panics")
    }
}
