//! Checks a whole prompt file before any sampling, and keeps this shard's prompts on disk.
//!
//! The run reads that spool and not the input. So the input may be a pipe or be edited meanwhile,
//! and a template that writes the date does not change the prompts at midnight.

use std::fs::File;
use std::io::{BufReader, BufWriter, Seek, Write};
use std::str::FromStr;

use crate::Engine;
use anyhow::{Context, Result, bail, ensure};
use blake3::Hasher;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::Args;
use super::dataset::Dataset;
use super::encoder::{self, Encoder};
use super::row::{PromptKey, Row};
use crate::cli::console::{MAX_REPORTS, Progress, count};
use crate::cli::lines::Line;
use crate::cli::rollout::{Digests, Params};

const SPOOL_FAILED: &str = "cannot keep the prompts in a temporary file beside --output";

/// Every `count`th record, from `index` on.
#[derive(Clone, Copy)]
pub struct Shard {
    index: u64,
    count: u64,
}

impl std::fmt::Display for Shard {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{}/{}", self.index, self.count)
    }
}

impl FromStr for Shard {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parse = |(index, count): (&str, &str)| {
            Some(Self { index: index.parse().ok()?, count: count.parse().ok()? })
        };
        let shard = text.split_once('/').and_then(parse).filter(|shard| shard.index < shard.count);
        shard.ok_or("expected I/N with I below N; four shards are 0/4 to 3/4")
    }
}

/// A row that is ready to run.
#[derive(Serialize, Deserialize)]
pub struct Prompt {
    /// Its line or its row, as messages count.
    number: u64,
    pub record: u64,
    pub token_ids: Vec<u32>,
    pub token_limit: u32,
    pub metadata: Box<RawValue>,
}

/// A checked prompt file.
pub struct Input {
    pub name: String,
    unit: &'static str,
    pub digests: Digests,
    /// Prompts in this shard.
    pub len: u64,
    spool: File,
}

impl Input {
    /// Checks the rows of other shards too: all shards then agree on the digests, and fail alike.
    pub fn check(
        Dataset { name, unit, rows }: Dataset,
        spool: File,
        engine: &Engine,
        params: &Params,
        args: &Args,
    ) -> Result<Self> {
        let mut checker = Checker::new(engine, params, args, unit);
        let (mut spool, mut len) = (BufWriter::new(spool), 0);
        let mut progress = Progress::spinner("rows checked");
        for (row, record) in rows.zip(0..) {
            if let Some(prompt) = checker.check(row?, record)?
                && args.shard.is_none_or(|shard| record % shard.count == shard.index)
            {
                serde_json::to_writer(&mut spool, &prompt).context(SPOOL_FAILED)?;
                len += 1;
            }
            progress.advance();
        }
        drop(progress);
        let digests = checker.finish(&name, args.skip_bad_rows)?;
        spool.flush().context(SPOOL_FAILED)?;
        Ok(Self { name, unit, digests, len, spool: spool.into_parts().0 })
    }

    /// Where a prompt is, for messages.
    pub fn place(&self, prompt: &Prompt) -> String {
        format!("{}, {} {}", self.name, self.unit, prompt.number)
    }

    /// This shard's prompts, from the first. It ends any earlier pass.
    pub fn prompts(&self) -> Result<impl Iterator<Item = Result<Prompt>>> {
        (&self.spool).rewind().context(SPOOL_FAILED)?;
        let prompts = serde_json::Deserializer::from_reader(BufReader::new(&self.spool));
        Ok(prompts.into_iter().map(|prompt| prompt.context(SPOOL_FAILED)))
    }
}

/// Turns rows into prompts, and remembers a bounded account of them.
struct Checker<'a> {
    engine: &'a Engine,
    params: &'a Params,
    key: PromptKey<'a>,
    unit: &'static str,
    encoder: Encoder<'a>,
    input: Hasher,
    prompts: Hasher,
    limits: Hasher,
    good: u64,
    bad: u64,
    /// The first few bad rows.
    reports: Vec<String>,
    /// The first row with each doubt. There are only a few kinds.
    doubts: Vec<(u64, String)>,
}

impl<'a> Checker<'a> {
    fn new(engine: &'a Engine, params: &'a Params, args: &'a Args, unit: &'static str) -> Self {
        Self {
            engine,
            params,
            key: args.dataset.prompt_key(),
            unit,
            encoder: Encoder::new(engine, &args.template),
            input: Hasher::new(),
            prompts: Hasher::new(),
            limits: Hasher::new(),
            good: 0,
            bad: 0,
            reports: Vec::new(),
            doubts: Vec::new(),
        }
    }

    /// `None` for a bad row.
    fn check(&mut self, Line { number, text }: Line, record: u64) -> Result<Option<Prompt>> {
        self.input.update(text.as_deref().unwrap_or_default().as_bytes()).update(b"\n");
        let prompt = match text.and_then(|text| Row::parse(&text, self.key)) {
            Ok(row) => self.prepare(row, number, record)?,
            Err(problem) => Err(problem),
        };
        match &prompt {
            Ok(_) => self.good += 1,
            Err(problem) => {
                self.bad += 1;
                if self.reports.len() < MAX_REPORTS {
                    self.reports.push(format!("{} {number}: {problem:.2000}", self.unit));
                }
            }
        }
        Ok(prompt.ok())
    }

    fn prepare(&mut self, row: Row, number: u64, record: u64) -> Result<Result<Prompt, String>> {
        let Row { content, tools, metadata, doubts } = row;
        for doubt in doubts {
            if self.doubts.iter().all(|(_, known)| *known != doubt) {
                self.doubts.push((number, doubt));
            }
        }
        Ok(self.encoder.encode(content, tools)?.and_then(|token_ids| {
            absorb(&mut self.prompts, record, &token_ids);
            let token_limit = encoder::token_limit(self.engine, self.params, &token_ids)?;
            absorb(&mut self.limits, record, &[token_limit]);
            Ok(Prompt { number, record, token_ids, token_limit, metadata })
        }))
    }

    /// Reports what was found, and fails unless the run can start.
    fn finish(self, name: &str, skip_bad_rows: bool) -> Result<Digests> {
        if self.good == 0 {
            // They most likely share one cause, so the first speaks for all.
            let first = self.reports.first().with_context(|| format!("{name} has no rows"))?;
            bail!("{name} has no usable row; {first}");
        }
        if let ([only], false) = (&self.reports[..], skip_bad_rows) {
            bail!("{name}, {only}; mend this bad row, or pass --skip-bad-rows");
        }
        for report in &self.reports {
            tracing::warn!("{name}, {report}");
        }
        if self.bad > 0 {
            let mut bad = count(self.bad, "bad row");
            if self.bad > MAX_REPORTS as u64 {
                bad += &format!(" (the first {MAX_REPORTS} are above)");
            }
            ensure!(skip_bad_rows, "{name} has {bad}; mend the file, or pass --skip-bad-rows");
            tracing::warn!("skipping {bad}");
        }
        self.encoder.check_flags_were_used()?;
        for (number, doubt) in &self.doubts {
            tracing::warn!("{name}, {} {number} and any like it: {doubt}", self.unit);
        }
        let hex = |hasher: &Hasher| hasher.finalize().to_hex()[..16].to_owned();
        Ok(Digests {
            input: hex(&self.input),
            prompts: hex(&self.prompts),
            limits: hex(&self.limits),
        })
    }
}

fn absorb(hasher: &mut Hasher, record: u64, values: &[u32]) {
    let bytes: Vec<u8> = values.iter().flat_map(|value| value.to_le_bytes()).collect();
    hasher
        .update(&record.to_le_bytes())
        .update(&(values.len() as u64).to_le_bytes())
        .update(&bytes);
}
