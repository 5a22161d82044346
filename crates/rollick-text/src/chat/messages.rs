//! Checks messages, and turns OpenAI's wire forms into those that templates expect.

use minijinja::value::{Serde, Value as Variable};
use serde_json::{Map, Value};

use super::arguments;
use crate::TextError;

pub(super) type Message = Map<String, Value>;

pub(super) fn prepare(messages: &[Value]) -> Result<Vec<Message>, TextError> {
    if messages.is_empty() {
        return Err(TextError::NoMessages);
    }
    (messages.iter().enumerate())
        .map(|(index, m)| prepare_one(m).map_err(|reason| TextError::Message { index, reason }))
        .collect()
}

fn prepare_one(message: &Value) -> Result<Message, String> {
    let mut message = message.as_object().ok_or("a message must be an object")?.clone();
    // As in transformers, a null field is an absent one; a template would print it as "None".
    message.retain(|_, value| !value.is_null());
    if !message.get("role").is_some_and(Value::is_string) {
        return Err("`role` must be a string".into());
    }
    // As in vLLM. Many templates add the content to a string.
    match message.entry("content").or_insert("".into()) {
        Value::String(_) => {}
        content => *content = join_parts(content)?.into(),
    }
    if let Some(calls) = message.get("tool_calls") {
        let calls = calls.as_array().ok_or("`tool_calls` must be a list")?;
        if let Some(index) = calls.iter().position(|call| !call.is_object()) {
            return Err(format!("tool_calls[{index}]: a tool call must be an object"));
        }
        // Templates take the key alone to mean a call.
        if calls.is_empty() {
            message.shift_remove("tool_calls");
        }
    }
    alias_reasoning(&mut message);
    Ok(message)
}

/// What a template sees. Unless it `knows_developer`, that role is the system's.
pub(super) fn variable(message: &Message, knows_developer: bool) -> Variable {
    with_fields(message, |key, value| match (key, value) {
        ("role", _) if value == "developer" && !knows_developer => Some("system".into()),
        ("tool_calls", Value::Array(calls)) => {
            Some(calls.iter().filter_map(Value::as_object).map(call).collect())
        }
        _ => None,
    })
}

/// Templates pass `arguments` to `tojson`, which would encode a JSON string a second time.
fn call(fields: &Message) -> Variable {
    with_fields(fields, |key, value| match (key, value) {
        ("function", Value::Object(function)) => Some(call(function)),
        // The model wrote them, and a refusal would end its episode for good. vLLM empties them too.
        ("arguments", Value::String(_) | Value::Null) => {
            value.as_str().and_then(arguments::parse).or_else(|| arguments::parse("{}"))
        }
        _ => None,
    })
}

fn with_fields(fields: &Message, replace: impl Fn(&str, &Value) -> Option<Variable>) -> Variable {
    Variable::from_pairs(fields.iter().map(|(key, value)| {
        (key.as_str(), replace(key, value).unwrap_or_else(|| Serde(value).into()))
    }))
}

/// One part to a line, as vLLM joins them.
fn join_parts(content: &Value) -> Result<String, String> {
    let parts = content.as_array().ok_or("`content` must be a string or a list of text parts")?;
    let texts = parts.iter().enumerate().map(|(index, part)| {
        part_text(part).map_err(|reason| format!("content[{index}]: {reason}"))
    });
    Ok(texts.collect::<Result<Vec<_>, _>>()?.join("\n"))
}

fn part_text(part: &Value) -> Result<&str, String> {
    if let Some(text) = part.as_str() {
        return Ok(text);
    }
    match part["type"].as_str() {
        Some("text") => part["text"].as_str().ok_or_else(|| "`text` must be a string".into()),
        Some(other) => Err(format!("parts of type `{other}` are not supported, only `text`")),
        None => Err("a part must be an object with a string `type`".into()),
    }
}

/// Reasoning arrives under three names; transformers fills the two that templates read.
fn alias_reasoning(message: &mut Message) {
    let names = ["reasoning_content", "thinking", "reasoning"];
    if let Some(reasoning) = names.iter().find_map(|&name| message.get(name)).cloned() {
        let thinking = message.get("thinking").unwrap_or(&reasoning).clone();
        message.shift_insert(0, "thinking".into(), thinking);
        message.insert("reasoning_content".into(), reasoning);
    }
}
