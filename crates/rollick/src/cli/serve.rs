//! `rollick serve`

use crate::EngineConfig;
use anyhow::Context;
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

pub fn run(Args { model, server, engine }: Args) -> anyhow::Result<u8> {
    let address = format!("{}:{}", server.host, server.port);
    // Before the model, so that a port in use is reported at once.
    let server = Server::bind(server).with_context(|| format!("cannot listen on {address}"))?;
    server.run(crate::load(&model, &engine)?)?;
    Ok(0)
}
