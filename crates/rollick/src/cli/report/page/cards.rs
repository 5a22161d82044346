//! Reads the chosen lines again, and makes a card of each.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::ControlFlow;

use anyhow::{Result, ensure};
use serde::Serialize;

use super::selection::{Chosen, Row, Side};
use super::speller::Speller;
use super::tokens::{Details, MAX_SAMPLE_TOKENS, Spellings, Stretch, visible};
use crate::cli::report::compare::Difference;
use crate::cli::report::number;
use crate::cli::report::source::Source;
use crate::cli::rollout::parse_part;
use crate::cli::summary::line::{Line, hash};
use crate::{FinishReason, Tokenizer};

/// The last ones are shown.
const MAX_PROMPT_TOKENS: usize = 2048;

const MAX_METADATA_CHARS: usize = 2000;
const MAX_TEXT_CHARS: usize = 4 * MAX_SAMPLE_TOKENS;
const TITLE_CHARS: usize = 200;

#[derive(Serialize)]
pub struct GroupCard {
    record: u64,
    title: String,
    /// The filters that show it.
    pub tags: BTreeSet<&'static str>,
    mean_rewards: Vec<Option<String>>,
    /// One, unless the files have other prompts.
    prompts: Vec<Prompt>,
    rows: Vec<RowCard>,
    left_out: usize,
}

#[derive(Serialize)]
struct RowCard {
    sample: u32,
    difference: Option<String>,
    cards: Vec<Option<Card>>,
}

#[derive(Serialize)]
struct Card {
    length: usize,
    finish_reason: FinishReason,
    mean_logprob: Option<String>,
    reward: Option<String>,
    passed: bool,
    is_duplicate: bool,
    /// Only if there is no tokenizer.
    text: Option<String>,
    stretches: Vec<Stretch>,
    /// Only the first of a group has it.
    #[serde(skip)]
    prompt: Option<Prompt>,
}

#[derive(Serialize)]
struct Prompt {
    length: usize,
    skipped: usize,
    text: String,
    metadata: Option<String>,
    /// For the title: without special tokens, and empty without a tokenizer.
    #[serde(skip)]
    plain: String,
}

pub struct Cards {
    pub speller: Speller,
    pub spellings: Spellings,
    pub threshold: f64,
    /// The most that a token has in the file.
    pub alternatives: usize,
}

impl Cards {
    pub fn read(&mut self, chosen: &[Chosen], sources: &[Source]) -> Result<Vec<GroupCard>> {
        let mut cards = Vec::new();
        for (file, source) in sources.iter().enumerate() {
            let mut wanted = BTreeMap::new();
            for group in chosen {
                let sides =
                    group.rows.iter().filter_map(|row| Some((row, row.sides[file].as_ref()?)));
                for (place, (row, side)) in sides.enumerate() {
                    wanted.insert(side.entry.index, (row, side, place == 0));
                }
            }
            let mut found = HashMap::new();
            source.read(|index, text| {
                if let Some((row, side, is_first)) = wanted.remove(&index) {
                    found.insert(index, self.card(text, row, side, is_first)?);
                }
                Ok(if wanted.is_empty() {
                    ControlFlow::Break(())
                } else {
                    ControlFlow::Continue(())
                })
            })?;
            ensure!(wanted.is_empty(), "{} changed while it was read", source.name());
            cards.push(found);
        }
        let mut groups: Vec<_> = chosen.iter().map(|group| group_card(group, &mut cards)).collect();
        let titles = titles(&Vec::from_iter(groups.iter().map(|group| &*group.prompts[0].plain)));
        groups.iter_mut().zip(titles).for_each(|(group, title)| group.title = title);
        Ok(groups)
    }

    fn card(&mut self, text: &str, row: &Row, side: &Side, is_first: bool) -> Result<Card> {
        let (line, entry) = (Line::parse(text.as_bytes())?, &side.entry);
        ensure!(
            (line.sample, hash(&line.prompt_token_ids)) == (entry.sample, entry.prompt),
            "it changed while the file was read"
        );
        let details: Details = parse_part(text.as_bytes())?;
        let tokenizer = self.speller.of(details.model.as_deref().unwrap_or_default());
        if let (Some(tokenizer), Some(text)) = (&tokenizer, &details.text) {
            self.speller.check(tokenizer, &line.token_ids, text);
        }
        self.alternatives = self.alternatives.max(details.alternatives());
        let (tokenizer, length) = (tokenizer.as_deref(), line.token_ids.len());
        let parting = match row.difference {
            Some(Difference::Tokens(at) | Difference::Logprobs(at)) => Some(at),
            _ => None,
        };
        let logprob_sum: f64 = line.logprobs.iter().copied().map(f64::from).sum();
        Ok(Card {
            length,
            finish_reason: line.finish_reason,
            mean_logprob: (length > 0).then(|| format!("{:.2}", logprob_sum / length as f64)),
            reward: entry.reward.map(number),
            passed: entry.reward >= Some(self.threshold),
            is_duplicate: side.is_duplicate,
            text: (details.text.as_ref().filter(|_| tokenizer.is_none()))
                .map(|text| shortened(text, MAX_TEXT_CHARS)),
            stretches: details.stretches(&line, parting, tokenizer, &mut self.spellings)?,
            prompt: is_first
                .then(|| Prompt::new(&line.prompt_token_ids, &details, tokenizer))
                .transpose()?,
        })
    }
}

impl Prompt {
    fn new(ids: &[u32], details: &Details, tokenizer: Option<&Tokenizer>) -> Result<Self> {
        let skipped = ids.len().saturating_sub(MAX_PROMPT_TOKENS);
        let spell = |skip_special_tokens| match tokenizer {
            Some(tokenizer) => tokenizer.decode(&ids[skipped..], skip_special_tokens),
            None => Ok(format!("{:?}", &ids[skipped..])),
        };
        let metadata =
            details.metadata.as_ref().map(|json| json.get()).filter(|&json| json != "{}");
        Ok(Self {
            length: ids.len(),
            skipped,
            text: visible(&spell(false)?),
            metadata: metadata.map(|json| shortened(json, MAX_METADATA_CHARS)),
            plain: if tokenizer.is_some() { spell(true)? } else { String::new() },
        })
    }
}

fn group_card(group: &Chosen, found: &mut [HashMap<u64, Card>]) -> GroupCard {
    let (mut prompts, mut tags) = (Vec::<Prompt>::new(), BTreeSet::new());
    let mut rows = Vec::new();
    for row in &group.rows {
        let sides = row.sides.iter().zip(&mut *found);
        let mut cards: Vec<_> =
            sides.map(|(side, found)| found.remove(&side.as_ref()?.entry.index)).collect();
        for card in cards.iter_mut().flatten() {
            tags.extend((card.finish_reason == FinishReason::Length).then_some("cut off"));
            let new = card.prompt.take_if(|own| prompts.iter().all(|seen| seen.text != own.text));
            prompts.extend(new);
        }
        tags.extend(row.difference.map(|_| "differs"));
        let difference = row.difference.map(Difference::describe);
        rows.push(RowCard { sample: row.sample, difference, cards });
    }
    tags.extend(group.has_duplicates.then_some("duplicates"));
    tags.extend(group.has_variance.map(|has| if has { "mixed rewards" } else { "no variance" }));
    let mean_rewards = group.mean_rewards[..found.len()].iter().map(|mean| mean.map(number));
    GroupCard {
        record: group.record,
        title: String::new(),
        tags,
        mean_rewards: mean_rewards.collect(),
        prompts,
        rows,
        left_out: group.left_out,
    }
}

/// Each prompt without the lines that all of them start and end with, which are the template's.
fn titles(prompts: &[&str]) -> Vec<String> {
    let lines: Vec<Vec<_>> = prompts.iter().map(|prompt| prompt.lines().collect()).collect();
    let all_agree = |line: &dyn Fn(&[&str]) -> Option<usize>| {
        let mut found = lines.iter().map(|lines| line(lines).map(|at| lines[at]));
        found.next().flatten().is_some_and(|first| found.all(|other| other == Some(first)))
    };
    let head = (0..).take_while(|&n| all_agree(&|own| (n < own.len()).then_some(n))).count();
    let tail = (1..).take_while(|&n| all_agree(&|own| own.len().checked_sub(n))).count();
    let title = |lines: &Vec<&str>| match lines.get(head..lines.len() - tail) {
        Some(own @ [_, ..]) => shortened(&own.join(" "), TITLE_CHARS),
        // Nothing tells it from the others, and the question is most often last.
        _ => shortened(&lines[lines.len().saturating_sub(3)..].join(" "), TITLE_CHARS),
    };
    lines.iter().map(title).collect()
}

fn shortened(text: &str, chars: usize) -> String {
    match text.char_indices().nth(chars) {
        Some((end, _)) => visible(&text[..end]) + "…",
        None => visible(text),
    }
}
