//! `rollick serve`

use std::sync::mpsc::Sender;

use crate::cli::adapters::ServeFlags;
use crate::{Device, EngineConfig};
use rollick_server::collective::{Host, Job};
use rollick_server::{Server, ServerConfig};

const EXAMPLES: &str = "\
Examples:
  rollick serve HuggingFaceTB/SmolLM2-135M-Instruct --port 8000
  For prime-rl, and for a trainer of your own that sends weights:
    rollick serve MODEL --trainer prime-rl
    rollick serve MODEL --enable-rl-control --logprobs-mode scaled
  As a prefiller or a decoder:
    rollick serve MODEL --port 8100 --kv-port 0";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// A model's folder, or its name on the Hugging Face Hub
    model: String,
    /// The label that replies give the loaded weights (default: "default")
    #[arg(long, value_name = "LABEL")]
    weight_version: Option<String>,
    #[command(flatten)]
    server: ServerConfig,
    #[command(flatten)]
    adapters: ServeFlags,
    #[command(flatten)]
    engine: EngineConfig,
}

pub fn run(args: Args, jobs: Option<Sender<Job>>) -> anyhow::Result<u8> {
    let Args { model, weight_version, server, adapters, engine } = args;
    let name = server.served_model_name.clone().unwrap_or(model.clone());
    // Before the model, so that a port in use is reported at once.
    let mut server = Server::bind(server)?;
    if let Some(jobs) = jobs {
        let gpu = if let Device::Cuda(ordinal) = engine.device { ordinal } else { 0 };
        server.set_host(Host { jobs, gpu });
    }
    server.run(adapters.start(&model, &name, EngineConfig { weight_version, ..engine })?)?;
    Ok(0)
}
