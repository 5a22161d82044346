//! `rollick replay`: samples each line of a rollout file again, and says where and why it differs.

use std::iter;
use std::path::PathBuf;

use crate::{Adapter, EngineConfig, EngineError, EngineInfo, Request, SamplingParams};
use anyhow::{Context, Result, anyhow, ensure};
use serde::Serialize;

use crate::cli::adapters;
use crate::cli::console::{self, MAX_REPORTS, Progress, count};
use crate::cli::coverage::Coverage;
use crate::cli::lines::{Line, Lines};
use crate::cli::rollout::{self, MAX_LINE_BYTES, Origin, Rollout, Sample};
use crate::cli::window::{self, Outcome};

const EXAMPLES: &str = "\
Examples:
  rollick replay MODEL rollouts.jsonl
  rollick replay checkpoints/step-7 training.jsonl --skip-other-weights
  shuf -n 100 rollouts.jsonl | rollick replay MODEL -

Exit status: 0 if every line matches, 1 if one differs, 2 on an error.";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// A model folder, or a Hugging Face owner/name
    model: String,
    /// Lines that `rollick generate` or Python wrote, in any order; `-` is stdin
    rollouts: PathBuf,
    /// The folder of a LoRA adapter that lines were sampled with; repeat the flag for more
    #[arg(long, value_name = "FOLDER")]
    adapter: Vec<PathBuf>,
    /// Check only the lines that these weights and adapters sampled, and count the others
    #[arg(long)]
    skip_other_weights: bool,
    #[command(flatten)]
    engine: EngineConfig,
}

pub fn run(args: Args) -> Result<u8> {
    let config = adapters::enable(&args.adapter, &args.engine)?;
    let lines = Lines::open(&args.rollouts, MAX_LINE_BYTES)?;
    let name = lines.name.clone();
    let place = |number: u64| format!("{name}, line {number}");
    let jobs = lines.map(|line| -> Result<_> {
        let Line { number, text } = line?;
        let text = text.map_err(|e| anyhow!(e)).with_context(|| place(number))?;
        let stored = Rollout::parse(text.as_bytes()).with_context(|| place(number))?;
        Ok((number, stored, text.len()))
    });
    // The wrong file should not cost the wait for a model.
    let mut jobs = jobs.peekable();
    jobs.next_if(Result::is_err).transpose()?;
    ensure!(jobs.peek().is_some(), "{name} has no rollouts, so there is nothing to compare");

    // What an engine must have to replay a line: whether it records routed experts, and a precision.
    let needs = |job: &Result<(u64, Rollout, usize)>| {
        let origin = job.as_ref().ok().map(|(_, line, _)| &line.origin);
        (
            origin.is_some_and(|origin| origin.params.enable_return_routed_experts),
            origin.and_then(|origin| rollout::precision(&config, &origin.numerics)),
        )
    };
    let (mut replayed, mut tokens, mut differing) = (0, 0, 0);
    let mut coverage = Coverage::default();
    // The lines may be a stream, so the engine starts again at the first that needs another.
    while differing < MAX_REPORTS
        && let Some(first) = jobs.peek()
    {
        let (experts, precision) = needs(first);
        let records = args.engine.enable_return_routed_experts || experts;
        let serves = |job: &_| {
            let (experts, own) = needs(job);
            Result::is_err(job) || (records || !experts) && own == precision
        };
        let config =
            EngineConfig { enable_return_routed_experts: records, precision, ..config.clone() };
        let engine = window::load(&args.model, config)?;
        let adapters = adapters::load(&engine, &args.adapter)?;
        let admits = |job: &Result<(u64, Rollout, usize)>| match job {
            Ok((_, line, _)) => {
                coverage.admits(line, engine.info(), &adapters, args.skip_other_weights)
            }
            Err(_) => true,
        };
        let served = iter::from_fn(|| jobs.next_if(serves)).filter(admits).map(|job| {
            let job = job?;
            let request = request(&job.1, &adapters).with_context(|| place(job.0))?;
            Ok((job, request))
        });
        let mut progress = Progress::spinner("lines replayed");
        for job in window::in_order(&engine, served, |&(.., bytes)| bytes) {
            let ((number, mut stored, _), outcome) = job?;
            stored.restate_stop(engine.tokenizer());
            replayed += 1;
            tokens += stored.prefix().unwrap_or(stored.sample.token_ids.len()) as u64;
            progress.advance();
            if let Some((kind, what)) = compare(&stored, outcome).with_context(|| place(number))? {
                let cause = likely_cause(kind, &stored, engine.info());
                progress.print(format_args!("line {number}: {what}. Likely cause: {cause}."))?;
                differing += 1;
                if differing == MAX_REPORTS {
                    break;
                }
            }
        }
    }

    let unchecked = coverage.unchecked();
    ensure!(replayed > 0, "nothing in {name} can be checked: it has {}", unchecked.join(", and "));
    unchecked.iter().try_for_each(|what| console::print(format_args!("not checked: {what}")))?;
    let replayed = count(replayed, "line");
    console::print(match differing {
        0 => format!("ok: the same bits in {replayed} ({})", count(tokens, "token")),
        MAX_REPORTS => format!("mismatch in {differing} of the first {replayed}; stopped there"),
        _ => format!("mismatch in {differing} of {replayed}"),
    })?;
    Ok(u8::from(differing > 0))
}

fn request(line @ Rollout { origin, sample }: &Rollout, adapters: &[Adapter]) -> Result<Request> {
    let find = |digest: &String| {
        adapters.iter().find(|adapter| adapter.digest() == digest).cloned().with_context(|| {
            format!("it was sampled with the adapter {digest:?}; give its folder as --adapter")
        })
    };
    let adapter = origin.params.adapter.as_ref().map(find).transpose()?;
    // One token past the stored end shows any difference; a sample that strays need not run on.
    let enough = line.prefix().unwrap_or(sample.token_ids.len() + 1);
    let enough = u32::try_from(enough).unwrap_or(u32::MAX);
    let limit = origin.token_limit.min(enough);
    let params = SamplingParams {
        n: 1,
        max_tokens: Some(limit),
        min_tokens: origin.params.min_tokens.min(limit),
        ..origin.params.with_seed(origin.seed)
    };
    Ok(Request { adapter, ..Request::new(origin.prompt_token_ids.clone(), params) })
}

/// What differs first. It narrows down the cause.
#[derive(Clone, Copy, PartialEq)]
enum Kind {
    /// The engine would not sample the line.
    Refusal,
    /// An id, a logprob, a mask or a routed expert.
    Value,
    /// The tokens agree as far as both go.
    Ending,
    Text,
}

fn compare(stored: &Rollout, outcome: Outcome) -> Result<Option<(Kind, String)>> {
    let output = match outcome {
        Ok(output) => output,
        Err(
            error @ (EngineError::Request(_) | EngineError::NonFinite | EngineError::DeadEnd(_)),
        ) => {
            return Ok(Some((Kind::Refusal, format!("it cannot be sampled again: {error}"))));
        }
        Err(error) => return Err(error.into()),
    };
    let replayed = Sample::new(&output, &output.completions[0], &stored.origin.params)?;
    let Rollout { origin, sample } = stored;
    Ok(match first_difference(origin, sample, &replayed) {
        // The replay was stopped where the line's weights were, so the endings say nothing.
        Some((Kind::Ending, _)) if stored.prefix() == Some(replayed.token_ids.len()) => {
            routing_difference(origin, sample, &replayed).map(|what| (Kind::Value, what))
        }
        // An engine in Python may have had no tokenizer.
        Some((Kind::Text, _)) if sample.text.is_none() => None,
        difference => difference,
    })
}

fn first_difference(origin: &Origin, old: &Sample, new: &Sample) -> Option<(Kind, String)> {
    // Compares a field, or its entry for one token. Floats are finite, so `==` compares their bits,
    // except for the sign of zero, which some JSON tools drop.
    macro_rules! differs {
        ($field:ident) => {
            differs(stringify!($field), &old.$field, &new.$field)
        };
        ($field:ident[$at:expr]) => {
            differs(stringify!($field), &old.$field.get($at), &new.$field.get($at))
        };
        ($field:ident?[$at:expr]) => {
            differs(stringify!($field), &entry(&old.$field, $at), &entry(&new.$field, $at))
        };
    }
    let in_prompt = (0..new.prompt_logprobs.as_ref().map_or(0, Vec::len)).find_map(|at| {
        let what = differs!(prompt_logprobs?[at])
            .or_else(|| differs!(prompt_top_logprobs?[at]))
            .or_else(|| differs!(prompt_entropy?[at]))
            .or_else(|| differs!(prompt_token_id_logprobs?[at]))?;
        Some(format!("prompt token {at}: {what}"))
    });
    let (old_len, new_len) = (old.token_ids.len(), new.token_ids.len());
    let shared = old_len.min(new_len);
    let in_output = || {
        (0..shared).find_map(|at| {
            let what = differs!(token_ids[at])
                .or_else(|| differs!(logprobs[at]))
                .or_else(|| differs!(top_logprobs?[at]))
                .or_else(|| differs!(sampling_mask?[at]))
                .or_else(|| differs!(entropy?[at]))
                .or_else(|| differs!(token_id_logprobs?[at]))
                .or_else(|| differs!(forced?[at]))?;
            Some(format!("token {at}: {what}"))
        })
    };
    if let Some(what) = in_prompt.or_else(in_output) {
        return Some((Kind::Value, what));
    }
    if old_len != new_len {
        let (ends, goes_on) =
            if old_len < new_len { ("file", "replay") } else { ("replay", "file") };
        let what = format!("token {shared}: the {ends} ends before it, and the {goes_on} goes on");
        return Some((Kind::Ending, what));
    }
    if let Some(what) = differs!(finish_reason).or_else(|| differs!(stop_reason)) {
        return Some((Kind::Ending, format!("token {}: {what}", shared.saturating_sub(1))));
    }
    if let Some(what) = routing_difference(origin, old, new) {
        return Some((Kind::Value, what));
    }
    // Only entries beyond the last token are left to differ.
    let surplus = differs!(logprobs)
        .or_else(|| differs!(top_logprobs))
        .or_else(|| differs!(sampling_mask))
        .or_else(|| differs!(prompt_logprobs))
        .or_else(|| differs!(prompt_top_logprobs))
        .or_else(|| differs!(entropy))
        .or_else(|| differs!(token_id_logprobs))
        .or_else(|| differs!(forced))
        .or_else(|| differs!(prompt_entropy))
        .or_else(|| differs!(prompt_token_id_logprobs))
        .or_else(|| differs!(routed_experts));
    surplus.map(|what| (Kind::Value, what)).or_else(|| Some((Kind::Text, differs!(text)?)))
}

/// The first token and layer whose experts differ, of the rows that both have.
fn routing_difference(origin: &Origin, old: &Sample, new: &Sample) -> Option<String> {
    (0..new.routed_experts.as_ref().map_or(0, Vec::len)).find_map(|row| {
        let (old, new) = (entry(&old.routed_experts, row)?, entry(&new.routed_experts, row)?);
        let (layer, what) = (0..old.len().max(new.len())).find_map(|layer| {
            Some((layer, differs("routed_experts", &old.get(layer), &new.get(layer))?))
        })?;
        let at = origin.params.routed_experts_prompt_start as usize + row;
        Some(match at.checked_sub(origin.prompt_token_ids.len()) {
            Some(at) => format!("token {at}, layer {layer}: {what}"),
            None => format!("prompt token {at}, layer {layer}: {what}"),
        })
    })
}

fn entry<T>(list: &Option<Vec<T>>, at: usize) -> Option<&T> {
    list.as_ref()?.get(at)
}

fn differs<T: PartialEq + Serialize>(field: &str, old: &T, new: &T) -> Option<String> {
    const MAX_CHARS: usize = 60;
    let show = |value| {
        let json = serde_json::to_string(value).expect("a rollout's fields are JSON");
        match json.char_indices().nth(MAX_CHARS) {
            Some((end, _)) => format!("{}...", &json[..end]),
            None => json,
        }
    };
    (old != new).then(|| format!("`{field}` has {}, and the replay gives {}", show(old), show(new)))
}

fn likely_cause(kind: Kind, Rollout { origin, sample }: &Rollout, engine: &EngineInfo) -> String {
    let needed = origin.prompt_token_ids.len() + sample.token_ids.len();
    let (context, eos) = (engine.limits.max_model_len, &engine.limits.eos_token_ids);
    // Until `min_tokens` the EOS ids are masked, which changes the other tokens' chances.
    let eos_matters = kind == Kind::Ending || origin.params.min_tokens > 0;
    if kind == Kind::Text {
        "another tokenizer, or an edited line".into()
    } else if kind != Kind::Value && needed > context {
        format!(
            "a smaller context (the line needs {needed} tokens and this engine has {context}; \
             see --max-model-len and --kv-cache-tokens)"
        )
    } else if origin.fingerprint != engine.initial_fingerprint {
        format!(
            "other weights (the line is from {}, fingerprint {}, and this model has {}; \
             --skip-other-weights leaves such lines out)",
            origin.model, origin.fingerprint, engine.initial_fingerprint
        )
    } else if origin.numerics != engine.numerics {
        format!(
            "other numerics (the line has {} and this back end has {}; use the release, the \
             device and the precision that wrote it)",
            origin.numerics, engine.numerics
        )
    } else if eos_matters && origin.eos_token_ids != *eos {
        format!(
            "other EOS ids (the line has {:?} and this model has {eos:?})",
            origin.eos_token_ids
        )
    } else if let Some(param) = origin.params.guided_by() {
        format!("another tokenizer, which {param} depends on, or an edited line")
    } else if kind != Kind::Value && !origin.params.stop.is_empty() {
        "another tokenizer, which the stop strings depend on, or an edited line".into()
    } else {
        "an edited line (the weights and the numerics are the same)".into()
    }
}
