//! Finds where each part of a call ends. It goes on from where it stopped, so time is linear.

use std::ops::Range;

use super::xml;
use crate::reasoning::before_tag;

const MAX_NAME_BYTES: usize = 256;

/// Whitespace may come before each.
#[derive(Clone, Copy)]
pub(super) enum Part {
    Tag(&'static str),
    /// A tag that the end of the text may cut off, as a stop string does.
    Closing(&'static str),
    Name,
    /// An object or a list. Tags inside its strings are text.
    Json,
    /// XML parameters, up to the end of their function.
    Parameters,
}

pub(super) enum Scan<'a> {
    More,
    /// This many bytes are content, and another call may open after them.
    Broken(usize),
    /// The call's length, and the text of each part.
    Whole(usize, Vec<&'a str>),
}

/// Why a part has no end.
enum Unended {
    SoFar,
    Never,
}

pub(super) struct Scanner {
    parts: &'static [Part],
    /// The length of the tag that opened the call.
    opening: usize,
    done: Vec<Range<usize>>,
    /// Of the current part, once the whitespace before it is over.
    start: Option<usize>,
    /// Everything before this has been read.
    at: usize,
    depth: usize,
    in_string: bool,
    escaped: bool,
}

impl Scanner {
    pub fn new(parts: &'static [Part], opening: usize) -> Self {
        let (done, start, at) = (Vec::new(), None, opening);
        Self { parts, opening, done, start, at, depth: 0, in_string: false, escaped: false }
    }

    /// `text` starts with the call, and only grows from one time to the next.
    pub fn advance<'a>(&mut self, text: &'a str, last: bool) -> Scan<'a> {
        while let Some(&part) = self.parts.get(self.done.len()) {
            if self.start.is_none() {
                self.at = text.len() - text[self.at..].trim_start().len();
                if self.at == text.len() && !last {
                    return Scan::More;
                }
            }
            let start = *self.start.get_or_insert(self.at);
            match self.end_of(part, text, start, last) {
                Ok(end) => {
                    self.done.push(start..end);
                    (self.start, self.at) = (None, end);
                }
                Err(Unended::SoFar) if !last => return Scan::More,
                // A later call with parameters would have ended these too.
                Err(Unended::SoFar) if matches!(part, Part::Parameters) => {
                    return Scan::Broken(text.len());
                }
                Err(_) => return Scan::Broken(self.opening.max(1)),
            }
        }
        Scan::Whole(self.at, self.done.iter().map(|span| &text[span.clone()]).collect())
    }

    fn end_of(
        &mut self,
        part: Part,
        text: &str,
        start: usize,
        last: bool,
    ) -> Result<usize, Unended> {
        let own = &text[start..];
        match part {
            Part::Closing(tag) if last && tag.starts_with(own) => Ok(text.len()),
            Part::Tag(tag) | Part::Closing(tag) => expect(own, &[tag]).map(|_| start + tag.len()),
            Part::Name => {
                let end = own.bytes().take(MAX_NAME_BYTES).position(|b| b"<>[]\n".contains(&b));
                match end {
                    Some(len @ 1..) => Ok(start + len),
                    None if own.len() < MAX_NAME_BYTES => Err(Unended::SoFar),
                    _ => Err(Unended::Never),
                }
            }
            Part::Json => expect(own, &["{", "["]).and_then(|_| self.end_of_json(text)),
            Part::Parameters => match expect(own, &[xml::OPEN, xml::END])? {
                xml::END => Ok(start),
                _ => self.end_of_parameters(text),
            },
        }
    }

    /// It only follows strings and brackets. A parser reads the whole value afterwards.
    fn end_of_json(&mut self, text: &str) -> Result<usize, Unended> {
        for &byte in &text.as_bytes()[self.at..] {
            self.at += 1;
            match byte {
                _ if self.escaped => self.escaped = false,
                b'"' => self.in_string = !self.in_string,
                _ if self.in_string => self.escaped = byte == b'\\',
                b'{' | b'[' => self.depth += 1,
                b'}' | b']' if self.depth == 1 => return Ok(self.at),
                b'}' | b']' => self.depth -= 1,
                _ if b" \t\r\n,:0123456789+-.Etruefalsn".contains(&byte) => {}
                _ => return Err(Unended::Never),
            }
        }
        Err(Unended::SoFar)
    }

    fn end_of_parameters(&mut self, text: &str) -> Result<usize, Unended> {
        loop {
            let (before, is_there) = before_tag(&text[self.at..], xml::END, false);
            self.at += before;
            if !is_there {
                return Err(Unended::SoFar);
            }
            if text[..self.at].trim_end().ends_with(xml::CLOSE) {
                return Ok(self.at);
            }
            self.at += xml::END.len();
        }
    }
}

/// The tag that `text` starts with.
fn expect(text: &str, tags: &[&'static str]) -> Result<&'static str, Unended> {
    let may_come = tags.iter().any(|tag| tag.starts_with(text));
    let unended = if may_come { Unended::SoFar } else { Unended::Never };
    tags.iter().copied().find(|tag| text.starts_with(tag)).ok_or(unended)
}
