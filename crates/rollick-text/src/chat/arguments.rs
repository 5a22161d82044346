//! The arguments of a tool call in the history, which OpenAI's clients send as JSON in a string.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use minijinja::value::{Object, ObjectRepr, Serde, Value};
use serde_json::value::RawValue;

/// As serde_json has for other JSON.
const MAX_DEPTH: usize = 128;

/// An integer past 64 bits. Python keeps all its digits, where a float would not.
#[derive(Debug)]
pub(super) struct Digits(pub String);

impl Object for Digits {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }

    fn render(self: &Arc<Self>, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// `None` unless `json` is an object.
pub(super) fn parse(json: &str) -> Option<Value> {
    let raw: &RawValue = serde_json::from_str(json).ok()?;
    value_of(raw, MAX_DEPTH).filter(|_| raw.get().starts_with('{'))
}

fn value_of(raw: &RawValue, depth: usize) -> Option<Value> {
    let (json, depth) = (raw.get(), depth.checked_sub(1)?);
    if json.starts_with('{') {
        let mut fields =
            Vec::from_iter(serde_json::from_str::<HashMap<String, &RawValue>>(json).ok()?);
        // The values are slices of `json`, so this is the order in which they were written.
        fields.sort_by_key(|(_, raw)| raw.get().as_ptr());
        let fields = fields.into_iter().map(|(key, raw)| Some((key, value_of(raw, depth)?)));
        return fields.collect::<Option<Vec<_>>>().map(Value::from_pairs);
    }
    if json.starts_with('[') {
        let items: Vec<&RawValue> = serde_json::from_str(json).ok()?;
        return items.into_iter().map(|raw| value_of(raw, depth)).collect();
    }
    let is_integer = json.bytes().all(|byte| byte == b'-' || byte.is_ascii_digit());
    if is_integer && json.parse::<i64>().is_err() && json.parse::<u64>().is_err() {
        return Some(Value::from_object(Digits(json.into())));
    }
    Some(Serde(serde_json::from_str::<serde_json::Value>(json).ok()?).into())
}
