//! A grammar for tool calls, in the format that [`ToolCallStream`](crate::ToolCallStream) reads back.

use rollick_core::StructuredOutputs;
use serde_json::{Map, Value, json};

use super::grammar::{literal, with_options};
use crate::{Tokenizer, ToolFormat};

const TEXT: &str = "/(?s:.*)/";
const SPACE: &str = r"/[ \n]{1,4}/?";
/// How many references and alternatives of one XML parameter are followed.
const MAX_ALTERNATIVES: usize = 256;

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
                let parameters = rules.xml_parameters(&schema).map_err(in_tool)?;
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
    let (opening, rest) = match format {
        ToolFormat::Hermes | ToolFormat::QwenXml => {
            ("<tool_call>", format!(r#""\n" {call} "\n" {}"#, tag("</tool_call>")))
        }
        ToolFormat::Llama3 => {
            ("<|python_tag|>", format!("{call} {}", more(format!(r#""; " {call}"#))))
        }
        ToolFormat::MistralList => (
            "[TOOL_CALLS]",
            format!(r#"{SPACE} "[" {call} {} "]""#, more(format!(r#"", " {call}"#))),
        ),
        ToolFormat::MistralArgs => ("[TOOL_CALLS]", call),
    };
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

    /// In the schema's order.
    fn xml_parameters(&mut self, root: &Value) -> Result<String, String> {
        if let Some(keyword) =
            ["$ref", "anyOf", "oneOf", "allOf"].iter().find(|k| root.get(k).is_some())
        {
            return Err(format!("has {keyword} in place of its parameters, and XML calls cannot"));
        }
        let mut all = String::new();
        for (name, schema) in root["properties"].as_object().into_iter().flatten() {
            let value = self.xml_value(schema, root)?;
            let mut required = root["required"].as_array().into_iter().flatten();
            let times = if required.any(|own| own == name) { "" } else { "?" };
            all += &format!(
                r#"({} ({value}) "\n"){times} "#,
                literal(&format!("<parameter={name}>\n"))
            );
        }
        Ok(all)
    }

    /// A string is written bare, and any other value as JSON. The closing tag is part of it.
    fn xml_value(&mut self, schema: &Value, root: &Value) -> Result<String, String> {
        let close = literal("\n</parameter>");
        let (mut forms, mut left) = (Vec::new(), vec![schema.clone()]);
        for _ in 0..MAX_ALTERNATIVES {
            let Some(schema) = left.pop() else { return Ok(forms.join(" | ")) };
            let pointer = schema["$ref"].as_str().and_then(|own| own.strip_prefix('#'));
            let listed = schema.get("const").map(std::slice::from_ref);
            if let Some(pointer) = pointer {
                left.push(root.pointer(pointer).ok_or(format!("has no #{pointer}"))?.clone());
            } else if let Some(others) = schema["anyOf"].as_array().or(schema["oneOf"].as_array()) {
                left.extend(others.iter().cloned());
            } else if let Some(values) = listed.or(schema["enum"].as_array().map(Vec::as_slice)) {
                let text = |value: &Value| value.as_str().map_or(value.to_string(), String::from);
                forms.extend(values.iter().map(|value| literal(&(text(value) + "\n</parameter>"))));
            } else if let Some(types) = schema["type"].as_array() {
                left.extend(types.iter().map(|kind| {
                    let mut one = schema.clone();
                    one["type"] = kind.clone();
                    one
                }));
            } else if schema["type"] == "string" || schema.get("type").is_none() {
                let is_strict = root["x-guidance"]["lenient"] == false;
                let mut bounds =
                    ["pattern", "format", "minLength", "maxLength", "allOf"].into_iter();
                if let Some(keyword) = bounds.find(|k| is_strict && schema.get(k).is_some()) {
                    return Err(format!(
                        "is strict, and XML calls cannot hold a string to {keyword}"
                    ));
                }
                // It takes in every other form.
                return Ok(self.add("[lazy]", format!("{TEXT} {close}")));
            } else {
                let shared = ["$defs", "definitions", "x-guidance"].into_iter();
                let shared = shared.filter_map(|key| Some((key.into(), root.get(key)?.clone())));
                let own = schema.as_object().cloned().unwrap_or_default();
                let whole = Value::from(Map::from_iter(own.into_iter().chain(shared)));
                forms.push(format!("%json {whole} {close}"));
            }
        }
        Err(format!("has a parameter with over {MAX_ALTERNATIVES} alternatives"))
    }
}
