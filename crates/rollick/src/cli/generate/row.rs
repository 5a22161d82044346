//! One row of a prompt file.

use std::collections::HashSet;
use std::fmt;

use serde::de::{DeserializeOwned, MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::Value;
use serde_json::value::{RawValue, to_raw_value};

use crate::cli::lines::json_problem;

pub const MAX_LINE_BYTES: usize = 16 << 20;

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

/// What to do with a file that starts with this line, if it is JSON but not JSON Lines.
pub fn wrong_layout(first_line: &str) -> Option<&'static str> {
    if first_line.starts_with('[') {
        Some("is a JSON array, not JSON Lines; convert it with: jq -c '.[]'")
    } else if first_line == "{" {
        Some("has objects that span lines; put each on one line with: jq -c .")
    } else {
        None
    }
}

impl Row {
    pub fn parse(line: &str) -> Result<Self, String> {
        if !line.starts_with('{') {
            return Err(format!("{SHAPE}; convert CSV, Parquet or plain text to JSON Lines first"));
        }
        let mut fields: Fields = serde_json::from_str(line)
            .map_err(|error| format!("{}; {SHAPE}", json_problem(line, &error)))?;
        let mut seen = HashSet::new();
        if let Some((key, _)) = fields.0.iter().find(|(key, _)| !seen.insert(key)) {
            return Err(format!("it has the key `{key}` twice"));
        }
        let content = content(&mut fields)?;
        let tools = fields.take("tools").map(|tools| parse_tools(&tools)).transpose()?;
        let tools = tools.filter(|tools| !tools.is_empty());
        let doubts = doubts(&content, &fields);
        let metadata = to_raw_value(&fields).expect("the values are JSON");
        Ok(Self { content, tools, metadata, doubts })
    }
}

fn content(fields: &mut Fields) -> Result<Content, String> {
    let ambiguous = |one: &str, other: &str| {
        format!("it has both `{one}` and `{other}`, so its prompt is ambiguous; keep or rename one")
    };
    let keys = ["prompt", "messages", "token_ids"].into_iter();
    let given: Vec<_> = keys.filter_map(|key| Some((key, fields.take(key)?))).collect();
    match &given[..] {
        [] => Err(no_prompt(fields)),
        [(one, _), (other, _), ..] => Err(ambiguous(one, other)),
        // In a rollout file, `token_ids` is the completion.
        [("token_ids", _)] if fields.has("prompt_token_ids") => {
            Err(ambiguous("token_ids", "prompt_token_ids"))
        }
        [("token_ids", ids)] => typed("token_ids", ids).map(Content::TokenIds),
        [("messages", messages)] => typed("messages", messages).map(Content::Messages),
        [(key, prompt)] => match typed(key, prompt)? {
            Value::String(text) => Ok(Content::Text(text)),
            Value::Array(list) if list.iter().all(Value::is_object) => Ok(Content::Messages(list)),
            _ => {
                Err("`prompt` must be a string or a list of messages; ids go in `token_ids`".into())
            }
        },
    }
}

fn no_prompt(fields: &Fields) -> String {
    const MAX_KEYS: usize = 8;
    let keys = fields.0.iter().take(MAX_KEYS).map(|(key, _)| format!("`{key:.40}`"));
    let keys = keys.collect::<Vec<_>>().join(", ");
    let problem = "it has no `prompt`, `messages` or `token_ids`";
    match fields.0.len() {
        0 => problem.into(),
        1..=MAX_KEYS => format!("{problem}; rename the key that holds the prompt (it has {keys})"),
        _ => format!("{problem}; rename the key that holds the prompt (it has {keys}, ...)"),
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

/// An object's entries, in order and unparsed. A map would hide a repeated key.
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

impl<'de> Deserialize<'de> for Fields {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Fields(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Fields {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(entry) = map.next_entry()? {
            self.0.push(entry);
        }
        Ok(self)
    }
}
