//! One sample's guide.

use std::fmt;
use std::sync::Arc;

use llguidance::Matcher;
use rollick_core::{Allowed, Guide, SampleError};

use super::grammar::brief;
use super::thinking::{CLOSE, OPEN, Thinking};
use super::vocabulary::Vocabulary;

/// What the samples of a request share.
pub(super) struct Rules {
    pub vocabulary: Arc<Vocabulary>,
    /// At its start.
    pub grammar: Option<Matcher>,
    pub budget: Option<u32>,
    pub bad_words: Vec<Vec<u32>>,
    /// Empty allows every id.
    pub allowed_ids: Vec<u32>,
    /// The EOS and stop ids.
    pub endings: Vec<u32>,
    pub min_tokens: u32,
}

#[derive(Clone)]
pub(super) struct SampleGuide {
    rules: Arc<Rules>,
    thinking: Thinking,
    /// Where the answer stands. `None` if there is no grammar, or the text can only open a thought.
    matcher: Option<Matcher>,
    /// The last tokens, of the prompt too: as many as the longest bad word has.
    recent: Vec<u32>,
    generated: u32,
}

/// A bit for each id.
struct Bits(Vec<u32>);

impl Bits {
    fn new(size: u32, all: bool) -> Self {
        let word = |first: u32| if all { u32::MAX >> (first + 32).saturating_sub(size) } else { 0 };
        Self((0..size).step_by(32).map(word).collect())
    }

    fn has(&self, id: u32) -> bool {
        self.0[id as usize / 32] >> (id % 32) & 1 == 1
    }

    fn set(&mut self, ids: impl IntoIterator<Item = u32>, is_allowed: bool) {
        for id in ids {
            let word = &mut self.0[id as usize / 32];
            *word = *word & !(1 << (id % 32)) | u32::from(is_allowed) << (id % 32);
        }
    }
}

impl SampleGuide {
    pub fn new(rules: Rules, thinking: Thinking, prompt: &[u32]) -> Self {
        let kept = rules.bad_words.iter().map(Vec::len).max().unwrap_or(0);
        // No token has this id.
        let mut recent = vec![u32::MAX; kept.saturating_sub(prompt.len())];
        recent.extend(&prompt[prompt.len().saturating_sub(kept)..]);
        let matcher = rules.grammar.clone();
        Self { rules: Arc::new(rules), thinking, matcher, recent, generated: 0 }
    }

    /// As [`Guide::advance`], for a token that does not count towards `min_tokens`.
    pub fn follow(&mut self, id: u32) {
        let Rules { vocabulary, grammar, endings, .. } = &*self.rules;
        if !self.recent.is_empty() {
            self.recent.remove(0);
            self.recent.push(id);
        }
        let before = self.thinking;
        self.thinking = before.advance(vocabulary.bytes(id));
        match (before, self.thinking, &mut self.matcher) {
            (Thinking::Open { .. }, ..) => {}
            (_, Thinking::Open { .. }, matcher) => {
                *matcher = grammar.as_ref().map(Matcher::deep_clone)
            }
            (.., Some(matcher)) => {
                let ends = endings.contains(&id) && matcher.is_accepting().unwrap_or(false);
                if ends && matcher.is_stopped() {
                    return;
                }
                let id = if ends { vocabulary.size() } else { id };
                // A matcher keeps its error, and gives it for the next mask.
                if matcher.try_consume_tokens(&[id]).is_ok_and(|taken| taken == 0) {
                    self.matcher = None;
                }
            }
            (.., None) => {}
        }
    }

    /// What the grammar allows, with the thinking before it.
    fn grammar_bits(&mut self) -> Result<Bits, SampleError> {
        let Rules { vocabulary, endings, .. } = &*self.rules;
        let (size, thinking) = (vocabulary.size(), self.thinking);
        if let Thinking::Open { .. } = thinking {
            // Either would get past the grammar.
            let overruns = |id: &u32| thinking.is_overrun_by(vocabulary.bytes(*id));
            let mut bits = Bits::new(size, true);
            bits.set(vocabulary.past_a_tag.iter().copied().filter(overruns), false);
            bits.set(vocabulary.eos_token_ids.iter().copied(), false);
            return Ok(bits);
        }
        let mut bits = Bits::new(size, false);
        if let Some(matcher) = &mut self.matcher {
            let mut mask = matcher.compute_mask_or_eos().map_err(|error| {
                SampleError::DeadEnd(format!("its grammar failed: {}", brief(error)))
            })?;
            let may_end = mask.is_allowed(size);
            mask.disallow_token(size);
            let words = bits.0.len();
            bits.0.copy_from_slice(&mask.as_slice()[..words]);
            bits.set(endings.iter().copied().filter(|_| may_end), true);
        }
        if let Thinking::Start { opening } = thinking {
            bits.set(vocabulary.first_token(&OPEN[opening..]), true);
        }
        Ok(bits)
    }

    fn leaves_a_token(&self, bits: &Bits) -> bool {
        match &self.rules.allowed_ids[..] {
            [] => bits.0.iter().any(|&word| word != 0),
            ids => ids.iter().any(|&id| bits.has(id)),
        }
    }
}

impl Guide for SampleGuide {
    fn allowed(&mut self) -> Result<Allowed, SampleError> {
        let rules = self.rules.clone();
        let (size, is_early) = (rules.vocabulary.size(), self.generated < rules.min_tokens);
        let banned = rules.bad_words.iter().filter_map(|word| {
            word.split_last().filter(|(_, start)| self.recent.ends_with(start)).map(|(&id, _)| id)
        });
        let banned: Vec<u32> = banned.collect();
        let (mut bits, forced) = match self.thinking {
            Thinking::Open { tokens, closing }
                if rules.budget.is_some_and(|most| tokens >= most) =>
            {
                let mut bits = Bits::new(size, false);
                bits.set(rules.vocabulary.first_token(&CLOSE[closing..]), true);
                (bits, true)
            }
            _ if rules.grammar.is_some() => (self.grammar_bits()?, false),
            _ if banned.is_empty() && !is_early => return Ok(Allowed::default()),
            _ => (Bits::new(size, true), false),
        };
        bits.set(banned.into_iter().filter(|_| !forced), false);
        if is_early {
            let endings: Vec<_> =
                rules.endings.iter().copied().filter(|&id| bits.has(id)).collect();
            bits.set(endings.iter().copied(), false);
            // `min_tokens` gives way to a match that cannot go on.
            if !self.leaves_a_token(&bits) {
                bits.set(endings, true);
            }
        }
        if !self.leaves_a_token(&bits) {
            return Err(SampleError::DeadEnd(
                "structured_outputs, bad_words, thinking_token_budget and allowed_token_ids \
                 together leave no token"
                    .into(),
            ));
        }
        Ok(Allowed { bits: Some(bits.0), forced })
    }

    fn advance(&mut self, id: u32) {
        self.generated += 1;
        self.follow(id);
    }

    /// With a lexer of its own. Its siblings would otherwise change how much work a mask takes, and so
    /// whether that passes the limit.
    fn start(&self) -> Box<dyn Guide> {
        Box::new(Self { matcher: self.matcher.as_ref().map(Matcher::deep_clone), ..self.clone() })
    }

    fn fork(&self) -> Box<dyn Guide> {
        Box::new(self.clone())
    }
}

impl fmt::Debug for SampleGuide {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("SampleGuide").field("thinking", &self.thinking).finish_non_exhaustive()
    }
}
