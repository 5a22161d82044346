//! Finds tool calls in an assistant's text, as it arrives.

mod json;
mod scan;
mod xml;

use std::mem;
use std::sync::Arc;

use serde_json::Value;

use self::scan::{Part, Scan, Scanner};
use crate::reasoning::before_tag;

/// How a model writes a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ToolFormat {
    /// `{"name": ..., "arguments": ...}` in `<tool_call>` tags, as in Hermes, Qwen2.5 and Qwen3.
    Hermes,
    /// `<function=name>` with a `<parameter=name>` for each argument, in the same tags, as in
    /// Qwen3-Coder and Qwen3.5.
    QwenXml,
    /// `{"name": ..., "parameters": ...}` at the start of the reply, or after `<|python_tag|>`.
    Llama3,
    /// `[TOOL_CALLS]`, and a JSON list of calls.
    MistralList,
    /// `[TOOL_CALLS]name[ARGS]{...}` for each call.
    MistralArgs,
}

impl ToolFormat {
    pub(crate) fn of_template(source: &str) -> Option<Self> {
        let has = |text| source.contains(text);
        if has("<tool_call>") {
            // GLM has the same outer tags around another format.
            let format = if has("<function=") { Self::QwenXml } else { Self::Hermes };
            (!has("<arg_key>")).then_some(format)
        } else if has("[TOOL_CALLS]") {
            Some(if has("[ARGS]") { Self::MistralArgs } else { Self::MistralList })
        } else {
            (has("<|start_header_id|>") && has("\"parameters\"")).then_some(Self::Llama3)
        }
    }

    pub(crate) fn opening(self) -> &'static str {
        self.grammar().0
    }

    /// The tag that opens a call, and what follows it.
    fn grammar(self) -> (&'static str, &'static [Part]) {
        use Part::{Closing, Json, Name, Parameters, Tag};
        match self {
            Self::Hermes => ("<tool_call>", &[Json, Closing("</tool_call>")]),
            Self::QwenXml => (
                "<tool_call>",
                &[
                    Tag("<function="),
                    Name,
                    Tag(">"),
                    Parameters,
                    Tag(xml::END),
                    Closing("</tool_call>"),
                ],
            ),
            Self::Llama3 => ("<|python_tag|>", &[Json]),
            Self::MistralList => ("[TOOL_CALLS]", &[Json]),
            Self::MistralArgs => ("[TOOL_CALLS]", &[Name, Tag("[ARGS]"), Json]),
        }
    }

    fn separates_calls(self, c: char) -> bool {
        c.is_whitespace() || self == Self::Llama3 && matches!(c, ';' | ',')
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ToolCall {
    pub name: String,
    /// A JSON object. Its numbers keep the digits that the model wrote.
    pub arguments: String,
}

/// Splits text into content and calls. How the text is cut into pieces does not matter, and what
/// is not a whole, well-formed call stays content. The last call may lack its closing tag.
pub struct ToolCallStream {
    format: ToolFormat,
    /// Their schemas say which XML parameters are strings, and their names which JSON is a call.
    tools: Arc<[Value]>,
    /// Text that may yet turn out to be a call.
    unsettled: String,
    /// Set while `unsettled` starts with an opened call.
    scanner: Option<Scanner>,
    /// Separators since the last call, if nothing else has come. Before another, they are layout.
    gap: Option<String>,
    has_called: bool,
}

impl ToolCallStream {
    pub fn new(format: ToolFormat, tools: Arc<[Value]>) -> Self {
        let gap = (format == ToolFormat::Llama3).then(String::new);
        Self { format, tools, unsettled: String::new(), scanner: None, gap, has_called: false }
    }

    /// The content and calls that `text` settles. With `last`, nothing is held back.
    pub fn push(&mut self, text: &str, last: bool) -> (String, Vec<ToolCall>) {
        let (mut content, mut calls) = (String::new(), Vec::new());
        let mut all = mem::take(&mut self.unsettled) + text;
        let mut rest = all.as_str();
        loop {
            if self.scanner.is_none() {
                let start;
                (start, self.scanner) = self.next_opening(rest, last);
                self.add_content(&rest[..start], &mut content);
                rest = &rest[start..];
            }
            let Some(scanner) = &mut self.scanner else { break };
            let (end, found) = match scanner.advance(rest, last) {
                Scan::More => break,
                Scan::Broken(end) => (end, None),
                Scan::Whole(end, parts) => (end, self.parse(&parts)),
            };
            match found {
                Some(found) => {
                    calls.extend(found);
                    (self.gap, self.has_called) = (Some(String::new()), true);
                }
                None => self.add_content(&rest[..end], &mut content),
            }
            (self.scanner, rest) = (None, &rest[end..]);
        }
        all.replace_range(..all.len() - rest.len(), "");
        self.unsettled = all;
        content.extend(self.gap.take_if(|_| last && !self.has_called));
        (content, calls)
    }

    /// How much of `text` is content, and a scanner if a call opens after that.
    fn next_opening(&self, text: &str, last: bool) -> (usize, Option<Scanner>) {
        let (tag, parts) = self.format.grammar();
        if self.format == ToolFormat::Llama3 && self.gap.is_some() {
            let bare = text.trim_start_matches(|c| self.format.separates_calls(c));
            if bare.starts_with('{') {
                return (text.len() - bare.len(), Some(Scanner::new(parts, 0)));
            }
        }
        let (start, is_there) = before_tag(text, tag, last);
        (start, is_there.then(|| Scanner::new(parts, tag.len())))
    }

    fn add_content(&mut self, text: &str, content: &mut String) {
        match &mut self.gap {
            Some(gap) if text.chars().all(|c| self.format.separates_calls(c)) => gap.push_str(text),
            gap => content.extend([&gap.take().unwrap_or_default(), text]),
        }
    }

    /// `parts` has the text of each part of the grammar.
    fn parse(&self, parts: &[&str]) -> Option<Vec<ToolCall>> {
        let call = match self.format {
            ToolFormat::Hermes => json::call(parts[0])?,
            ToolFormat::MistralList => return json::calls(parts[0]),
            ToolFormat::MistralArgs => {
                ToolCall { name: parts[0].trim().into(), arguments: json::arguments(parts[2])? }
            }
            // No tag tells it from an answer in JSON.
            ToolFormat::Llama3 => {
                json::call(parts[0]).filter(|call| self.function(&call.name).is_some())?
            }
            ToolFormat::QwenXml => {
                let name = parts[1].trim();
                let schema = self.function(name).map_or(&Value::Null, |f| &f["parameters"]);
                ToolCall { name: name.into(), arguments: xml::arguments(parts[3], schema)? }
            }
        };
        Some(vec![call])
    }

    fn function(&self, name: &str) -> Option<&Value> {
        let mut functions = self.tools.iter().map(|tool| tool.get("function").unwrap_or(tool));
        functions.find(|function| function["name"] == name)
    }
}
