//! What happens between SIGTERM and the exit.

use std::io;
use std::pin::pin;
use std::time::Duration;

use tokio::time::{sleep, timeout};

use crate::app::App;

/// How long aborted requests have to send their replies.
const LAST_REPLIES: Duration = Duration::from_secs(5);
const POLL: Duration = Duration::from_millis(20);

/// `server` takes no more connections, and ends with its last one. `hurry` cuts the wait short.
pub(crate) async fn drain(
    app: &App,
    server: impl Future<Output = io::Result<()>>,
    hurry: impl Future<Output = ()>,
) -> io::Result<()> {
    let seconds = app.config.shutdown_timeout;
    tracing::info!("shutting down; {} requests have {seconds} s to finish", app.queue.jobs());
    let mut server = pin!(server);
    let mut deadline = pin!(timeout(Duration::from_secs(seconds.into()), hurry));
    tokio::select! {
        result = &mut server => {
            tokio::select! { () = leases_ended(app) => {}, _ = deadline => {} }
            return result;
        }
        () = abort_while_halted(app) => {}
        _ = &mut deadline => {}
    }
    tracing::warn!("aborting {} requests", app.queue.jobs());
    app.queue.abort_all();
    // A client that does not read cannot keep the process alive.
    timeout(LAST_REPLIES, server).await.unwrap_or(Ok(()))
}

/// No resume can come any more, so what a pause or a sleep keeps would never finish.
async fn abort_while_halted(app: &App) {
    loop {
        if app.engine.status().halted {
            app.queue.abort_all();
        }
        sleep(POLL).await;
    }
}

/// Decoders hold tickets for them.
async fn leases_ended(app: &App) {
    while app.transport.as_ref().is_some_and(|transport| transport.leases.any_open()) {
        sleep(POLL).await;
    }
}
