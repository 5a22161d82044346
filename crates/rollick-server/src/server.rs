//! Listening, and shutting down.

use std::io;
use std::net::ToSocketAddrs;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::serve::ListenerExt;
use rollick_engine::Engine;
use tokio::net::{TcpListener, TcpSocket};
use tokio::runtime::{Builder, Runtime};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};

use crate::app::App;
use crate::{ServerConfig, routes, stats_log};

/// A trainer opens thousands of connections at once.
const BACKLOG: u32 = 16_384;
/// Threads that parse, tokenize and write replies. The bound keeps large bodies from piling up.
const MAX_BLOCKING_THREADS: usize = 8;
/// How long aborted requests have to send their replies.
const LAST_REPLIES: Duration = Duration::from_secs(5);

/// A bound port, waiting for its engine.
pub struct Server {
    listener: TcpListener,
    runtime: Runtime,
    config: ServerConfig,
}

impl Server {
    pub fn bind(config: ServerConfig) -> io::Result<Self> {
        // Each connection takes a file, and the usual soft limit is 1,024.
        if let Err(error) = rlimit::increase_nofile_limit(u64::MAX) {
            tracing::warn!(
                "cannot raise the limit on open files, which bounds connections: {error}"
            );
        }
        let runtime = Builder::new_multi_thread()
            .max_blocking_threads(MAX_BLOCKING_THREADS)
            .enable_all()
            .build()?;
        let addresses = (config.host.as_str(), config.port).to_socket_addrs()?;
        let address = addresses
            .min_by_key(|address| address.is_ipv6())
            .ok_or(io::ErrorKind::AddrNotAvailable)?;
        let socket = if address.is_ipv4() { TcpSocket::new_v4()? } else { TcpSocket::new_v6()? };
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        let listener = runtime.block_on(async { socket.listen(BACKLOG) })?;
        Ok(Self { listener, runtime, config })
    }

    /// Serves until SIGTERM or Ctrl-C, then lets requests finish. A second signal aborts them.
    pub fn run(self, engine: Engine) -> io::Result<()> {
        let app = Arc::new(App::new(engine, self.config));
        let result = self.runtime.block_on(serve(self.listener, app));
        // Dropping it would wait for bodies that are still being tokenized.
        self.runtime.shutdown_background();
        result
    }
}

async fn serve(listener: TcpListener, app: Arc<App>) -> io::Result<()> {
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut signalled =
        async || tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} };
    let (name, device) = (app.model_name.escape_debug(), &app.engine.info().device);
    tracing::info!("{name} on {device}, listening on http://{}", listener.local_addr()?);
    tokio::spawn(stats_log::run(app.clone()));

    let (close, closed) = oneshot::channel::<()>();
    // A chunk is small, and must not wait for the next.
    let listener = listener.tap_io(|stream| _ = stream.set_nodelay(true));
    let server = axum::serve(listener, routes::router(app.clone()))
        .with_graceful_shutdown(async { _ = closed.await });
    let mut server = pin!(server.into_future());
    tokio::select! {
        result = &mut server => return result,
        () = signalled() => drop(close),
    }

    let seconds = app.config.shutdown_timeout;
    tracing::info!("shutting down; {} requests have {seconds} s to finish", app.queue.jobs());
    tokio::select! {
        result = &mut server => return result,
        () = sleep(Duration::from_secs(seconds.into())) => {}
        () = signalled() => {}
    }
    tracing::warn!("aborting {} requests", app.queue.jobs());
    app.queue.abort_all();
    // A client that does not read cannot keep the process alive.
    timeout(LAST_REPLIES, server).await.unwrap_or(Ok(()))
}
