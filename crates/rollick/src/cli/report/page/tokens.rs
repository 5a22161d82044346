//! A sample's tokens, as the page shows them.

use std::collections::HashMap;
use std::fmt::Write;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::Tokenizer;
use crate::cli::summary::line::Line;

/// Of a longer sample, the page has the start, the end, and the place where two files part.
const HEAD: usize = 1536;
const TAIL: usize = 512;
const AROUND_PARTING: usize = 128;
pub const MAX_SAMPLE_TOKENS: usize = HEAD + TAIL + 2 * AROUND_PARTING;

pub const MAX_ALTERNATIVES: usize = 5;

/// A token is one shade darker for each of these that its probability is under.
const SHADES: [f32; 7] = [0.9, 0.7, 0.5, 0.25, 0.1, 0.03, 0.01];

/// The keys of a line that only the page reads.
#[derive(Deserialize)]
pub struct Details {
    pub model: Option<String>,
    pub text: Option<String>,
    pub metadata: Option<Box<RawValue>>,
    top_logprobs: Option<Vec<Vec<Alternative>>>,
    weight_versions: Option<Vec<WeightSpan>>,
    entropy: Option<Vec<f32>>,
    forced: Option<Vec<bool>>,
}

#[derive(Deserialize)]
struct Alternative {
    id: u32,
    logprob: f32,
}

#[derive(Deserialize)]
struct WeightSpan {
    version: String,
    start: usize,
    end: usize,
}

/// Consecutive tokens of the same weights.
#[derive(Serialize)]
pub struct Stretch {
    /// Tokens just before it that are left out.
    skipped: usize,
    start: usize,
    version: Option<String>,
    tokens: Vec<Token>,
}

#[derive(Serialize)]
struct Token {
    text: String,
    class: String,
    /// Its id, spelling and logprob, and then those of each alternative.
    data: String,
    entropy: Option<String>,
}

/// Numbers each spelling, so that the page has it once however many alternatives do.
#[derive(Default)]
pub struct Spellings(HashMap<String, usize>);

impl Spellings {
    fn index(&mut self, tokenizer: Option<&Tokenizer>, id: u32) -> Result<usize> {
        let mut spelling = String::new();
        for chunk in bytes(tokenizer, id)?.utf8_chunks() {
            write!(spelling, "{}{}", chunk.valid(), chunk.invalid().escape_ascii())?;
        }
        let next = self.0.len();
        Ok(*self.0.entry(spelling).or_insert(next))
    }

    pub fn to_json(&self) -> Result<String> {
        let mut list: Vec<_> = self.0.keys().collect();
        list.sort_by_key(|&spelling| self.0[spelling]);
        Ok(serde_json::to_string(&list)?)
    }
}

fn bytes(tokenizer: Option<&Tokenizer>, id: u32) -> Result<Vec<u8>> {
    match tokenizer.filter(|tokenizer| tokenizer.token_name(id).is_some()) {
        Some(tokenizer) => Ok(tokenizer.token_bytes(id)?),
        None => Ok(format!("[{id}]").into()),
    }
}

/// With a picture for each control character, which a browser would drop or hide.
pub fn visible(text: &str) -> String {
    let picture = |c: char| match c {
        '\n' | '\t' | ' '.. => c,
        _ => char::from_u32(0x2400 + c as u32).expect("the block of control pictures"),
    };
    text.chars().map(picture).collect()
}

/// Takes the text from `pending`, but for a character that the next token may complete.
fn whole_characters(pending: &mut Vec<u8>, is_last: bool) -> String {
    let unfinished = pending.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
    let may_go_on = !is_last && str::from_utf8(unfinished).is_err_and(|e| e.error_len().is_none());
    let rest = pending.split_off(pending.len() - if may_go_on { unfinished.len() } else { 0 });
    visible(&String::from_utf8_lossy(&std::mem::replace(pending, rest)))
}

impl Details {
    pub fn stretches(
        &self,
        line: &Line,
        parting: Option<usize>,
        tokenizer: Option<&Tokenizer>,
        spellings: &mut Spellings,
    ) -> Result<Vec<Stretch>> {
        let length = line.token_ids.len();
        let is_shown = |at: usize| {
            let is_near = parting.is_some_and(|parting| parting.abs_diff(at) < AROUND_PARTING);
            length <= MAX_SAMPLE_TOKENS || at < HEAD || at >= length - TAIL || is_near
        };
        let (mut stretches, mut pending, mut next) = (Vec::<Stretch>::new(), Vec::new(), 0);
        let tokens = line.token_ids.iter().zip(&line.logprobs).enumerate();
        for (at, (&id, &logprob)) in tokens.filter(|&(at, _)| is_shown(at)) {
            let mut spans = self.weight_versions.iter().flatten();
            let span = spans.find(|span| (span.start..span.end).contains(&at));
            let version = span.map(|span| format!("{:.100}", span.version));
            if at > next || stretches.last().is_none_or(|last| last.version != version) {
                stretches.push(Stretch { skipped: at - next, start: at, version, tokens: vec![] });
            }
            next = at + 1;
            pending.extend(bytes(tokenizer, id)?);
            let text = whole_characters(&mut pending, next == length || !is_shown(next));

            let shade = SHADES.iter().filter(|&&edge| logprob.exp() < edge).count();
            let mut class = format!("s{shade}");
            for (name, holds) in [
                (" newline", text.starts_with('\n')),
                (" parting", parting == Some(at)),
                (" forced", nth(&self.forced, at) == Some(&true)),
            ] {
                class.extend(holds.then_some(name));
            }
            let mut data = format!("{id} {} {logprob}", spellings.index(tokenizer, id)?);
            let alternatives = nth(&self.top_logprobs, at).into_iter().flatten();
            for &Alternative { id, logprob } in alternatives.take(MAX_ALTERNATIVES) {
                write!(data, " {id} {} {logprob:.3}", spellings.index(tokenizer, id)?)?;
            }
            let entropy = nth(&self.entropy, at).map(|entropy| format!("{entropy:.3}"));
            let stretch = stretches.last_mut().expect("one was just made");
            stretch.tokens.push(Token { text, class, data, entropy });
        }
        Ok(stretches)
    }

    pub fn alternatives(&self) -> usize {
        self.top_logprobs.iter().flatten().map(Vec::len).max().unwrap_or(0)
    }
}

fn nth<T>(list: &Option<Vec<T>>, at: usize) -> Option<&T> {
    list.as_ref()?.get(at)
}
