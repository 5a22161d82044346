//! Lines whose last token completed several stop strings.
//!
//! The engine takes the string that ends first. A file of version 1 may instead have the one that
//! starts first, and the line does not say which rule wrote it. The tokens are the same under both.

use std::sync::Arc;

use rollick_text::{TextOptions, TextStream, Tokenizer};

use super::Rollout;
use super::sample::StopReason;

impl Rollout {
    /// Gives the line the engine's `text` and `stop_reason`, if it has exactly those of the other
    /// rule. An edited line has neither pair, and stays as it is.
    pub fn restate_stop(&mut self, tokenizer: Option<&Arc<Tokenizer>>) {
        let Self { origin, sample } = self;
        let (Some(tokenizer), Some(text), Some(StopReason::Text(stop)), 2..) =
            (tokenizer, &mut sample.text, &mut sample.stop_reason, origin.params.stop.len())
        else {
            return;
        };
        let options = Arc::new(TextOptions {
            stop: origin.params.stop.clone(),
            min_tokens: origin.params.min_tokens as usize,
            ..TextOptions::default()
        });
        let stream =
            || TextStream::new(tokenizer.clone(), &origin.prompt_token_ids, options.clone());
        let by_start = ending(stream().preferring_first_start(), &sample.token_ids);
        if by_start.is_some_and(|ending| (&ending.0, &ending.1) == (text, stop))
            && let Some(by_end) = ending(stream(), &sample.token_ids)
        {
            (*text, *stop) = by_end;
        }
    }
}

/// The text and its stop string.
fn ending(mut stream: TextStream, token_ids: &[u32]) -> Option<(String, String)> {
    let stop = token_ids.iter().find_map(|&id| Some(stream.push(id).ok()??.to_owned()))?;
    Some((stream.finish(), stop))
}
