//! Turns a prompt into tokens, and tells a row's faults from those of the flags or the model.

use crate::{ChatOptions, Engine, Request, TextError, Tokenizer};
use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value, json};

use super::row::Content;
use super::sampling::as_flag;
use crate::cli::lines::json_problem;
use crate::cli::rollout::Params;

#[derive(clap::Args)]
#[command(next_help_heading = "Chat template")]
pub struct TemplateFlags {
    /// Take a text prompt as it is, without the chat template
    #[arg(long)]
    raw: bool,
    /// A system message to put before each prompt
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, conflicts_with = "raw")]
    system: Option<String>,
    /// More variables for the template, such as '{"enable_thinking": false}'
    #[arg(long, value_name = "JSON", value_parser = parse_kwargs)]
    chat_template_kwargs: Option<Map<String, Value>>,
}

fn parse_kwargs(text: &str) -> Result<Map<String, Value>, String> {
    serde_json::from_str(text)
        .map_err(|error| format!("expected a JSON object; {}", json_problem(text, &error)))
}

/// A prompt's tokens, or what is wrong with that prompt alone.
pub type Encoded = Result<Vec<u32>, String>;

pub struct Encoder<'a> {
    engine: &'a Engine,
    flags: &'a TemplateFlags,
    used_raw: bool,
    used_template: bool,
}

impl<'a> Encoder<'a> {
    pub fn new(engine: &'a Engine, flags: &'a TemplateFlags) -> Self {
        Self { engine, flags, used_raw: false, used_template: false }
    }

    /// The outer error is one that every such prompt would meet.
    pub fn encode(&mut self, content: Content, tools: Option<Vec<Value>>) -> Result<Encoded> {
        match content {
            Content::Messages(messages) => self.encode_chat(messages, tools),
            Content::Text(text) if !self.flags.raw && text.trim().is_empty() => {
                Ok(Err("the prompt is empty".into()))
            }
            Content::Text(text) if !self.flags.raw => {
                self.encode_chat(vec![json!({"role": "user", "content": text})], tools)
            }
            _ if tools.is_some() => {
                Ok(Err("`tools` needs the chat template, which this prompt bypasses".into()))
            }
            Content::Text(text) => {
                self.used_raw = true;
                Ok(self.tokenizer()?.encode_prompt(&text).map_err(|error| error.to_string()))
            }
            Content::TokenIds(_) if self.flags.system.is_some() => {
                Ok(Err("--system needs the chat template, which token ids bypass".into()))
            }
            Content::TokenIds(ids) => Ok(Ok(ids)),
        }
    }

    /// Call it after the last prompt.
    pub fn check_flags_were_used(&self) -> Result<()> {
        ensure!(self.used_raw || !self.flags.raw, "--raw has no effect: no prompt is a string");
        ensure!(
            self.used_template || self.flags.chat_template_kwargs.is_none(),
            "--chat-template-kwargs has no effect: no prompt goes through the chat template"
        );
        Ok(())
    }

    fn encode_chat(
        &mut self,
        mut messages: Vec<Value>,
        tools: Option<Vec<Value>>,
    ) -> Result<Encoded> {
        self.used_template = true;
        if let (Some(system), Some(first)) = (&self.flags.system, messages.first()) {
            if matches!(first["role"].as_str(), Some("system" | "developer")) {
                return Ok(Err("it has a system message, and --system gives another".into()));
            }
            messages.insert(0, json!({"role": "system", "content": system}));
        }
        let kwargs = self.flags.chat_template_kwargs.clone().unwrap_or_default();
        let options = ChatOptions { tools, kwargs, ..ChatOptions::default() };
        match self.tokenizer()?.encode_chat(&messages, &options) {
            Err(TextError::NoChatTemplate) => {
                bail!("the model has no chat template; give prompts as plain text, with --raw")
            }
            Err(ref error @ (TextError::Unread(ref name) | TextError::ReservedKwarg(ref name)))
                if options.kwargs.contains_key(name) =>
            {
                bail!("--chat-template-kwargs: {error}")
            }
            // The row's messages are counted without the one from --system.
            Err(TextError::Message { index, reason }) => {
                let index = index - usize::from(self.flags.system.is_some());
                Ok(Err(TextError::Message { index, reason }.to_string()))
            }
            encoded => Ok(encoded.map_err(|error| error.to_string())),
        }
    }

    fn tokenizer(&self) -> Result<&Tokenizer> {
        let missing = "the model has no tokenizer.json, so prompts must be rows of `token_ids`";
        Ok(self.engine.tokenizer().context(missing)?)
    }
}

/// How many tokens a sample of this prompt may have; or why the engine would refuse the prompt.
pub fn token_limit(engine: &Engine, params: &Params, token_ids: &[u32]) -> Result<u32, String> {
    match Request::new(token_ids.into(), params.with_seed(0)).validate(&engine.info().limits, 0) {
        Ok(request) => Ok(request.selection.max_tokens),
        Err(error) if error.param == "token_ids" => Err(format!("the prompt {}", error.problem)),
        Err(error) if error.param == "routed_experts_prompt_start" => {
            Err(as_flag(error).to_string())
        }
        Err(error) => Err(error.to_string()),
    }
}
