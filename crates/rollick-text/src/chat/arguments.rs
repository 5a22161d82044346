//! The arguments of a tool call in the history, with every number as it was written.
//!
//! A `serde_json::Value` would round a long integer. So arguments stay JSON in a string, the form
//! that OpenAI's clients send, until they become the template's own values.

use std::collections::HashMap;
use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use minijinja::value::{Object, ObjectRepr, Serde, Value};
use serde::de::Error as _;
use serde::{Deserialize, Deserializer};
use serde_json::Value as Json;
use serde_json::value::RawValue;

/// As serde_json has for other JSON.
const MAX_DEPTH: usize = 128;

/// A list of chat messages, read from JSON with no change to the arguments of its tool calls.
#[derive(Clone, Debug)]
pub struct Messages(pub Vec<Json>);

impl Deref for Messages {
    type Target = [Json];

    fn deref(&self) -> &[Json] {
        &self.0
    }
}

impl<'de> Deserialize<'de> for Messages {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let messages = Vec::<Box<RawValue>>::deserialize(deserializer)?;
        let messages = messages.iter().map(|raw| read(raw, Place::Message));
        messages.collect::<Result<_, _>>().map(Self).map_err(D::Error::custom)
    }
}

/// The way from a message to its arguments.
#[derive(Clone, Copy)]
enum Place {
    Message,
    Calls,
    Call,
    Function,
    Arguments,
    Elsewhere,
}

fn read(raw: &RawValue, place: Place) -> serde_json::Result<Json> {
    let json = raw.get();
    match (place, json.as_bytes()) {
        (Place::Arguments, _) if parse(json).is_some() => Ok(json.into()),
        (Place::Calls, [b'[', ..]) => {
            let calls: Vec<&RawValue> = serde_json::from_str(json)?;
            calls.into_iter().map(|call| read(call, Place::Call)).collect()
        }
        (Place::Message | Place::Call | Place::Function, [b'{', ..]) => {
            let fields = fields(json)?.into_iter().map(|(key, raw)| {
                let inner = match (place, key.as_str()) {
                    (Place::Message, "tool_calls") => Place::Calls,
                    (Place::Call, "function") => Place::Function,
                    (Place::Call | Place::Function, "arguments") => Place::Arguments,
                    _ => Place::Elsewhere,
                };
                Ok((key, read(raw, inner)?))
            });
            fields.collect()
        }
        _ => serde_json::from_str(json),
    }
}

/// In the order in which they were written.
fn fields(object: &str) -> serde_json::Result<Vec<(String, &RawValue)>> {
    let mut fields = Vec::from_iter(serde_json::from_str::<HashMap<String, &RawValue>>(object)?);
    // The values are slices of `object`.
    fields.sort_by_key(|(_, raw)| raw.get().as_ptr());
    Ok(fields)
}

/// JSON that has no value in Rust: an integer past 64 bits, a float past the range of f64, or a
/// string with half of a surrogate pair.
#[derive(Debug)]
pub(super) struct Verbatim(pub String);

impl Object for Verbatim {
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
        let fields = fields(json).ok()?.into_iter();
        let fields = fields.map(|(key, raw)| Some((key, value_of(raw, depth)?)));
        return fields.collect::<Option<Vec<_>>>().map(Value::from_pairs);
    }
    if json.starts_with('[') {
        let items: Vec<&RawValue> = serde_json::from_str(json).ok()?;
        return items.into_iter().map(|raw| value_of(raw, depth)).collect();
    }
    let value = if json.bytes().all(|byte| byte == b'-' || byte.is_ascii_digit()) {
        json.parse::<i64>().map(Value::from).or(json.parse::<u64>().map(Value::from)).ok()
    } else {
        serde_json::from_str::<Json>(json).ok().map(|value| Serde(value).into())
    };
    Some(value.unwrap_or_else(|| Value::from_object(Verbatim(json.into()))))
}
