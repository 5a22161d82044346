//! The narrowest Parquet type that holds every value of a key without loss.

use std::collections::HashSet;

use anyhow::{Result, ensure};
use serde_json::value::RawValue;

use crate::cli::lines::Entries;

/// Past these, an object is data and not a record: its keys may differ in every line.
const MAX_KEYS: usize = 256;
const MAX_COLUMNS: usize = 1024;
/// Readers walk a schema by recursion, and limit its depth.
const MAX_DEPTH: usize = 16;

/// The largest integer below which an f64 holds them all.
const EXACT_IN_F64: u64 = 1 << 53;

/// The keys of a line whose numbers are f32.
const SINGLE_PRECISION: [&str; 8] = [
    "prompt_entropy",
    "prompt_token_id_logprobs",
    "logprobs",
    "top_logprobs",
    "prompt_logprobs",
    "prompt_top_logprobs",
    "token_id_logprobs",
    "entropy",
];

/// Keys whose values have no one type. They are JSON in every file, so that shards agree.
const ALWAYS_JSON: [&[&str]; 3] =
    [&["stop_reason"], &["params", "logit_bias"], &["params", "structured_outputs"]];

/// One level of a JSON value.
pub enum Node<'a> {
    Null,
    Bool(bool),
    Integer(i64),
    Float(f64),
    Text(String),
    List(Vec<&'a RawValue>),
    Object(Vec<(String, &'a RawValue)>),
    /// What only JSON can hold: a huge number, half a surrogate pair, or a key that is repeated.
    Other,
}

impl<'a> Node<'a> {
    /// `json` is valid, and has no space around it.
    pub fn parse(json: &'a str) -> Self {
        let node = match json.as_bytes()[0] {
            b'n' => Some(Self::Null),
            b't' | b'f' => Some(Self::Bool(json == "true")),
            b'"' => serde_json::from_str(json).ok().map(Self::Text),
            b'[' => serde_json::from_str(json).ok().map(Self::List),
            b'{' => serde_json::from_str(json).ok().and_then(|Entries::<&RawValue>(entries)| {
                let keys: HashSet<_> = entries.iter().map(|(key, _)| key).collect();
                (keys.len() == entries.len()).then_some(Self::Object(entries))
            }),
            _ if json.contains(['.', 'e', 'E']) => {
                json.parse().ok().filter(|value: &f64| value.is_finite()).map(Self::Float)
            }
            _ => json.parse().ok().map(Self::Integer),
        };
        node.unwrap_or(Self::Other)
    }
}

pub enum Shape {
    /// No value has been seen.
    Null,
    Bool,
    Integer {
        exact_in_f64: bool,
    },
    Single,
    Double,
    Text,
    List(Box<Shape>),
    Struct(Vec<(String, Shape)>),
    /// The values' JSON text.
    Json,
}

impl Shape {
    pub fn admit_line(&mut self, line: &str) -> Result<()> {
        self.admit(line, &mut Vec::new(), 0);
        ensure!(
            matches!(self, Self::Struct(_)),
            "it has a key twice, or the lines have over {MAX_KEYS} different keys"
        );
        Ok(())
    }

    /// How many of Parquet's columns it takes.
    pub fn columns(&self) -> usize {
        match self {
            Self::List(item) => item.columns(),
            Self::Struct(members) => members.iter().map(|(_, m)| m.columns()).sum::<usize>().max(1),
            _ => 1,
        }
    }

    /// Widens the shape to hold `json`, which is under the keys of `path`.
    fn admit(&mut self, json: &str, path: &mut Vec<String>, depth: usize) {
        let node = Node::parse(json);
        let is_single = || path.first().is_some_and(|key| SINGLE_PRECISION.contains(&key.as_str()));
        *self =
            match (std::mem::replace(self, Self::Null), node) {
                (Self::Null, _) if ALWAYS_JSON.iter().any(|keys| path == keys) => Self::Json,
                (shape, Node::Null) => shape,
                (Self::Null | Self::Bool, Node::Bool(_)) => Self::Bool,
                (Self::Null | Self::Text, Node::Text(_)) => Self::Text,
                (Self::Null | Self::Integer { exact_in_f64: true }, Node::Integer(value)) => {
                    Self::Integer { exact_in_f64: value.unsigned_abs() <= EXACT_IN_F64 }
                }
                (shape @ Self::Integer { .. }, Node::Integer(_)) => shape,
                (Self::Null | Self::Integer { exact_in_f64: true }, Node::Float(_)) => {
                    if is_single() { Self::Single } else { Self::Double }
                }
                (shape @ (Self::Single | Self::Double), Node::Float(_)) => shape,
                (shape @ (Self::Single | Self::Double), Node::Integer(value))
                    if value.unsigned_abs() <= EXACT_IN_F64 =>
                {
                    shape
                }
                _ if depth > MAX_DEPTH => Self::Json,
                (Self::Null, Node::List(items)) => {
                    Self::list(Box::new(Self::Null), &items, path, depth)
                }
                (Self::List(item), Node::List(items)) => Self::list(item, &items, path, depth),
                (Self::Null, Node::Object(entries)) => {
                    Self::object(Vec::new(), entries, path, depth)
                }
                (Self::Struct(members), Node::Object(entries)) => {
                    Self::object(members, entries, path, depth)
                }
                _ => Self::Json,
            };
    }

    fn list(
        mut item: Box<Self>,
        items: &[&RawValue],
        path: &mut Vec<String>,
        depth: usize,
    ) -> Self {
        for value in items {
            item.admit(value.get(), path, depth + 1);
        }
        Self::List(item)
    }

    fn object(
        mut members: Vec<(String, Self)>,
        entries: Vec<(String, &RawValue)>,
        path: &mut Vec<String>,
        depth: usize,
    ) -> Self {
        for (key, value) in entries {
            let at = members.iter().position(|(name, _)| *name == key).unwrap_or_else(|| {
                members.push((key.clone(), Self::Null));
                members.len() - 1
            });
            if members.len() > MAX_KEYS {
                return Self::Json;
            }
            path.push(key);
            members[at].1.admit(value.get(), path, depth + 1);
            path.pop();
        }
        let shape = Self::Struct(members);
        if depth > 0 && shape.columns() > MAX_COLUMNS { Self::Json } else { shape }
    }
}
