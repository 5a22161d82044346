//! Finds tool calls in an assistant's text, as it arrives.

use std::mem;
use std::sync::Arc;

use serde_json::{Map, Value};

const OPEN: &str = "<tool_call>";
const CLOSE: &str = "</tool_call>";

/// What stands between `<tool_call>` and `</tool_call>`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ToolFormat {
    /// `{"name": ..., "arguments": ...}`, as in Hermes, Qwen2.5 and Qwen3.
    Hermes,
    /// `<function=name>` with a `<parameter=name>` for each argument, as in Qwen3-Coder.
    QwenXml,
}

impl ToolFormat {
    pub(crate) fn of_template(source: &str) -> Option<Self> {
        // GLM has the same outer tags around a third format.
        let tagged = source.contains(OPEN) && !source.contains("<arg_key>");
        tagged.then(|| if source.contains("<function=") { Self::QwenXml } else { Self::Hermes })
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ToolCall {
    pub name: String,
    /// A JSON object.
    pub arguments: String,
}

/// Splits text into content and calls. How the text is cut into pieces does not matter, and what
/// is not a whole, well-formed call stays content.
pub struct ToolCallStream {
    format: ToolFormat,
    /// Their schemas say which XML parameters are strings.
    tools: Arc<[Value]>,
    /// Text that may yet turn out to be a call.
    held: String,
    /// How much of an open call is known not to end it.
    searched: usize,
    /// Whitespace since the last call, if nothing else has come. Before another, it is only layout.
    gap: Option<String>,
}

impl ToolCallStream {
    pub fn new(format: ToolFormat, tools: Arc<[Value]>) -> Self {
        Self { format, tools, held: String::new(), searched: 0, gap: None }
    }

    /// The content and calls that `text` settles. With `last`, nothing is held back.
    pub fn push(&mut self, text: &str, last: bool) -> (String, Vec<ToolCall>) {
        let (mut content, mut calls) = (String::new(), Vec::new());
        let all = mem::take(&mut self.held) + text;
        let mut rest = all.as_str();
        loop {
            let start = rest.find(OPEN).unwrap_or_else(|| {
                let begun = (1..OPEN.len()).rev().find(|&len| rest.ends_with(&OPEN[..len]));
                rest.len() - begun.unwrap_or(0)
            });
            self.add_content(&rest[..start], &mut content);
            rest = &rest[start..];
            let from = rest.floor_char_boundary(mem::take(&mut self.searched));
            let Some(end) = rest[from..].find(CLOSE).map(|end| from + end) else { break };
            let (block, after) = rest.split_at(end + CLOSE.len());
            match self.parse(block[OPEN.len()..end].trim()) {
                Some(call) => {
                    calls.push(call);
                    self.gap = Some(String::new());
                }
                None => self.add_content(block, &mut content),
            }
            rest = after;
        }
        if last {
            self.add_content(rest, &mut content);
        } else {
            (self.searched, self.held) = (rest.len().saturating_sub(CLOSE.len()), rest.into());
        }
        (content, calls)
    }

    fn add_content(&mut self, text: &str, content: &mut String) {
        match &mut self.gap {
            Some(gap) if text.trim().is_empty() => gap.push_str(text),
            gap => content.extend([&gap.take().unwrap_or_default(), text]),
        }
    }

    fn parse(&self, body: &str) -> Option<ToolCall> {
        let (name, arguments) = match self.format {
            ToolFormat::Hermes => parse_json(body)?,
            ToolFormat::QwenXml => self.parse_xml(body)?,
        };
        Some(ToolCall { name, arguments: Value::Object(arguments).to_string() })
    }

    fn parse_xml(&self, body: &str) -> Option<(String, Map<String, Value>)> {
        let inner = body.strip_prefix("<function=")?.strip_suffix("</function>")?;
        let (name, mut rest) = inner.split_once('>')?;
        let function = self.tools.iter().map(|tool| &tool["function"]).find(|f| f["name"] == name);
        let mut arguments = Map::new();
        while !rest.trim().is_empty() {
            let (key, after) = rest.trim_start().strip_prefix("<parameter=")?.split_once('>')?;
            let (text, after) = after.split_once("</parameter>")?;
            // The template puts each value on lines of its own.
            let text = text.strip_prefix('\n').unwrap_or(text);
            let text = text.strip_suffix('\n').unwrap_or(text);
            let schema = function.map(|function| &function["parameters"]["properties"][key]);
            arguments.insert(key.into(), typed(text, schema.unwrap_or(&Value::Null)));
            rest = after;
        }
        Some((name.into(), arguments))
    }
}

fn parse_json(body: &str) -> Option<(String, Map<String, Value>)> {
    let mut call: Map<String, Value> = serde_json::from_str(body).ok()?;
    let arguments = match call.remove("arguments").unwrap_or(Value::Object(Map::new())) {
        Value::Object(arguments) => arguments,
        Value::String(json) => serde_json::from_str(&json).ok()?,
        _ => return None,
    };
    Some((call.get("name")?.as_str()?.into(), arguments))
}

/// XML values have no quotes, so the schema decides whether `12` is a number.
fn typed(text: &str, schema: &Value) -> Value {
    let alternatives = schema["anyOf"].as_array().into_iter().flatten().chain([schema]);
    let mut types = alternatives
        .map(|schema| &schema["type"])
        .flat_map(|kind| kind.as_array().map_or(std::slice::from_ref(kind), Vec::as_slice));
    match text {
        _ if schema.is_null() || types.any(|kind| kind == "string") => text.into(),
        // Templates print values as Python does, and models copy that.
        "True" | "False" => (text == "True").into(),
        "None" => Value::Null,
        _ => serde_json::from_str(text).unwrap_or_else(|_| text.into()),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// Checks the text whole, and in pieces of every size.
    #[track_caller]
    fn check(format: ToolFormat, text: &str, content: &str, calls: &[(&str, &str)]) {
        let properties = json!({
            "city": {"type": "string"}, "days": {"type": "integer"}, "exact": {"type": "boolean"},
            "zip": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        });
        let tool =
            json!({"function": {"name": "weather", "parameters": {"properties": properties}}});
        let call = |&(name, arguments): &(&str, &str)| ToolCall {
            name: name.into(),
            arguments: arguments.into(),
        };
        let chars: Vec<char> = text.chars().collect();
        for size in 1..=chars.len() {
            let mut stream = ToolCallStream::new(format, [tool.clone()].into());
            let mut pieces: Vec<_> = chars
                .chunks(size)
                .map(|piece| stream.push(&String::from_iter(piece), false))
                .collect();
            pieces.push(stream.push("", true));
            let (got_content, got_calls): (String, Vec<_>) = pieces.into_iter().unzip();
            assert_eq!(got_content, content, "pieces of {size}");
            assert_eq!(
                got_calls.concat(),
                calls.iter().map(call).collect::<Vec<_>>(),
                "pieces of {size}"
            );
        }
    }

    #[test]
    fn json_calls_leave_the_text_around_them() {
        let text = "Olá <b>\n<tool_call>\n{\"name\": \"a\", \"arguments\": {\"x\": \"é\"}}\n</tool_call>\n\
                    <tool_call>{\"name\": \"b\", \"arguments\": \"{\\\"y\\\": 1}\"}</tool_call>\n\
                    <tool_call>{\"name\": \"c\"}</tool_call> done";
        let calls = [("a", r#"{"x":"é"}"#), ("b", r#"{"y":1}"#), ("c", "{}")];
        check(ToolFormat::Hermes, text, "Olá <b>\n done", &calls);
    }

    #[test]
    fn what_is_not_a_whole_call_stays_content() {
        for text in [
            "<tool_call>{\"name\": 1}</tool_call>",
            "a <tool_call>{\"name\": \"é",
            "a <tool",
            "</tool_call>",
        ] {
            check(ToolFormat::Hermes, text, text, &[]);
        }
    }

    #[test]
    fn xml_parameters_take_the_types_of_their_schema() {
        let text = "<tool_call>\n<function=weather>\n<parameter=city>\n12\n</parameter>\n\
                    <parameter=days>\n3\n</parameter>\n<parameter=exact>\nTrue\n</parameter>\n\
                    <parameter=zip>\n100\n</parameter>\n</function>\n</tool_call>\n";
        let arguments = r#"{"city":"12","days":3,"exact":true,"zip":"100"}"#;
        check(ToolFormat::QwenXml, text, "", &[("weather", arguments)]);
    }
}
