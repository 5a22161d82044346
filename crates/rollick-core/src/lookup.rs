//! Drafts by lookup: what followed the last time that a sample's latest tokens came up, in its prompt,
//! in itself or in another sample of that prompt.

use std::collections::VecDeque;
use std::sync::Arc;

use crate::{Slot, SlotInit};

/// A match is followed back this far.
const MAX_MATCH: usize = 16;
/// How many tokens one search passes, the sample's own first. That takes well under a step.
const MAX_SEARCHED: usize = 1 << 16;
/// What is kept of samples whose slots went to others.
const MAX_PAST_SAMPLES: usize = 1024;
const MAX_PAST_TOKENS: usize = 1 << 20;

/// A token that may come next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Guess {
    pub token: u32,
    /// How many tokens before it are the same in both places.
    pub matched: usize,
}

struct Text {
    group: u64,
    prompt: Arc<[u32]>,
    output: Vec<u32>,
}

/// The tokens of an executor's samples.
#[derive(Default)]
pub struct Lookup {
    slots: Vec<Option<Text>>,
    /// Groups and outputs, the latest first.
    past: VecDeque<(u64, Vec<u32>)>,
    past_tokens: usize,
}

impl Lookup {
    pub fn begin(&mut self, init: &SlotInit) {
        if self.slots.len() <= init.slot {
            self.slots.resize_with(init.slot + 1, || None);
        }
        let text =
            Text { group: init.group, prompt: init.prompt.clone(), output: init.output.clone() };
        if let Some(Text { group, output, .. }) = self.slots[init.slot].replace(text) {
            self.past_tokens += output.len();
            self.past.push_front((group, output));
        }
        while self.past.len() > MAX_PAST_SAMPLES || self.past_tokens > MAX_PAST_TOKENS {
            self.past_tokens -= self.past.pop_back().expect("it has tokens").1.len();
        }
    }

    pub fn push(&mut self, slot: Slot, token: u32) {
        self.slots[slot].as_mut().expect("the slot was initialized").output.push(token);
    }

    /// Up to `most` tokens to follow the sample and then `drafts`. They go on from the longest match, and
    /// of equal ones from the latest.
    pub fn guess(&self, slot: Slot, drafts: &[u32], most: usize) -> Vec<Guess> {
        let own = self.slots[slot].as_ref().expect("the slot was initialized");
        let backwards =
            [drafts, &own.output, &own.prompt].into_iter().flat_map(|part| part.iter().rev());
        let recent: Vec<u32> = backwards.take(MAX_MATCH).copied().collect();
        let others = self.slots.iter().flatten().filter(|&other| !std::ptr::eq(other, own));
        let others = others.map(|other| (other.group, &other.output[..]));
        let others = others.chain(self.past.iter().map(|(group, output)| (*group, &output[..])));
        let siblings = others.filter(|&(group, _)| group == own.group).map(|(_, output)| output);

        let (mut matched, mut rest, mut budget) = (0, &[][..], MAX_SEARCHED);
        'search: for text in [&own.output[..], &own.prompt].into_iter().chain(siblings) {
            let text = &text[text.len().saturating_sub(budget)..];
            budget -= text.len();
            for end in (1..text.len()).rev().filter(|&end| text[end - 1] == recent[0]) {
                let same =
                    text[..end].iter().rev().zip(&recent).take_while(|(a, b)| a == b).count();
                if same > matched {
                    (matched, rest) = (same, &text[end..]);
                }
                if matched == recent.len() {
                    break 'search;
                }
            }
        }
        let guess = |(&token, matched)| Guess { token, matched };
        rest.iter().take(most).zip(matched..).map(guess).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Limits, SamplingParams};

    fn begin(lookup: &mut Lookup, slot: Slot, group: u64, prompt: &[u32], output: &[u32]) {
        let limits = Limits { vocab_size: 99, max_model_len: 99, eos_token_ids: vec![] };
        let selection = Arc::new(SamplingParams::default().select(&limits, 1).unwrap());
        let (prompt, output) = (prompt.into(), output.into());
        lookup.begin(&SlotInit { slot, selection, seed: 0, group, prompt, output });
    }

    fn guess(lookup: &Lookup, drafts: &[u32]) -> Vec<(u32, usize)> {
        lookup.guess(0, drafts, 2).iter().map(|guess| (guess.token, guess.matched)).collect()
    }

    #[test]
    fn the_longest_match_wins_in_the_prompt_the_sample_or_its_own_group() {
        let mut lookup = Lookup::default();
        begin(&mut lookup, 0, 7, &[1, 2, 3, 4, 5], &[9]);
        assert_eq!(guess(&lookup, &[]), []);
        assert_eq!(guess(&lookup, &[1, 2]), [(3, 2), (4, 3)]);
        [2, 8, 6, 2].into_iter().for_each(|token| lookup.push(0, token));
        assert_eq!(guess(&lookup, &[]), [(8, 1), (6, 2)]);

        begin(&mut lookup, 1, 7, &[1, 2, 3, 4, 5], &[6, 2, 50]);
        assert_eq!(guess(&lookup, &[]), [(50, 2)]);
        // The sibling has ended, and a sample of another prompt matches better.
        begin(&mut lookup, 1, 8, &[1], &[8, 6, 2, 60]);
        assert_eq!(guess(&lookup, &[]), [(50, 2)]);
    }
}
