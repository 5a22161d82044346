//! From a conversation to a prompt: choosing the template and giving it its variables.

mod arguments;
pub(crate) mod control;
mod json;
mod messages;
mod nesting;
mod python;
mod template;

use std::collections::BTreeMap;

use minijinja::value::{Serde, Value as Variable};
use serde_json::{Map, Value, json};
use tokenizers::AddedToken;

pub use self::arguments::Messages;
use self::control::Quoter;
use self::messages::Message;
use self::template::{Template, Variables};
use crate::config::Config;
use crate::{TextError, ToolFormat};

/// Variables that have an argument of their own.
const RESERVED: [&str; 3] = ["messages", "tools", "add_generation_prompt"];

/// Shows where a message's text ends in a prompt. The space shows whether the template trims it.
const MARK: &str = "ROLLICK\u{E000}END ";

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

/// What a rendering is for.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Purpose {
    Text,
    /// The text then has the quotes of [`control`], if the model asks for them.
    Encoding,
}

pub(crate) struct Chat {
    templates: BTreeMap<String, Template>,
    /// What every rendering starts from; kwargs may replace these.
    defaults: Variables,
    pub tool_format: Option<ToolFormat>,
    pub sanitizes: bool,
}

impl Chat {
    pub fn new(config: Config, added: &[AddedToken]) -> Result<Self, regex::Error> {
        let for_tools = config.templates.get("tool_use").or(config.templates.get("default"));
        let tool_format = for_tools.and_then(|source| ToolFormat::of_template(&source.text));
        let (sanitizes, listed) = (config.sanitize_control_tokens, config.chat_control_tokens);
        let mut templates = BTreeMap::new();
        for (name, source) in config.templates {
            let quoter =
                || Quoter::new(added, listed.as_deref(), &template::literals(&source.text));
            let quoter = sanitizes.then(quoter).transpose()?;
            templates.insert(name, Template::compile(source, quoter));
        }
        let tokens = config.named_tokens.into_iter().map(|(name, t)| (name, t.content.into()));
        // transformers always defines `documents`, and templates compare it with none.
        let defaults = tokens.chain([("documents".into(), ().into())]).collect();
        Ok(Self { templates, defaults, tool_format, sanitizes })
    }

    pub fn render(
        &self,
        messages: &[Value],
        options: &ChatOptions,
        purpose: Purpose,
    ) -> Result<String, TextError> {
        self.render_prepared(
            &messages::prepare(messages)?,
            options,
            options.add_generation_prompt,
            purpose,
        )
    }

    /// The prompt up to the end of the last message's text.
    pub fn render_unfinished(
        &self,
        messages: &[Value],
        options: &ChatOptions,
        purpose: Purpose,
    ) -> Result<String, TextError> {
        let mut messages = messages::prepare(messages)?;
        let last = messages.last_mut().expect("there is one");
        last["content"] = format!("{}{MARK}", last["content"].as_str().unwrap_or_default()).into();
        let text = self.render_prepared(&messages, options, false, purpose)?;
        let (before, after) = text.rsplit_once(MARK.trim_end()).ok_or(TextError::MessageDropped)?;
        Ok(if after.starts_with(' ') { before } else { before.trim_end() }.into())
    }

    /// What follows an assistant's text when `turn` comes after it: the end of its message, those of
    /// `turn`, and the start of its next.
    pub fn render_turn(
        &self,
        opening: &[Value],
        turn: &[Value],
        options: &ChatOptions,
    ) -> Result<String, TextError> {
        let mut messages = messages::prepare(opening)?;
        let reply = json!({"role": "assistant", "content": MARK.trim_end()});
        messages.extend(messages::prepare(&[reply])?);
        let after_reply = |messages: &[Message]| {
            let opens = options.add_generation_prompt;
            let text = self.render_prepared(messages, options, opens, Purpose::Encoding)?;
            let (_, after) = text.split_once(MARK.trim_end()).ok_or(TextError::MessageDropped)?;
            Ok::<_, TextError>(after.to_owned())
        };
        // Some templates refuse to open a turn after the assistant's own.
        let without = after_reply(&messages).ok();
        messages.extend(messages::prepare(turn)?);
        let with = after_reply(&messages)?;
        if without.as_ref() == Some(&with) { Err(TextError::MessageDropped) } else { Ok(with) }
    }

    fn render_prepared(
        &self,
        messages: &[Message],
        ChatOptions { tools, kwargs, .. }: &ChatOptions,
        add_generation_prompt: bool,
        purpose: Purpose,
    ) -> Result<String, TextError> {
        let template = self.select(tools.is_some())?;
        if let Some(index) = tools.iter().flatten().position(|tool| !tool.is_object()) {
            return Err(TextError::Tool { index });
        }

        let given = |value: Variable| match (&template.quoter, purpose) {
            (Some(quoter), Purpose::Encoding) => quoter.quote(&value),
            _ => value,
        };
        let mut variables = self.defaults.clone();
        let messages = messages.iter().map(|m| messages::variable(m, template.knows_developer));
        variables.insert("messages".into(), given(messages.collect()));
        variables.insert("tools".into(), given(Serde(tools).into()));
        variables.insert("add_generation_prompt".into(), add_generation_prompt.into());
        for (name, value) in kwargs {
            if RESERVED.contains(&name.as_str()) || template.has_function(name) {
                return Err(TextError::ReservedKwarg(name.clone()));
            }
            variables.insert(name.clone(), given(Serde(value).into()));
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
