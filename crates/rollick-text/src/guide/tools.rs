//! A grammar for tool calls, in the format that [`ToolCallStream`](crate::ToolCallStream) reads back.

use rollick_core::StructuredOutputs;
use serde_json::{Value, json};

use super::grammar::{literal, with_options};
use super::xml;
use crate::{Tokenizer, ToolFormat};

const TEXT: &str = "/(?s:.*)/";
const SPACE: &str = r"/[ \n]{1,4}/?";

/// What a reply may be.
#[derive(Clone, Copy)]
pub enum ToolChoice<'a> {
    /// Calls, and nothing else.
    Required,
    /// Any text, with any calls in it.
    Auto,
    /// Calls, or else JSON of this schema.
    AutoOrJson(&'a Value),
}

/// In Lark. Arguments are held to each tool's schema. Of a tool that is not `strict`, keywords that no
/// grammar can express are passed over.
pub fn tool_grammar(
    tokenizer: &Tokenizer,
    format: ToolFormat,
    tools: &[Value],
    choice: ToolChoice,
    parallel: bool,
) -> Result<String, String> {
    let tag =
        |text| tokenizer.special_token_id(text).map_or(literal(text), |id| format!("<[{id}]>"));
    let mut rules = Rules(Vec::new());
    let free_text = rules.add("[lazy]", format!("{TEXT} {}", literal(xml::CLOSE)));
    let mut calls = Vec::new();
    for function in tools.iter().map(|tool| tool.get("function").unwrap_or(tool)) {
        let name = function["name"].as_str().ok_or("has a tool with no name")?;
        let in_tool = |problem| format!("has a tool {name:?}, which {problem}");
        let schema = parameters(function).map_err(in_tool)?;
        let in_json = |key| {
            let opening = format!(r#"{{"name": {}, "{key}": "#, Value::from(name));
            format!(r#"{} %json {schema} "}}""#, literal(&opening))
        };
        let call = match format {
            ToolFormat::Hermes | ToolFormat::MistralList => in_json("arguments"),
            ToolFormat::Llama3 => in_json("parameters"),
            ToolFormat::MistralArgs => {
                format!("{} {} %json {schema}", literal(name), tag("[ARGS]"))
            }
            ToolFormat::QwenXml => {
                let parameters = xml::parameters(&schema, &free_text).map_err(in_tool)?;
                format!(
                    r#"{} {parameters} "</function>""#,
                    literal(&format!("<function={name}>\n"))
                )
            }
        };
        calls.push(rules.add("", call));
    }
    let call = rules.add("", calls.join(" | "));
    let more = |next: String| if parallel { format!("({next})*") } else { String::new() };
    let rest = match format {
        ToolFormat::Hermes | ToolFormat::QwenXml => {
            format!(r#""\n" {call} "\n" {}"#, tag("</tool_call>"))
        }
        ToolFormat::Llama3 => format!("{call} {}", more(format!(r#""; " {call}"#))),
        ToolFormat::MistralList => {
            format!(r#"{SPACE} "[" {call} {} "]""#, more(format!(r#"", " {call}"#)))
        }
        ToolFormat::MistralArgs => call,
    };
    let opening = format.opening();
    let (open, rest) = (tag(opening), rules.add("", rest));
    let only_calls = match format {
        ToolFormat::Llama3 => format!("{SPACE} {open}? {rest}"),
        ToolFormat::MistralList => format!("{SPACE} {open} {rest}"),
        _ => format!("{SPACE} {open} {rest} {}", more(format!("{SPACE} {open} {rest}"))),
    };
    let start = match choice {
        ToolChoice::Required => only_calls,
        ToolChoice::AutoOrJson(schema) => {
            let schema = with_options(schema.clone(), &StructuredOutputs::default())?;
            format!("{only_calls} | {SPACE} %json {schema}")
        }
        // No tag tells its calls from text, so a reply that starts as JSON must be one.
        ToolChoice::Auto if format == ToolFormat::Llama3 => {
            format!(r"{only_calls} | /\s*([^\s{{](?s:.*))?/ ({open} {rest})?")
        }
        ToolChoice::Auto => {
            let until_call = match tokenizer.special_token_id(opening) {
                Some(_) => format!("{TEXT} {open}"),
                None => rules.add("[lazy]", format!("{TEXT} {open}")),
            };
            match parallel {
                true => format!("({until_call} {rest})* {TEXT}"),
                false => format!("{until_call} {rest} | {TEXT}"),
            }
        }
    };
    Ok(format!("start: {start}\n{}", rules.0.join("\n")))
}

/// The schema of a function's arguments, with llguidance's options in it.
fn parameters(function: &Value) -> Result<Value, String> {
    let given = function.get("parameters").filter(|schema| !schema.is_null());
    let schema = given.cloned().unwrap_or(json!({"additionalProperties": false}));
    let options = StructuredOutputs { disable_additional_properties: true, ..Default::default() };
    let mut schema = with_options(schema, &options)?;
    schema["type"] = "object".into();
    schema["x-guidance"]["lenient"] = (function["strict"] != true).into();
    Ok(schema)
}

struct Rules(Vec<String>);

impl Rules {
    /// Returns its name.
    fn add(&mut self, attributes: &str, body: String) -> String {
        let name = format!("rule{}", self.0.len());
        self.0.push(format!("{name}{attributes}: {body}"));
        name
    }
}
