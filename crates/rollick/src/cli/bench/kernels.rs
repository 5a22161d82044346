//! `rollick kernels`, which is hidden: the GPU bundle compiles and times the kernels with it.

use anyhow::{anyhow, bail};
use rollick_cuda::probe::{TimedStep, nvrtc_version};
use rollick_cuda::{Cuda, Target, ThreadOrder};
use rollick_model::Model;
use serde_json::json;

use crate::Device;
use crate::cli::console;

#[derive(clap::Args)]
pub struct Args {
    /// A model's folder. Without one, the kernels are only compiled and cached
    #[arg(requires = "step")]
    model: Option<String>,
    /// As in {"prompts": 8, "prompt_tokens": 256, "n": 8, "prefill": false}
    #[arg(long, value_name = "JSON", requires = "model", value_parser = parse_step)]
    step: Vec<TimedStep>,
    /// cuda or cuda:N
    #[arg(long, default_value = "cuda")]
    device: Device,
}

fn parse_step(text: &str) -> serde_json::Result<TimedStep> {
    serde_json::from_str(text)
}

/// Prints a line of JSON about the device, and one for each step.
pub fn run(args: Args) -> anyhow::Result<u8> {
    let cuda = Cuda::open(match args.device {
        Device::Cuda(ordinal) => Target::Device(ordinal),
        Device::CudaEmulator { reverse: false } => Target::Emulator(ThreadOrder::Forward),
        Device::CudaEmulator { reverse: true } => Target::Emulator(ThreadOrder::Reverse),
        _ => bail!("only a GPU has kernels; use --device cuda"),
    })?;
    console::print(json!({"device": cuda.device_name(), "nvrtc": nvrtc_version()}))?;
    let Some(model) = args.model else { return Ok(0) };
    let Model { schema, weights } = Model::open(&crate::model_dir(&model)?)?;
    let times = cuda.time_kernels(&schema.config, &schema.decoder(&weights), &args.step);
    for (step, kernels) in args.step.iter().zip(times.map_err(|error| anyhow!(error))?) {
        console::print(json!({"step": step, "kernels": kernels}))?;
    }
    Ok(0)
}
