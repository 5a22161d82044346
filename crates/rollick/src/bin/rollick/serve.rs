//! `rollick serve`

use std::process::ExitCode;

use anyhow::Context;
use rollick::EngineConfig;
use rollick_server::{Server, ServerConfig};

#[derive(clap::Args)]
pub struct Args {
    /// A model's folder, or its name on the Hugging Face Hub
    model: String,
    #[command(flatten)]
    server: ServerConfig,
    #[command(flatten)]
    engine: EngineConfig,
}

pub fn run(Args { model, server, engine }: Args) -> anyhow::Result<ExitCode> {
    let address = format!("{}:{}", server.host, server.port);
    // Before the model, so that a port in use is reported at once.
    let server = Server::bind(server).with_context(|| format!("cannot listen on {address}"))?;
    server.run(rollick::load(&model, &engine)?)?;
    Ok(ExitCode::SUCCESS)
}
