//! Keeps `tracing` events until Python takes them.

use std::fmt::{Debug, Write};
use std::mem;
use std::sync::Mutex;

use pyo3::prelude::*;
use tracing::field::Field;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::{Context, Layer};
use tracing_subscriber::prelude::*;

static RECORDS: Mutex<Vec<(u8, String)>> = Mutex::new(Vec::new());

struct Keeper;

impl<S: Subscriber> Layer<S> for Keeper {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let mut text = String::new();
        event.record(&mut |field: &Field, value: &dyn Debug| {
            _ = match field.name() {
                "message" => write!(text, "{value:?}"),
                name => write!(text, " {name}={value:?}"),
            };
        });
        let level = match *event.metadata().level() {
            Level::ERROR => 40,
            Level::WARN => 30,
            _ => 20,
        };
        RECORDS.lock().expect("no holder panics").push((level, text));
    }
}

/// Not done on import, because the command line installs a subscriber of its own.
pub fn install() {
    let ours = Targets::new().with_target("rollick", Level::INFO);
    // It fails only if an earlier engine has installed it.
    _ = tracing_subscriber::registry().with(Keeper).with(ours).try_init();
}

/// The records since the last call, with the levels of Python's `logging`.
#[pyfunction]
pub fn take_log() -> Vec<(u8, String)> {
    // After a fork, the lock's holder may be gone. Otherwise the next call gets these.
    RECORDS.try_lock().map(|mut records| mem::take(&mut *records)).unwrap_or_default()
}
