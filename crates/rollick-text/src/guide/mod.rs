//! Guides: the masks of grammars, bad words and thinking budgets.

mod gbnf;
mod grammar;
mod sample;
mod thinking;
mod tools;
mod vocabulary;
mod xml;

use std::sync::{Arc, OnceLock};

use rollick_core::{Guide, Limits, RequestError, SamplingParams, Selection};

use self::grammar::Compiler;
use self::sample::{Rules, SampleGuide};
use self::thinking::Thinking;
pub use self::tools::{ToolChoice, tool_grammar};
use self::vocabulary::Vocabulary;
use crate::Tokenizer;

/// Makes the guides of one model's requests.
pub struct Guides {
    tokenizer: Arc<Tokenizer>,
    limits: Limits,
    /// Made for the first request that needs it, since most runs never do.
    compiler: OnceLock<Result<Compiler, String>>,
}

impl Guides {
    pub fn new(tokenizer: Arc<Tokenizer>, limits: Limits) -> Self {
        Self { tokenizer, limits, compiler: OnceLock::new() }
    }

    /// Gives `selection` the guide that `params` ask for, if any. A new grammar is compiled here.
    pub fn attach(
        &self,
        params: &SamplingParams,
        prompt: &[u32],
        selection: &mut Selection,
    ) -> Result<(), RequestError> {
        let Some(param) = params.guided_by() else { return Ok(()) };
        let refusal = |problem| RequestError { param, problem };
        let compiler = self
            .compiler
            .get_or_init(|| Compiler::new(Vocabulary::new(&self.tokenizer, &self.limits)?));
        let compiler = compiler.as_ref().map_err(|cause| {
            refusal(format!("cannot be used with this model's tokenizer: {cause}"))
        })?;
        let structure = params.structured_outputs.as_ref();
        let grammar = structure.map(|own| compiler.matcher(own)).transpose().map_err(refusal)?;
        if grammar.is_some() && selection.early_masked_ids.is_empty() {
            return Err(refusal("needs an EOS id or a stop id, to end a whole match".into()));
        }
        let begun = structure.map_or(0, |own| own.begun_tokens as usize);
        let (before, begun) =
            prompt.split_at(prompt.len().checked_sub(begun).ok_or_else(|| {
                refusal(format!("has more begun_tokens than the prompt's {}", prompt.len()))
            })?);

        let vocabulary = compiler.vocabulary.clone();
        let budget = params.thinking_token_budget;
        let thinks = structure.and_then(|own| own.after_thinking).unwrap_or(budget.is_some());
        let thinking = if thinks { Thinking::after(before, &vocabulary) } else { Thinking::Over };
        let rules = Rules {
            vocabulary,
            grammar,
            budget,
            bad_words: self.spellings(&params.bad_words)?,
            allowed_ids: selection.allowed_ids.clone(),
            // The guide masks these for `min_tokens`, since it knows when nothing else is left.
            endings: std::mem::take(&mut selection.early_masked_ids),
            min_tokens: selection.min_tokens,
        };
        let mut guide = SampleGuide::new(rules, thinking, before);
        for &id in begun {
            guide.follow(id);
        }
        if !begun.is_empty() && guide.allowed().is_err() {
            return Err(refusal("does not allow the prompt's begun_tokens".into()));
        }
        selection.guide = Some(Box::new(guide));
        Ok(())
    }

    /// The tokens of each word, at the start of a text and after a space.
    fn spellings(&self, words: &[String]) -> Result<Vec<Vec<u32>>, RequestError> {
        let refusal = |problem| RequestError { param: "bad_words", problem };
        let mut all = Vec::new();
        for word in words {
            let bare = word.trim_start_matches(' ');
            let forms = match bare.trim() {
                "" => vec![word.clone()],
                _ => vec![bare.into(), format!(" {bare}")],
            };
            for form in forms {
                let ids = (self.tokenizer.encode(&form, false))
                    .map_err(|error| refusal(format!("has {word:?}: {error}")))?;
                if ids.is_empty() {
                    return Err(refusal(format!("has {word:?}, which has no tokens")));
                }
                if ids.iter().all(|&id| (id as usize) < self.limits.vocab_size) {
                    all.push(ids);
                }
            }
        }
        Ok(all)
    }
}
