//! Tells a reply's thinking from its answer, as the text arrives.

const OPEN: &str = "<think>";
const CLOSE: &str = "</think>";

#[derive(Clone, Copy, Debug, PartialEq)]
enum State {
    /// Only whitespace so far. The prompt may have opened the thinking, and the model may again.
    Start {
        opened: bool,
    },
    Thinking,
    Answer,
}

/// Thinking is what lies between a `<think>` that opens the reply and the first `</think>`. How the
/// text is cut into pieces does not matter.
#[derive(Clone, Debug)]
pub struct ReasoningStream {
    state: State,
    keeps_tags: bool,
    /// The whitespace of [`State::Start`].
    space: String,
    /// What may yet become a tag.
    unsettled: String,
}

impl ReasoningStream {
    pub const TAGS: [&str; 2] = [OPEN, CLOSE];

    /// `begun` is the part of the reply that is in the prompt. With `keeps_tags`, the thinking and
    /// the answer add up to the text.
    pub fn new(begun: &str, keeps_tags: bool) -> Self {
        let state = match begun.trim() {
            "" => State::Start { opened: false },
            OPEN => State::Start { opened: true },
            begun if begun.starts_with(OPEN) && !begun.contains(CLOSE) => State::Thinking,
            _ => State::Answer,
        };
        Self { state, keeps_tags, space: String::new(), unsettled: String::new() }
    }

    /// Whether all further text is the answer.
    pub fn is_over(&self) -> bool {
        self.state == State::Answer
    }

    /// The thinking and the answer that `text` settles. With `last`, nothing is held back.
    pub fn push(&mut self, text: &str, last: bool) -> (String, String) {
        let (mut thinking, mut answer) = (String::new(), String::new());
        let all = std::mem::take(&mut self.unsettled) + text;
        let mut rest = all.as_str();
        if let State::Start { opened } = self.state {
            rest = all.trim_start();
            self.space.push_str(&all[..all.len() - rest.len()]);
            if let Some(after) = rest.strip_prefix(OPEN) {
                thinking
                    .extend([self.space.as_str(), OPEN].into_iter().filter(|_| self.keeps_tags));
                (self.state, rest) = (State::Thinking, after);
            } else if last || !OPEN.starts_with(rest) {
                self.state = if opened { State::Thinking } else { State::Answer };
                let side = if opened { &mut thinking } else { &mut answer };
                side.push_str(&self.space);
            }
        }
        if self.state == State::Thinking {
            let (end, is_closed) = before_tag(rest, CLOSE, last);
            thinking.push_str(&rest[..end]);
            rest = &rest[end..];
            if is_closed {
                thinking.extend(self.keeps_tags.then_some(CLOSE));
                (self.state, rest) = (State::Answer, &rest[CLOSE.len()..]);
            }
        }
        match self.state {
            State::Answer => answer.push_str(rest),
            _ => self.unsettled = rest.into(),
        }
        (thinking, answer)
    }
}

/// How much of `text` surely comes before `tag`, and whether the whole tag follows that. Unless
/// this is the `last` of the text, its end may be the tag's start.
pub(crate) fn before_tag(text: &str, tag: &str, last: bool) -> (usize, bool) {
    if let Some(start) = text.find(tag) {
        return (start, true);
    }
    let begun = (1..tag.len()).rev().find(|&len| !last && text.ends_with(&tag[..len]));
    (text.len() - begun.unwrap_or(0), false)
}
