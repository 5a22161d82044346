//! `rollick bench`

pub mod kernels;
mod tail;
mod workload;

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Instant;

use crate::backend::Backend;
use crate::{Adapter, Engine, EngineConfig, Request};
use anyhow::{Context, ensure};
use clap::ValueEnum;
use rollick_core::Ceilings;
use rollick_model::Model;
use serde::Serialize;

use self::workload::{Costs, Shape, Workload};
use crate::cli::{adapters, console};

const EXAMPLES: &str = "\
Examples:
  rollick bench HuggingFaceTB/SmolLM2-135M-Instruct --runs 3
  rollick bench MODEL --workload grpo,single --json";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// A model's folder, or its name on the Hugging Face Hub
    model: String,
    /// The workloads to run (default: grpo, ragged, single and prefill)
    #[arg(long, value_delimiter = ',')]
    workload: Vec<Workload>,
    /// Runs of each workload; the median counts
    #[arg(long, value_name = "N", default_value = "1")]
    runs: NonZeroUsize,
    /// Sample with the LoRA adapter that PEFT saved in this folder; the limit leaves it out
    #[arg(long, value_name = "FOLDER")]
    adapter: Option<PathBuf>,
    /// Print JSON in place of a table
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    engine: EngineConfig,
}

#[derive(Serialize)]
struct Report {
    device: String,
    gflops: f64,
    gigabytes_per_second: f64,
    workloads: Vec<Row>,
}

/// Rates are in counted tokens a second.
#[derive(Serialize)]
struct Row {
    workload: Workload,
    rate: f64,
    slowest: f64,
    fastest: f64,
    limit: f64,
    share: f64,
}

pub fn run(args: Args) -> anyhow::Result<u8> {
    let workloads = if args.workload.is_empty() { &Workload::USUAL[..] } else { &args.workload };
    let config = adapters::enable(args.adapter.as_slice(), &args.engine)?;
    let model = Model::open(&crate::hub::locate(&args.model, &config)?)?;
    let backend = Backend::open(&args.engine, &model.schema.config)?;
    let costs = Costs::new(model, backend.is_gpu());
    let before = backend.measure_ceilings(&args.engine)?;

    let engine = crate::load(&args.model, &config)?;
    let adapter = adapters::load(&engine, args.adapter.as_slice())?.pop();
    let device = engine.info().device.clone();
    time(&engine, &adapter, &[Shape { prompt: 8, n: 2, new: 4 }])?;
    let mut times = vec![Vec::new(); workloads.len()];
    for _ in 0..args.runs.get() {
        for (workload, times) in workloads.iter().zip(&mut times) {
            let seconds = match workload {
                Workload::Tail => tail::rate(&engine, &adapter)
                    .map(|rate| workload.counted_tokens() as f64 / rate),
                _ => time(&engine, &adapter, &workload.shapes()),
            };
            times.push(seconds.with_context(|| format!("workload {}", name(*workload)))?);
        }
    }
    drop(engine);

    // A busy neighbour can only lower a ceiling, so the higher reading is the truer one.
    let after = Backend::open(&args.engine, &costs.config)?.measure_ceilings(&args.engine)?;
    let ceilings = Ceilings {
        flops: before.flops.max(after.flops),
        bandwidth: before.bandwidth.max(after.bandwidth),
    };
    let row = |(&workload, mut times): (&Workload, Vec<f64>)| {
        times.sort_by(f64::total_cmp);
        let per_second = |seconds: f64| workload.counted_tokens() as f64 / seconds;
        let rate = per_second(times[times.len() / 2]);
        let limit = per_second(workload.least_seconds(&costs, ceilings));
        let (slowest, fastest) = (per_second(times[times.len() - 1]), per_second(times[0]));
        Row { workload, rate, slowest, fastest, limit, share: rate / limit }
    };
    let report = Report {
        device,
        gflops: ceilings.flops / 1e9,
        gigabytes_per_second: ceilings.bandwidth / 1e9,
        workloads: workloads.iter().zip(times).map(row).collect(),
    };
    let text = if args.json { serde_json::to_string(&report)? } else { report.table() };
    console::print(&text)?;
    Ok(0)
}

/// Seconds from the first request to the last token.
fn time(engine: &Engine, adapter: &Option<Adapter>, shapes: &[Shape]) -> anyhow::Result<f64> {
    let limits = &engine.info().limits;
    let request =
        |shape: &Shape| Request { adapter: adapter.clone(), ..shape.request(limits.vocab_size) };
    let requests: Vec<_> = shapes.iter().map(request).collect();
    engine.reset_prefix_cache()?;
    let start = Instant::now();
    let pending: Result<Vec<_>, _> =
        requests.into_iter().map(|request| engine.submit(request)).collect();
    for (pending, shape) in pending?.into_iter().zip(shapes) {
        let made: usize =
            pending.wait()?.completions.iter().map(|sample| sample.tokens.len()).sum();
        let (asked, context) = (shape.n * shape.new, limits.max_model_len);
        ensure!(made == asked, "a request made {made} of {asked} tokens in a context of {context}");
    }
    Ok(start.elapsed().as_secs_f64())
}

fn name(workload: Workload) -> String {
    workload.to_possible_value().expect("none is hidden").get_name().into()
}

impl Report {
    fn table(&self) -> String {
        let Self { device, gflops, gigabytes_per_second, workloads } = self;
        let mut lines = vec![
            format!("{device}: {gflops:.0} GFLOP/s, {gigabytes_per_second:.1} GB/s\n"),
            format!(
                "{:<12}{:>10}{:>20}{:>10}{:>8}",
                "workload", "tokens/s", "range", "limit", "share"
            ),
        ];
        lines.extend(workloads.iter().map(
            |&Row { workload, rate, slowest, fastest, limit, share }| {
                let range = format!("{slowest:.1} to {fastest:.1}");
                format!(
                    "{:<12}{rate:>10.1}{range:>20}{limit:>10.1}{:>7.0}%",
                    name(workload),
                    100.0 * share
                )
            },
        ));
        lines.join("\n")
    }
}
