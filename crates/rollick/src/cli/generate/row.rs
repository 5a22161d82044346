//! One row of a prompt file.

use std::collections::HashSet;

use serde::de::DeserializeOwned;
use serde::{Serialize, Serializer};
use serde_json::Value;
use serde_json::value::{RawValue, to_raw_value};

use crate::cli::lines::{Entries, json_problem};

pub const MAX_ROW_BYTES: usize = 16 << 20;

pub const TOOLS: &str = "tools";

const SHAPE: &str = r#"each line must be one JSON object, such as {"prompt": "What is 2 + 2?"}"#;

const ROLES: [&str; 6] = ["system", "developer", "user", "assistant", "tool", "ipython"];

/// Keys that read as settings, though only flags are. So do the names of the sampling parameters.
const SETTINGS: &[&str] = &[
    "chat_template_kwargs",
    "max_completion_tokens",
    "max_new_tokens",
    "response_format",
    "sampling_params",
    "system",
    "system_prompt",
];

pub enum Content {
    Text(String),
    Messages(Vec<Value>),
    TokenIds(Vec<u32>),
}

pub struct Row {
    pub content: Content,
    pub tools: Option<Vec<Value>>,
    /// An object of the other keys, with their values as the file spells them.
    pub metadata: Box<RawValue>,
    /// What is allowed but seldom meant.
    pub doubts: Vec<String>,
}

/// The value of `--prompt-key`.
#[derive(Clone, Copy)]
pub struct PromptKey<'a>(pub Option<&'a str>);

impl<'a> PromptKey<'a> {
    /// The keys that may hold the prompt.
    pub fn names(self) -> impl Iterator<Item = &'a str> {
        let usual = ["prompt", "messages", "token_ids"].into_iter();
        usual.filter(move |_| self.0.is_none()).chain(self.0)
    }

    /// What to say of a row or a table that has only these `columns`.
    pub fn missing(self, mut columns: impl Iterator<Item = impl AsRef<str>>) -> String {
        const MAX_LISTED: usize = 40;
        let quote = |name: &str| format!("`{:.40}`", name.replace(char::is_control, " "));
        let mut listed: Vec<_> =
            columns.by_ref().take(MAX_LISTED).map(|name| quote(name.as_ref())).collect();
        listed.extend(columns.next().map(|_| "...".into()));
        let wanted = self.0.map_or("`prompt`, `messages` or `token_ids`".into(), quote);
        if listed.is_empty() {
            return format!("it has no {wanted}");
        }
        let listed = listed.join(", ");
        format!("it has no {wanted}; name the prompt's column with --prompt-key (it has {listed})")
    }
}

impl Row {
    pub fn parse(line: &str, key: PromptKey) -> Result<Self, String> {
        if !line.starts_with('{') {
            let start: String = line.chars().take(20).collect();
            return Err(format!(
                "it starts with {start:?}, but {SHAPE}; if the file is a table, end its name in \
                 .csv or .tsv"
            ));
        }
        let Entries(entries) = serde_json::from_str(line).map_err(|error| {
            let advice = match error.is_eof() {
                true => "the row is cut off, or goes on in the next line",
                false if line.contains("}\r") => "end the lines with LF or CRLF, not with CR",
                false => SHAPE,
            };
            format!("{}; {advice}", json_problem(line, &error))
        })?;
        let mut fields = Fields(entries);
        let mut seen = HashSet::new();
        if let Some((key, _)) = fields.0.iter().find(|(key, _)| !seen.insert(key)) {
            return Err(format!("it has the key `{key}` twice"));
        }
        let content = content(&mut fields, key)?;
        let tools = fields.take(TOOLS).map(|tools| parse_tools(&tools)).transpose()?;
        let tools = tools.filter(|tools| !tools.is_empty());
        let doubts = doubts(&content, &fields);
        let metadata = to_raw_value(&fields).expect("the values are JSON");
        Ok(Self { content, tools, metadata, doubts })
    }
}

fn content(fields: &mut Fields, key: PromptKey) -> Result<Content, String> {
    let ambiguous = |one: &str, other: &str| {
        format!("it has both `{one}` and `{other}`; choose the prompt with --prompt-key")
    };
    let is_chosen = key.0.is_some();
    let empty = key.names().find(|name| fields.0.iter().any(|(key, _)| key == name));
    let given: Vec<_> = key.names().filter_map(|key| Some((key, fields.take(key)?))).collect();
    match &given[..] {
        [] => Err(match empty {
            Some(name) => format!("it has no `{name}`: the value is empty"),
            None => key.missing(fields.0.iter().map(|(key, _)| key)),
        }),
        [(one, _), (other, _), ..] => Err(ambiguous(one, other)),
        // In a rollout file, `token_ids` is the completion.
        [("token_ids", _)] if !is_chosen && fields.has("prompt_token_ids") => {
            Err(ambiguous("token_ids", "prompt_token_ids"))
        }
        [("token_ids", ids)] => typed("token_ids", ids).map(Content::TokenIds),
        [("messages", messages)] => chat("messages", messages),
        [(key, prompt)] => match typed(key, prompt)? {
            Value::String(text) => Ok(Content::Text(text)),
            Value::Array(list) if list.iter().all(Value::is_object) => chat(key, prompt),
            Value::Array(list) if is_chosen && list.iter().all(Value::is_number) => {
                typed(key, prompt).map(Content::TokenIds)
            }
            other => {
                let advice = match other {
                    Value::Object(rows) if rows.contains_key("0") => {
                        "; from pandas, save with orient=\"records\""
                    }
                    Value::Array(_) if !is_chosen => "; ids go in `token_ids`",
                    _ => "",
                };
                Err(format!("`{key}` must be a string or a list of messages{advice}"))
            }
        },
    }
}

/// Arrow cannot hold schemas of differing shapes, so datasets often store the list as a string.
fn parse_tools(tools: &RawValue) -> Result<Vec<Value>, String> {
    match serde_json::from_str::<String>(tools.get()) {
        Ok(json) => {
            serde_json::from_str(&json).map_err(|e| format!("`tools`: {}", json_problem(&json, &e)))
        }
        Err(_) => typed("tools", tools),
    }
}

/// The wording never quotes the row, so a file has only a few distinct doubts.
fn doubts(content: &Content, fields: &Fields) -> Vec<String> {
    let mut doubts = Vec::new();
    if let Content::Messages(messages) = content {
        let mut roles = messages.iter().filter_map(|message| message["role"].as_str());
        if roles.clone().any(|role| !ROLES.contains(&role)) {
            let usual = ROLES.join(", ");
            doubts.push(format!("a role is none of {usual}; the template may drop or misread it"));
        }
        if roles.next_back() == Some("assistant") {
            doubts.push(
                "its last message is the assistant's, so samples are a new turn after it".into(),
            );
        }
    }
    let settings = crate::SamplingParams::NAMES.iter().chain(SETTINGS);
    doubts.extend(settings.filter(|key| fields.has(key)).map(|key| {
        format!("`{key}` is only kept as metadata, and changes neither prompt nor sampling")
    }));
    doubts
}

fn chat(key: &str, messages: &RawValue) -> Result<Content, String> {
    typed(key, messages).map(|messages: crate::Messages| Content::Messages(messages.0))
}

fn typed<T: DeserializeOwned>(key: &str, value: &RawValue) -> Result<T, String> {
    // serde quotes the value at fault, which may be a whole document.
    serde_json::from_str(value.get()).map_err(|error| {
        let problem = json_problem(value.get(), &error);
        match problem.rsplit_once(", expected ") {
            Some((found, expected)) => format!("`{key}`: expected {expected}; {found:.60}"),
            None => format!("`{key}`: {problem}"),
        }
    })
}

/// A row's entries, in order and unparsed.
struct Fields(Vec<(String, Box<RawValue>)>);

impl Fields {
    /// A null counts as absent: a table exports one for each column that a row lacks.
    fn take(&mut self, key: &str) -> Option<Box<RawValue>> {
        let at = self.0.iter().position(|(name, _)| name == key)?;
        Some(self.0.remove(at).1).filter(|value| value.get() != "null")
    }

    fn has(&self, key: &str) -> bool {
        self.0.iter().any(|(name, value)| name == key && value.get() != "null")
    }
}

impl Serialize for Fields {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(key, value)| (key, value)))
    }
}
