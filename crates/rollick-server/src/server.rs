//! Listening, and shutting down.

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::pin::pin;
use std::sync::Arc;

use axum::serve::ListenerExt;
use rollick_engine::Engine;
use tokio::net::{TcpListener, TcpSocket};
use tokio::runtime::{Builder, Runtime};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;

use crate::app::{App, MAX_BLOCKING_THREADS};
use crate::collective::Host;
use crate::kv::{self, Transport};
use crate::{ServerConfig, routes, shutdown, stats_log};

/// A trainer opens thousands of connections at once.
const BACKLOG: u32 = 16_384;

/// Bound ports, waiting for their engine.
pub struct Server {
    listener: TcpListener,
    kv_listener: Option<TcpListener>,
    runtime: Runtime,
    config: ServerConfig,
    host: Option<Host>,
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
        let bind = |port| {
            let cannot = |error| format!("cannot listen on {}:{port}: {error}", config.host);
            runtime
                .block_on(listen(&config.host, port))
                .map_err(|error| io::Error::other(cannot(error)))
        };
        let (listener, kv_listener) = (bind(config.port)?, config.kv.port.map(bind).transpose()?);
        let everywhere = listener.local_addr()?.ip().is_unspecified();
        if everywhere && kv_listener.is_some() && config.kv.host.is_none() {
            return Err(io::Error::other(format!(
                "no decoder can dial {}; give this machine's address as --kv-host",
                config.host
            )));
        }
        Ok(Self { listener, kv_listener, runtime, config, host: None })
    }

    /// Lets trainers send weights over torch.distributed, which `host` receives.
    pub fn set_host(&mut self, host: Host) {
        self.host = Some(host);
    }

    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        self.listener.local_addr()
    }

    /// Serves until SIGTERM or Ctrl-C, then lets requests finish. A second signal aborts them.
    pub fn run(self, engine: Engine) -> io::Result<()> {
        let mut transport = None;
        if let Some(listener) = self.kv_listener {
            let ServerConfig { host, kv, .. } = self.config.clone();
            let (host, port) = (kv.host.clone().unwrap_or(host), listener.local_addr()?.port());
            tracing::info!("KV transfers are at {}, port {port}", host.escape_debug());
            let shared = Transport::new(kv, (host, port), engine.info().numerics.clone());
            self.runtime.spawn(kv::listen(listener, shared.clone()));
            transport = Some(shared);
        }
        let app = Arc::new(App::new(engine, self.config, transport));
        if let Some(host) = self.host {
            app.controls.groups.set_host(host);
        }
        let result = self.runtime.block_on(serve(self.listener, app));
        // Dropping it would wait for bodies that are still being tokenized.
        self.runtime.shutdown_background();
        result
    }
}

async fn listen(host: &str, port: u16) -> io::Result<TcpListener> {
    let address = (host, port).to_socket_addrs()?.min_by_key(SocketAddr::is_ipv6);
    let address = address.ok_or(io::ErrorKind::AddrNotAvailable)?;
    let socket = if address.is_ipv4() { TcpSocket::new_v4()? } else { TcpSocket::new_v6()? };
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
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

    app.controls.groups.close();
    shutdown::drain(&app, server, signalled()).await
}
