//! `rollick generate`: one prompt to the terminal, or a file of prompts to a file of rollouts.

mod dataset;
mod encoder;
mod file_run;
mod input;
mod output;
mod resume;
mod row;
mod sampling;
mod syncer;

use std::path::PathBuf;
use std::time::Instant;

use crate::{EngineConfig, FinishReason, Request};
use anyhow::{Context, Result, bail, ensure};

use self::dataset::DatasetFlags;
use self::encoder::{Encoder, TemplateFlags};
use self::input::Shard;
use self::row::Content;
use self::sampling::SamplingFlags;
use crate::cli::adapters;
use crate::cli::console::{self, Progress, count};

const EXAMPLES: &str = r#"Examples:
  Four answers to one question:
    rollick generate HuggingFaceTB/SmolLM2-135M-Instruct --prompt 'Why is the sky blue?' -n 4
  Eight samples of each row, with token ids and logprobs:
    rollick generate MODEL --input prompts.jsonl --output rollouts.jsonl -n 8 --max-tokens 512
  The first 100 rows of a dataset whose prompts are in the column `question`:
    rollick generate MODEL --input train.parquet --prompt-key question --limit 100 --output r.jsonl
  The first of four shards, in a job that may be stopped and started again:
    rollick generate MODEL --input prompts.jsonl --output part0.jsonl --seed 1 --shard 0/4 --resume

A row of the input has one of these keys, or that of --prompt-key. Its other keys are kept as metadata.
  {"prompt": "What is 2 + 2?", "answer": 4}
  {"messages": [{"role": "user", "content": "What is 2 + 2?"}]}
  {"token_ids": [1, 4093, 198]}"#;

#[derive(clap::Args)]
#[command(after_help = EXAMPLES, allow_negative_numbers = true)]
#[command(group = clap::ArgGroup::new("source").args(["prompt", "input"]).required(true))]
pub struct Args {
    /// A model folder, or a Hugging Face owner/name
    model: String,
    /// One user message, whose samples are printed
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    #[arg(conflicts_with_all = ["output", "resume", "skip_bad_rows", "shard"])]
    prompt: Option<String>,
    /// Prompts in Parquet, JSON Lines, JSON, CSV or TSV; text may be gzipped, and `-` is stdin
    #[arg(long, value_name = "FILE", requires = "output")]
    input: Option<PathBuf>,
    #[command(flatten)]
    dataset: DatasetFlags,
    /// The rollout file to write, one line for each sample; it is never overwritten
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Finish the run in --output, or start it if there is no such file
    #[arg(long)]
    resume: bool,
    /// Report bad rows and go on without them
    #[arg(long)]
    skip_bad_rows: bool,
    /// Run every Nth row, starting at row I; both rows and shards count from 0
    #[arg(long, value_name = "I/N")]
    shard: Option<Shard>,
    /// Sample with the LoRA adapter that PEFT saved in this folder
    #[arg(long, value_name = "FOLDER")]
    adapter: Option<PathBuf>,
    #[command(flatten)]
    template: TemplateFlags,
    #[command(flatten)]
    sampling: SamplingFlags,
    #[command(flatten)]
    engine: EngineConfig,
}

pub fn run(args: Args) -> Result<u8> {
    match (&args.prompt, &args.input, &args.output) {
        (Some(prompt), ..) => print_samples(&args, prompt)?,
        (None, Some(input), Some(output)) => file_run::run(&args, input, output)?,
        _ => unreachable!("clap requires --prompt, or --input with --output"),
    }
    Ok(0)
}

fn print_samples(args: &Args, prompt: &str) -> Result<()> {
    if let Some(flag) = args.sampling.file_only_flag(&args.engine) {
        bail!("--prompt prints only text, so {flag} needs --input and --output");
    }
    ensure!(
        args.sampling.max_tokens != Some(0),
        "--max-tokens must be at least 1, unless a file run scores prompts with --prompt-logprobs"
    );
    let params = args.sampling.params(&args.engine)?;
    let folders = args.adapter.as_slice();
    let engine = crate::load(&args.model, &adapters::enable(folders, &args.engine)?)?;
    let adapter = adapters::load(&engine, folders)?.pop();
    sampling::check(&params, &engine)?;
    let mut encoder = Encoder::new(&engine, &args.template);
    let token_ids =
        encoder.encode(Content::Text(prompt.into()), None)?.map_err(anyhow::Error::msg)?;
    encoder.check_flags_were_used()?;
    encoder::token_limit(&engine, &params, &token_ids).map_err(anyhow::Error::msg)?;

    let seed = args.sampling.seed.unwrap_or_else(sampling::draw_seed);
    let started = Instant::now();
    let waiting = Progress::waiting("sampling");
    let output =
        engine.generate(Request { adapter, ..Request::new(token_ids, params.with_seed(seed)) })?;
    let elapsed = started.elapsed();
    drop(waiting);

    let mut total = 0;
    for (index, completion) in output.completions.iter().enumerate() {
        let text = output.text(completion)?.context("the model has no tokenizer")?;
        let tokens = completion.tokens.len() as u64;
        total += tokens;
        let cut = completion.finish_reason == FinishReason::Length;
        console::print(format_args!(
            "--- sample {index} (seed {}, {}{})\n{text}\n",
            completion.seed,
            count(tokens, "token"),
            if cut { ", cut at the limit" } else { "" },
        ))?;
    }
    tracing::info!("{} on {}", console::rate(total, elapsed), engine.info().device);
    Ok(())
}
