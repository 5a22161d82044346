//! A run from a prompt file to a rollout file.

use std::ops::Range;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use crate::{Adapter, Engine, EngineInfo, Request, SamplingParams, derive_seed};
use anyhow::{Context, Result};

use super::dataset::Dataset;
use super::input::{Input, Prompt};
use super::output::OutputFile;
use super::{Args, resume, sampling};
use crate::cli::console::{self, Progress, count};
use crate::cli::rollout::{self, Origin, Params, Rollout, Run, Sample, VERSION};
use crate::cli::summary::Summary;
use crate::cli::{adapters, window};

/// Everything that decides the bytes of the rollout file.
pub struct Plan<'a> {
    pub input: &'a Input,
    pub params: &'a Params,
    pub engine: &'a EngineInfo,
    pub adapter: Option<Adapter>,
    pub model: String,
    pub commit: Option<String>,
    pub seed: u64,
    pub shard: Option<String>,
}

/// Consecutive samples of one prompt.
pub type Group = (Rc<Prompt>, Range<u32>);

pub fn run(args: &Args, input: &Path, path: &Path) -> Result<()> {
    // What can fail without the model fails before the wait for it.
    let mut params = args.sampling.params(&args.engine)?;
    let mut config = adapters::enable(args.adapter.as_slice(), &args.engine)?;
    let dataset = Dataset::open(input, &args.dataset)?;
    let existing = OutputFile::existing(path, args.resume)?;
    let earlier = existing.as_ref().map(resume::earlier_run).transpose()?.unwrap_or_default();
    params.has_empty_bias_object = earlier.has_empty_bias_object;
    config.precision = rollout::precision(&config, earlier.numerics.as_deref().unwrap_or_default());
    // The same weights may have moved, and the file should not show it.
    let model = earlier.model.unwrap_or_else(|| args.model.clone());
    let commit = earlier.commit.as_ref().and_then(Option::as_deref);
    config.revision = rollout::commit::revision(&config, &args.model, &model, commit);
    let spool = OutputFile::scratch_file(path)?;

    let engine = Arc::new(window::load(&args.model, config)?);
    let adapter = adapters::load(&engine, args.adapter.as_slice())?.pop();
    params.adapter = adapter.as_ref().map(|adapter| adapter.digest().into());
    sampling::check(&params, &engine)?;
    let input = Input::check(dataset, spool, &engine, &params, args)?;
    let plan = Plan {
        input: &input,
        params: &params,
        engine: engine.info(),
        adapter,
        model,
        commit: earlier.commit.unwrap_or_else(|| crate::hub_commit(engine.info())),
        seed: args.sampling.seed.or(earlier.seed).unwrap_or_else(sampling::draw_seed),
        shard: args.shard.map(|shard| shard.to_string()),
    };
    let (output, done) = match existing {
        Some(output) => {
            let done = resume::prepare(&output, &plan)?;
            tracing::info!("{} has {done} of {}", path.display(), count(plan.len(), "sample"));
            (output, done)
        }
        None => (OutputFile::create(path)?, 0),
    };
    write_rest(&engine, &plan, output, done)
}

fn write_rest(engine: &Arc<Engine>, plan: &Plan, mut output: OutputFile, done: u64) -> Result<()> {
    let mut summary = Summary::default();
    if done > 0 {
        output.lines()?.try_for_each(|line| summary.add(&line?))?;
    }
    let started = Instant::now();
    // Lines are written in order, so a long sample holds the count still while the work goes on.
    let watched = engine.clone();
    let mut progress = Progress::bar("samples", done, plan.len(), move || {
        let stats = watched.stats();
        let rate = console::rate(stats.generated_tokens, started.elapsed());
        format!("{} running, {rate}", stats.running)
    });
    let mut tokens = 0;
    let jobs =
        plan.groups(done)?.map(|group| group.map(|group| (group.clone(), plan.request(group))));
    let bytes = |(prompt, _): &Group| prompt.metadata.get().len() + 4 * prompt.token_ids.len();
    for job in window::in_order(engine, jobs, bytes) {
        let ((prompt, samples), outcome) = job?;
        let place = || plan.input.place(&prompt);
        let result = outcome.with_context(place)?;
        for (completion, index) in result.completions.iter().zip(samples) {
            let sample = Sample::new(&result, completion, plan.params).with_context(place)?;
            let rollout = Rollout { origin: plan.origin(&prompt, index), sample };
            let line = rollout.to_line().with_context(place)?;
            output.append(&line)?;
            summary.add(&line)?;
            tokens += completion.tokens.len() as u64;
            progress.advance();
        }
    }
    drop(progress);
    let (written, path) = (count(plan.len() - done, "sample"), output.path.clone());
    output.close()?;
    let rate = console::rate(tokens, started.elapsed());
    tracing::info!("wrote {written} to {}: {rate} on {}", path.display(), plan.engine.device);
    summary.log(engine);
    Ok(())
}

impl Plan<'_> {
    /// Lines in the finished file.
    fn len(&self) -> u64 {
        self.input.len * u64::from(self.params.n)
    }

    /// The samples after the first `done`, in the file's order. A group is at most one batch, so a
    /// large `n` neither fills memory nor holds finished lines back.
    pub fn groups(&self, done: u64) -> Result<impl Iterator<Item = Result<Group>>> {
        let (n, batch) = (self.params.n, self.engine.max_num_seqs as u32);
        let mut prompts = self.input.prompts()?;
        for skipped in prompts.by_ref().take((done / u64::from(n)) as usize) {
            skipped?;
        }
        let mut first = (done % u64::from(n)) as u32;
        Ok(prompts.flat_map(move |prompt| match prompt.map(Rc::new) {
            Ok(prompt) => (std::mem::take(&mut first)..n)
                .step_by(batch as usize)
                .map(|start| Ok((prompt.clone(), start..n.min(start + batch))))
                .collect(),
            Err(error) => vec![Err(error)],
        }))
    }

    pub fn origin(&self, prompt: &Prompt, sample: u32) -> Origin {
        Origin {
            version: VERSION,
            run: Run {
                seed: self.seed,
                shard: self.shard.clone(),
                digests: self.input.digests.clone(),
            },
            record: prompt.record,
            sample,
            seed: self.sample_seed(prompt, sample),
            model: self.model.clone(),
            commit: self.commit.clone(),
            fingerprint: self.engine.initial_fingerprint.clone(),
            numerics: self.engine.numerics.clone(),
            params: self.params.clone(),
            token_limit: prompt.token_limit,
            eos_token_ids: self.engine.limits.eos_token_ids.clone(),
            metadata: prompt.metadata.clone(),
            prompt_token_ids: prompt.token_ids.clone(),
            weight_versions: Vec::new(),
        }
    }

    fn request(&self, (prompt, samples): Group) -> Request {
        let params = self.params.with_seed(self.sample_seed(&prompt, samples.start));
        let params = SamplingParams { n: samples.len() as u32, ..params };
        Request { adapter: self.adapter.clone(), ..Request::new(prompt.token_ids.clone(), params) }
    }

    fn sample_seed(&self, prompt: &Prompt, sample: u32) -> u64 {
        derive_seed(self.seed, prompt.record) + u64::from(sample)
    }
}
