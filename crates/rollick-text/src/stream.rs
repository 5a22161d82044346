use std::mem;
use std::sync::Arc;

use crate::tokenizer::Decoder;
use crate::{TextError, Tokenizer};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TextOptions {
    /// An empty string never matches.
    pub stop: Vec<String>,
    /// Stop strings count once there are more tokens than this.
    pub min_tokens: usize,
    /// A skipped token's text does not count for stop strings either.
    pub skip_special_tokens: bool,
    pub include_stop_str_in_output: bool,
}

impl Default for TextOptions {
    fn default() -> Self {
        Self {
            stop: Vec::new(),
            min_tokens: 0,
            skip_special_tokens: true,
            include_stop_str_in_output: false,
        }
    }
}

/// The text of one completion as its tokens arrive, with stop strings.
///
/// The work for a token depends on that token and the stop strings, never on what came before.
pub struct TextStream {
    tokenizer: Arc<Tokenizer>,
    options: Arc<TextOptions>,
    decoder: Decoder,
    /// Decoded and not yet taken. A later match can start only here.
    text: String,
    tokens: usize,
    /// The index of the stop string that ended the text.
    stopped_by: Option<usize>,
    prefers_first_start: bool,
}

impl TextStream {
    /// The prompt is context only, so that a SentencePiece completion keeps its leading space.
    /// Neither a stop string nor a character can start in it.
    pub fn new(tokenizer: Arc<Tokenizer>, prompt: &[u32], options: Arc<TextOptions>) -> Self {
        let decoder = tokenizer.decoder(prompt, options.skip_special_tokens);
        let (text, tokens, stopped_by) = (String::new(), 0, None);
        Self { tokenizer, options, decoder, text, tokens, stopped_by, prefers_first_start: false }
    }

    /// Of several stop strings in one token, takes the one that starts first, and then the
    /// shortest. Some rollout files were written by this rule.
    pub fn preferring_first_start(self) -> Self {
        Self { prefers_first_start: true, ..self }
    }

    /// Adds a token and returns the stop string that it completed: of several, the one that ends
    /// first, and then the first in the list, as in vLLM. After that, tokens add nothing and the
    /// answer stays.
    pub fn push(&mut self, id: u32) -> Result<Option<&str>, TextError> {
        if self.stopped_by.is_none() {
            let old_len = self.text.len();
            self.decoder.push(&self.tokenizer, id, &mut self.text)?;
            self.tokens += 1;
            if self.tokens > self.options.min_tokens
                && let Some((start, end, index)) = self.first_match_ending_after(old_len)
            {
                self.text.truncate(if self.options.include_stop_str_in_output {
                    end
                } else {
                    start
                });
                self.stopped_by = Some(index);
            }
        }
        Ok(self.stopped_by.map(|index| self.options.stop[index].as_str()))
    }

    /// Text that is final and not yet taken: never half a character, and never what could be the
    /// start of a stop string.
    pub fn take(&mut self) -> String {
        let end = if self.stopped_by.is_some() { self.text.len() } else { self.final_len() };
        let unsettled = self.text.split_off(end);
        mem::replace(&mut self.text, unsettled)
    }

    /// All the text not yet taken, cut at the stop match if there was one.
    pub fn finish(mut self) -> String {
        if self.stopped_by.is_none() {
            self.decoder.finish(&mut self.text);
        }
        self.text
    }

    /// The match's start, its end and the stop string's index.
    fn first_match_ending_after(&self, old_len: usize) -> Option<(usize, usize, usize)> {
        let stops = self.options.stop.iter().enumerate().filter(|(_, stop)| !stop.is_empty());
        let matches = stops.filter_map(|(index, stop)| {
            let from = self.first_start_past(old_len, stop);
            let start = from + self.text[from..].find(stop)?;
            Some((start, start + stop.len(), index))
        });
        if self.prefers_first_start {
            matches.min()
        } else {
            matches.min_by_key(|&(_, end, index)| (end, index))
        }
    }

    /// Where the longest tail that could still grow into a stop string begins.
    fn final_len(&self) -> usize {
        let len = self.text.len();
        let starts = self.options.stop.iter().filter_map(|stop| {
            (self.first_start_past(len, stop)..len)
                .find(|&start| self.text.get(start..).is_some_and(|tail| stop.starts_with(tail)))
        });
        starts.min().unwrap_or(len)
    }

    /// The first place from which `stop` would reach past `offset`.
    fn first_start_past(&self, offset: usize, stop: &str) -> usize {
        self.text.ceil_char_boundary((offset + 1).saturating_sub(stop.len()))
    }
}
