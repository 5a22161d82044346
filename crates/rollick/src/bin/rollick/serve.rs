//! `rollick serve`

use std::net::TcpListener;
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::Context;
use rollick::EngineConfig;

#[derive(clap::Args)]
pub struct Args {
    /// A model's folder, or its name on the Hugging Face Hub
    model: String,
    /// The address to listen on
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// The port to listen on; 0 takes any free one
    #[arg(long, default_value_t = 8000)]
    port: u16,
    #[command(flatten)]
    engine: EngineConfig,
}

pub fn run(Args { model, host, port, engine }: Args) -> anyhow::Result<ExitCode> {
    // Before the model, so that a port in use is reported at once.
    let listener = TcpListener::bind((host.as_str(), port))
        .with_context(|| format!("cannot listen on {host}:{port}"))?;
    listener.set_nonblocking(true)?;
    let engine = Arc::new(rollick::load(&model, &engine)?);
    tracing::info!(
        "{model} on {}, listening on http://{}",
        engine.info().device,
        listener.local_addr()?
    );
    tokio::runtime::Runtime::new()?.block_on(async {
        axum::serve(tokio::net::TcpListener::from_std(listener)?, rollick_server::router(engine))
            .await
    })?;
    Ok(ExitCode::SUCCESS)
}
