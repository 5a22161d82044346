//! Checks messages, and turns OpenAI's wire forms into those that templates expect.

use serde_json::{Map, Value};

use crate::TextError;

type Message = Map<String, Value>;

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
    match message.get_mut("content") {
        None | Some(Value::String(_)) => {}
        Some(content) => *content = join_parts(content)?.into(),
    }
    if let Some(calls) = message.get_mut("tool_calls") {
        let calls = calls.as_array_mut().ok_or("`tool_calls` must be a list")?;
        for (index, call) in calls.iter_mut().enumerate() {
            parse_arguments(call).map_err(|reason| format!("tool_calls[{index}]: {reason}"))?;
        }
    }
    alias_reasoning(&mut message);
    Ok(message)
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

/// Templates pass `arguments` to `tojson`, which would encode a JSON string a second time.
fn parse_arguments(call: &mut Value) -> Result<(), String> {
    if !call.is_object() {
        return Err("a tool call must be an object".into());
    }
    let path = if call.get("function").is_some() { "/function/arguments" } else { "/arguments" };
    if let Some(arguments) = call.pointer_mut(path)
        && let Some(text) = arguments.as_str()
    {
        // Clients send "" for a call without arguments.
        let text = if text.trim().is_empty() { "{}" } else { text };
        *arguments = serde_json::from_str(text)
            .map(Value::Object)
            .map_err(|error| format!("`arguments` is not a JSON object: {error}"))?;
    }
    Ok(())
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
