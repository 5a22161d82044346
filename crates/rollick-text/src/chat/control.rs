//! `sanitize_control_tokens`: a control token that a message only quotes is encoded as plain text.
//!
//! Each one is put between two private characters before the template runs. They are those that
//! transformers uses, so a template that compares, cuts or escapes the text does the same here.

use std::cmp::Reverse;

use minijinja::value::{Value, ValueKind};
use regex::Regex;
use tokenizers::AddedToken;

const OPEN: char = '\u{F0000}';
const CLOSE: char = '\u{F0001}';
const QUOTES: [char; 2] = [OPEN, CLOSE];

/// Finds one template's control tokens.
pub(super) struct Quoter(Regex);

impl Quoter {
    /// The special tokens, and the other added ones that are `listed`. Without a list, those that
    /// the template spells out in one of its `literals`.
    pub fn new(
        added: &[AddedToken],
        listed: Option<&[String]>,
        literals: &[String],
    ) -> Result<Self, regex::Error> {
        let is_control = |text: &String| match listed {
            Some(listed) => listed.contains(text),
            None => !text.trim().is_empty() && literals.iter().any(|all| all.contains(text)),
        };
        let mut tokens =
            Vec::from_iter(added.iter().filter(|t| t.special || is_control(&t.content)));
        tokens.sort_by_key(|token| Reverse(token.content.len()));
        let patterns = tokens.iter().map(|token| regex::escape(&token.content));
        // No text has this, and an empty pattern would match everywhere.
        let patterns = Vec::from_iter(patterns.chain([OPEN.into()]));
        Regex::new(&patterns.join("|")).map(Self)
    }

    /// Every string in `value` but the keys. Quotes that are there already could forge a pair.
    pub fn quote(&self, value: &Value) -> Value {
        let items = || value.try_iter().into_iter().flatten();
        match (value.as_str(), value.kind()) {
            (Some(text), _) => {
                let quoted = |found: &regex::Captures| format!("{OPEN}{}{CLOSE}", &found[0]);
                self.0.replace_all(&text.replace(QUOTES, ""), quoted).into_owned().into()
            }
            (_, ValueKind::Seq) => items().map(|item| self.quote(&item)).collect(),
            (_, ValueKind::Map) => Value::from_pairs(items().map(|key| {
                let item = value.get_item(&key).unwrap_or_default();
                (key, self.quote(&item))
            })),
            _ => value.clone(),
        }
    }
}

/// The pieces of a rendered chat, each with whether it stands between a pair of quotes. A quote
/// that the template parted from its twin still ends a piece.
pub(crate) fn pieces(text: &str) -> impl Iterator<Item = (&str, bool)> {
    text.split_inclusive(QUOTES).scan(false, |is_open, piece| {
        let is_quoted = *is_open && piece.ends_with(CLOSE);
        *is_open = piece.ends_with(OPEN);
        Some((piece.trim_end_matches(QUOTES), is_quoted))
    })
}
