//! From a conversation to a prompt: choosing the template and giving it its variables.

mod json;
mod messages;
mod python;
mod template;

use std::collections::BTreeMap;

use minijinja::value::Serde;
use serde_json::{Map, Value};

use self::template::{Template, Variables};
use crate::config::Config;
use crate::{TextError, ToolFormat};

/// Variables that have an argument of their own.
const RESERVED: [&str; 3] = ["messages", "tools", "add_generation_prompt"];

/// What a chat template gets beside the messages.
#[derive(Clone, Debug, PartialEq)]
pub struct ChatOptions {
    pub add_generation_prompt: bool,
    /// JSON schemas. They select the `tool_use` template, if the model has one.
    pub tools: Option<Vec<Value>>,
    /// More variables for the template, such as `enable_thinking`.
    pub kwargs: Map<String, Value>,
}

impl Default for ChatOptions {
    fn default() -> Self {
        Self { add_generation_prompt: true, tools: None, kwargs: Map::new() }
    }
}

pub(crate) struct Chat {
    templates: BTreeMap<String, Template>,
    /// What every rendering starts from; kwargs may replace these.
    defaults: Variables,
    pub tool_format: Option<ToolFormat>,
}

impl Chat {
    pub fn new(config: Config) -> Self {
        let for_tools = config.templates.get("tool_use").or(config.templates.get("default"));
        let tool_format = for_tools.and_then(|source| ToolFormat::of_template(&source.text));
        let templates = config.templates.into_iter().map(|(name, s)| (name, Template::compile(s)));
        let tokens = config.named_tokens.into_iter().map(|(name, t)| (name, t.content.into()));
        // transformers always defines `documents`, and templates compare it with none.
        let defaults = tokens.chain([("documents".into(), ().into())]).collect();
        Self { templates: templates.collect(), defaults, tool_format }
    }

    pub fn render(&self, messages: &[Value], options: &ChatOptions) -> Result<String, TextError> {
        let ChatOptions { add_generation_prompt, tools, kwargs } = options;
        let template = self.select(tools.is_some())?;
        if let Some(index) = tools.iter().flatten().position(|tool| !tool.is_object()) {
            return Err(TextError::Tool { index });
        }

        let mut variables = self.defaults.clone();
        variables.insert("messages".into(), Serde(messages::prepare(messages)?).into());
        variables.insert("tools".into(), Serde(tools).into());
        variables.insert("add_generation_prompt".into(), (*add_generation_prompt).into());
        for (name, value) in kwargs {
            if RESERVED.contains(&name.as_str()) || template.has_function(name) {
                return Err(TextError::ReservedKwarg(name.clone()));
            }
            variables.insert(name.clone(), Serde(value).into());
        }

        let has_tools = tools.as_ref().is_some_and(|tools| !tools.is_empty());
        let must_read = kwargs.keys().map(String::as_str).chain(has_tools.then_some("tools"));
        template.render(variables, must_read)
    }

    fn select(&self, with_tools: bool) -> Result<&Template, TextError> {
        if self.templates.is_empty() {
            return Err(TextError::NoChatTemplate);
        }
        let for_tools = self.templates.get("tool_use").filter(|_| with_tools);
        for_tools.or(self.templates.get("default")).ok_or_else(|| TextError::NoDefaultTemplate {
            names: self.templates.keys().cloned().collect(),
        })
    }
}
