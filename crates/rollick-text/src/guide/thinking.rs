//! Where a sample is in its thinking, token by token. It agrees with [`ReasoningStream`].

use super::vocabulary::Vocabulary;
use crate::{ReasoningStream, Tokenizer};

pub(super) const OPEN: &[u8] = ReasoningStream::TAGS[0].as_bytes();
pub(super) const CLOSE: &[u8] = ReasoningStream::TAGS[1].as_bytes();

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Thinking {
    /// So far there is only whitespace, and then this many bytes of the opening tag.
    Start {
        opening: usize,
    },
    /// It has thought for `tokens`, which end with `closing` bytes of the closing tag.
    Open {
        tokens: u32,
        closing: usize,
    },
    Over,
}

impl Thinking {
    const START: Self = Self::Start { opening: 0 };

    /// The state after a prompt, which is open if its last turn leaves a thought open.
    pub fn after(prompt: &[u32], vocabulary: &Vocabulary) -> Self {
        let ends_turn = |&id: &u32| vocabulary.is_special(id) && vocabulary.bytes(id) != OPEN;
        let turn = prompt.rsplit(ends_turn).next().unwrap_or_default();
        // In a prompt, a thought may open after any text.
        let read = |state: Self, &byte: &u8| match state.read(byte) {
            Self::Over => Self::Start { opening: usize::from(byte == OPEN[0]) },
            next => next,
        };
        let take = |state: Self, &id: &u32| vocabulary.bytes(id).iter().fold(state.counted(), read);
        match turn.iter().fold(Self::START, take) {
            open @ Self::Open { .. } if !only_names_the_tag(turn, vocabulary) => open,
            _ => Self::START,
        }
    }

    pub fn advance(self, token: &[u8]) -> Self {
        token.iter().fold(self.counted(), |state, &byte| state.read(byte))
    }

    /// Whether the token ends the thinking and has text after that.
    pub fn is_overrun_by(self, token: &[u8]) -> bool {
        token.split_last().is_some_and(|(_, rest)| self.advance(rest) == Self::Over)
    }

    fn counted(self) -> Self {
        match self {
            Self::Open { tokens, closing } => Self::Open { tokens: tokens + 1, closing },
            other => other,
        }
    }

    fn read(self, byte: u8) -> Self {
        match self {
            Self::START if byte.is_ascii_whitespace() => self,
            Self::Start { opening } if byte != OPEN[opening] => Self::Over,
            Self::Start { opening } if opening + 1 < OPEN.len() => {
                Self::Start { opening: opening + 1 }
            }
            Self::Start { .. } => Self::Open { tokens: 0, closing: 0 },
            Self::Open { tokens, closing } if byte != CLOSE[closing] => {
                Self::Open { tokens, closing: usize::from(byte == CLOSE[0]) }
            }
            Self::Open { tokens, closing } if closing + 1 < CLOSE.len() => {
                Self::Open { tokens, closing: closing + 1 }
            }
            Self::Open { .. } | Self::Over => Self::Over,
        }
    }
}

/// Whether the last opening tag is in the middle of a sentence, as in an instruction.
fn only_names_the_tag(turn: &[u32], vocabulary: &Vocabulary) -> bool {
    let bytes: Vec<u8> = turn.iter().flat_map(|&id| vocabulary.bytes(id)).copied().collect();
    String::from_utf8_lossy(&bytes).rsplit_once(ReasoningStream::TAGS[0]).is_some_and(
        |(before, after)| {
            let in_sentence = |last: char| last.is_alphanumeric() || ",\"'`(".contains(last);
            before.trim_end_matches(' ').ends_with(in_sentence) && !after.trim().is_empty()
        },
    )
}

impl Tokenizer {
    /// Whether the tag that opens a thought is a token of its own, as in models that think.
    pub fn has_thinking_tags(&self) -> bool {
        self.encode(ReasoningStream::TAGS[0], false).is_ok_and(|ids| ids.len() == 1)
    }
}
