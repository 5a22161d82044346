//! Calls in JSON. Arguments stay text, since a parsed number could lose digits.

use serde::Deserialize;
use serde_json::value::RawValue;

use super::ToolCall;

#[derive(Deserialize)]
struct Written<'a> {
    name: String,
    #[serde(borrow, alias = "parameters")]
    arguments: Option<&'a RawValue>,
}

pub(super) fn call(json: &str) -> Option<ToolCall> {
    // serde would take a list for a struct.
    let written: Written = serde_json::from_str(object(json)?).ok()?;
    let arguments = arguments(written.arguments.map_or("{}", RawValue::get))?;
    Some(ToolCall { name: written.name, arguments })
}

pub(super) fn calls(json: &str) -> Option<Vec<ToolCall>> {
    let list: Vec<&RawValue> = serde_json::from_str(json).ok()?;
    let calls: Option<Vec<_>> = list.into_iter().map(|item| call(item.get())).collect();
    calls.filter(|calls| !calls.is_empty())
}

/// An object, or a string that holds one.
pub(super) fn arguments(json: &str) -> Option<String> {
    let inner = serde_json::from_str::<String>(json).ok();
    object(inner.as_deref().unwrap_or(json)).map(String::from)
}

fn object(json: &str) -> Option<&str> {
    serde_json::from_str::<&RawValue>(json).ok().map(RawValue::get).filter(|j| j.starts_with('{'))
}
