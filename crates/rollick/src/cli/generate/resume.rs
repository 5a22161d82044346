//! Proves that a file is the start of what this run would write, before a byte of it changes.

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value};

use super::file_run::Plan;
use super::output::OutputFile;
use super::sampling::flag;
use crate::cli::rollout::{self, Origin, Params, Rollout};

/// What a resumed run takes from its file. A first line that was cut may not say.
#[derive(Default)]
pub struct EarlierRun {
    pub seed: Option<u64>,
    pub model: Option<String>,
    /// `Some(None)` if its lines have no such key.
    pub commit: Option<Option<String>>,
    pub numerics: Option<String>,
    pub has_empty_bias_object: bool,
}

pub fn earlier_run(output: &OutputFile) -> Result<EarlierRun> {
    let first = output.lines()?.next().transpose()?.unwrap_or_default();
    if first.ends_with(b"\n") {
        let origin = Rollout::parse(&first).with_context(|| refusal(output, 1))?.origin;
        return Ok(EarlierRun {
            seed: Some(origin.run.seed),
            model: Some(origin.model),
            commit: Some(origin.commit),
            numerics: Some(origin.numerics),
            has_empty_bias_object: origin.params.has_empty_bias_object,
        });
    }
    let seed = first.strip_prefix(rollout::opening().as_bytes()).and_then(|rest| {
        let digits = &rest[..rest.iter().position(|&byte| byte == b'"')?];
        str::from_utf8(digits).ok()?.parse().ok()
    });
    // Inside a JSON string these quotes would be escaped.
    let text = String::from_utf8_lossy(&first);
    let numerics = text
        .split_once(r#","numerics":""#)
        .and_then(|(_, rest)| Some(rest.split_once('"')?.0.into()));
    let has_empty_bias_object = text.contains(r#","logit_bias":{"#);
    let commit = rollout::commit::of_cut_line(&text);
    Ok(EarlierRun { seed, model: None, commit, numerics, has_empty_bias_object })
}

/// Checks every line, drops an unfinished one, and returns how many samples are done.
pub fn prepare(output: &OutputFile, plan: &Plan) -> Result<u64> {
    let mut planned = plan.groups(0)?.flat_map(|group| match group {
        Ok((prompt, samples)) => samples.map(|sample| Ok(plan.origin(&prompt, sample))).collect(),
        Err(error) => vec![Err(error)],
    });
    let (mut done, mut whole_bytes, mut cut) = (0, 0, false);
    for line in output.lines()? {
        let (line, expected) = (line?, planned.next().transpose()?);
        ensure!(!cut, "{}: another program is writing it", refusal(output, done + 1));
        // A power cut may leave zeros between blocks that did reach the disk. Whole lines before
        // them have shown that the file is this run's.
        let hole = line.iter().position(|&byte| byte == 0).filter(|_| done > 0);
        let line = &line[..hole.unwrap_or(line.len())];
        check_line(line, expected.as_ref(), plan).with_context(|| refusal(output, done + 1))?;
        cut = !line.ends_with(b"\n");
        if !cut {
            done += 1;
            whole_bytes += line.len() as u64;
        } else if hole.is_some() {
            let (name, line) = (output.path.display(), done + 1);
            tracing::warn!("{name}, line {line}: zeros, as after a power cut; sampling from there");
            break;
        }
    }
    if cut {
        output.truncate(whole_bytes)?;
    }
    Ok(done)
}

fn refusal(output: &OutputFile, line: u64) -> String {
    format!("cannot resume {}, line {line}", output.path.display())
}

fn check_line(line: &[u8], expected: Option<&Origin>, plan: &Plan) -> Result<()> {
    let stored = match Rollout::parse(line) {
        Ok(stored) => stored.origin,
        Err(error) if line.ends_with(b"\n") => return Err(error),
        Err(_) => return check_cut_line(line, expected),
    };
    check_run(&stored, plan)?;
    let (record, sample) = (stored.record, stored.sample);
    let cause = "lines were added, removed or moved";
    match expected {
        Some(next) if (next.record, next.sample) == (record, sample) => Ok(()),
        Some(next) => bail!(
            "it is sample {sample} of record {record}, not sample {} of record {}: {cause}",
            next.sample,
            next.record
        ),
        None => bail!("it is past the end of this run: {cause}"),
    }
}

fn check_cut_line(line: &[u8], expected: Option<&Origin>) -> Result<()> {
    // After a power cut, a file may end in zeros where its last blocks were never written.
    let line = &line[..line.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1)];
    let opening = rollout::opening();
    // Cut within the seed, it holds nothing that could tell one run from another.
    let is_anyones = (line.strip_prefix(opening.as_bytes()))
        .is_some_and(|rest| rest.iter().all(u8::is_ascii_digit));
    let start = expected.context("it is past the end of this run")?.line_start()?;
    ensure!(
        is_anyones || start.starts_with(line) || line.starts_with(&start),
        "it is unfinished, and not the start of a line of this run; give the same model, input and \
         flags as before, or choose another --output"
    );
    Ok(())
}

/// In an order in which no change is named for what an earlier one caused.
fn check_run(stored: &Origin, plan: &Plan) -> Result<()> {
    let (engine, old, new) = (plan.engine, &stored.run.digests, &plan.input.digests);
    let (was, now) = (&stored.fingerprint, &engine.initial_fingerprint);
    ensure!(was == now, "the weights changed: their fingerprint was {was} and is now {now}");
    let (was, now) = (&stored.numerics, &engine.numerics);
    ensure!(
        was == now,
        "the numerics changed from {was} to {now}; use the same release, device and --precision as before"
    );
    let (was, now) = (&stored.eos_token_ids, &engine.limits.eos_token_ids);
    ensure!(was == now, "the model's EOS ids changed from {was:?} to {now:?}");
    ensure!(
        old.input == new.input,
        "the input changed: {} has other rows or another format, or --limit changed",
        plan.input.name
    );
    let [was, now] =
        [&stored.run.shard, &plan.shard].map(|shard| shard.as_deref().unwrap_or("unset"));
    ensure!(was == now, "the flags changed: --shard was {was} and is now {now}");
    let (was, now) = (stored.run.seed, plan.seed);
    ensure!(was == now, "the flags changed: --seed was {was} and is now {now}");
    ensure!(
        stored.params == *plan.params,
        "the flags changed: {}",
        changed_flags(&stored.params, plan.params)?
    );
    ensure!(
        old.prompts == new.prompts,
        "the same rows now give other tokens: --raw, --chat-template-kwargs, --system, \
         --prompt-key, the tokenizer or the chat template changed, or the template writes \
         today's date"
    );
    ensure!(
        old.limits == new.limits,
        "the context changed, and with it how long samples may be; give --max-model-len and \
         --kv-cache-tokens as they were"
    );
    Ok(())
}

fn changed_flags(old: &Params, new: &Params) -> Result<String> {
    // Through text, because a `Value` made from an f32 shows 0.7 as 0.699999988079071.
    let fields = |params| -> Result<Map<String, Value>> {
        Ok(serde_json::from_str(&serde_json::to_string(params)?)?)
    };
    let show = |fields: &Map<_, _>, name: &str| match fields.get(name) {
        None | Some(Value::Null) => "unset".into(),
        Some(value) => value.to_string(),
    };
    let (old, new) = (fields(old)?, fields(new)?);
    let names = old.keys().chain(new.keys().filter(|&name| !old.contains_key(name)));
    let changes = names.filter(|&name| old.get(name) != new.get(name)).map(|name| {
        format!("{} was {} and is now {}", flag(name), show(&old, name), show(&new, name))
    });
    Ok(changes.collect::<Vec<_>>().join(", "))
}
