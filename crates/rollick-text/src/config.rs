//! The files beside tokenizer.json, read with the precedence that transformers gives them.

use std::collections::BTreeMap;
use std::path::Path;
use std::{fs, io};

use encoding_rs_io::DecodeReaderBytesBuilder;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use tokenizers::AddedToken;

use crate::TextError;

const CONFIG: &str = "tokenizer_config.json";
const NAMED_TEMPLATES: &str = "additional_chat_templates";

pub(crate) struct Config {
    /// `bos_token` and the like, which templates see as variables.
    pub named_tokens: BTreeMap<String, Token>,
    /// Special tokens with no name.
    pub extra_tokens: Vec<Token>,
    /// By id.
    pub added_tokens: BTreeMap<u32, Token>,
    /// Those of added_tokens.json, by id. Any that tokenizer.json has come first.
    pub legacy_tokens: BTreeMap<u32, Token>,
    pub templates: BTreeMap<String, TemplateSource>,
    pub sanitize_control_tokens: bool,
    /// The control tokens that are not special. Without it, each template shows them.
    pub chat_control_tokens: Option<Vec<String>>,
}

pub(crate) struct TemplateSource {
    /// Relative to the model folder.
    pub file: String,
    pub text: String,
}

#[derive(Default, Deserialize)]
pub(crate) struct Token {
    pub content: String,
    #[serde(default)]
    pub special: bool,
    #[serde(default)]
    single_word: bool,
    #[serde(default)]
    lstrip: bool,
    #[serde(default)]
    rstrip: bool,
    normalized: Option<bool>,
}

#[derive(Default, Deserialize)]
struct ConfigFile {
    chat_template: Option<Templates>,
    added_tokens_decoder: Option<Map<String, Value>>,
    sanitize_control_tokens: Option<bool>,
    chat_control_tokens: Option<Vec<String>>,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "`chat_template` must be a string or a list of {{name, template}}")]
enum Templates {
    One(String),
    Named(Vec<NamedTemplate>),
}

#[derive(Deserialize)]
struct NamedTemplate {
    name: String,
    template: String,
}

impl Config {
    pub fn load(dir: &Path) -> Result<Self, TextError> {
        let path = dir.join(CONFIG);
        let ConfigFile {
            chat_template,
            added_tokens_decoder,
            sanitize_control_tokens,
            chat_control_tokens,
            mut rest,
        } = read_json(&path)?;
        let mut legacy_ids = BTreeMap::<String, u32>::new();
        if added_tokens_decoder.is_none() {
            // Only the older layout, without `added_tokens_decoder`, takes tokens from these files.
            legacy_ids = read_json(&dir.join("added_tokens.json"))?;
            rest.extend(read_json::<Map<_, _>>(&dir.join("special_tokens_map.json"))?);
        }

        let mut added_tokens = BTreeMap::new();
        for (id, token) in added_tokens_decoder.unwrap_or_default() {
            let (Ok(id), Some(token)) = (id.parse::<u32>(), Token::parse(&token)) else {
                let reason = format!("`added_tokens_decoder` must map ids to tokens; see `{id}`");
                return Err(TextError::load(&path, reason));
            };
            added_tokens.insert(id, token);
        }

        let (mut named_tokens, mut extra_tokens) = (BTreeMap::new(), Vec::new());
        let named = |(name, value): (&String, &Value)| Some((name.clone(), Token::parse(value)?));
        for (key, value) in &rest {
            let extra = key == "extra_special_tokens" || key == "additional_special_tokens";
            match value {
                Value::Array(list) if extra => {
                    extra_tokens.extend(list.iter().filter_map(Token::parse));
                }
                Value::Object(map) if extra => named_tokens.extend(map.iter().filter_map(named)),
                _ if key.ends_with("_token") => named_tokens.extend(named((key, value))),
                _ => {}
            }
        }

        let mut templates = template_files(dir)?;
        if templates.is_empty() {
            templates = chat_template.map(Templates::by_name).unwrap_or_default();
        }
        let legacy = |(content, id): (String, u32)| {
            let special = named_tokens.values().chain(&extra_tokens).any(|t| t.content == content);
            (id, Token { content, special, ..Token::default() })
        };
        let legacy_tokens = legacy_ids.into_iter().map(legacy).collect();
        Ok(Self {
            named_tokens,
            extra_tokens,
            added_tokens,
            legacy_tokens,
            templates,
            sanitize_control_tokens: sanitize_control_tokens == Some(true),
            chat_control_tokens,
        })
    }
}

/// The id of the tokenizer's EOS in a folder without tokenizer.json, if its files name one.
pub fn declared_eos_token_id(dir: &Path) -> Result<Option<u32>, TextError> {
    let config = Config::load(dir)?;
    let Some(Token { content: eos, .. }) = config.named_tokens.get("eos_token") else {
        return Ok(None);
    };
    let mut added = config.added_tokens.iter().chain(&config.legacy_tokens);
    if let Some((&id, _)) = added.find(|(_, token)| token.content == *eos) {
        return Ok(Some(id));
    }
    let vocabulary: BTreeMap<String, u32> = read_json(&dir.join("vocab.json"))?;
    let reason = format!("no tokenizer.json, vocab.json or added token has an id for {eos:?}");
    vocabulary.get(eos).map(|&id| Some(id)).ok_or_else(|| TextError::load(dir, reason))
}

impl Token {
    /// None for what is not a token, such as `"pad_token": null` or `"add_bos_token": true`.
    fn parse(value: &Value) -> Option<Self> {
        match value {
            Value::String(content) => Some(Self { content: content.clone(), ..Self::default() }),
            _ => Self::deserialize(value).ok(),
        }
    }

    pub fn to_added(&self, special: bool) -> AddedToken {
        AddedToken::from(&self.content, special)
            .single_word(self.single_word)
            .lstrip(self.lstrip)
            .rstrip(self.rstrip)
            .normalized(self.normalized.unwrap_or(!special))
    }
}

impl Templates {
    fn by_name(self) -> BTreeMap<String, TemplateSource> {
        let source = |text| TemplateSource { file: CONFIG.into(), text };
        match self {
            Self::One(text) => [("default".into(), source(text))].into(),
            Self::Named(list) => list.into_iter().map(|t| (t.name, source(t.template))).collect(),
        }
    }
}

/// The templates that a request can select, where they have files of their own.
fn template_files(dir: &Path) -> Result<BTreeMap<String, TemplateSource>, TextError> {
    let mut templates = BTreeMap::new();
    for (name, file) in [
        ("default", "chat_template.jinja".to_owned()),
        ("tool_use", format!("{NAMED_TEMPLATES}/tool_use.jinja")),
    ] {
        if let Some(text) = read_if_present(&dir.join(&file))? {
            templates.insert(name.into(), TemplateSource { file, text });
        }
    }
    Ok(templates)
}

pub(crate) fn read_if_present(path: &Path) -> Result<Option<String>, TextError> {
    let decode =
        |file| io::read_to_string(DecodeReaderBytesBuilder::new().strip_bom(true).build(file));
    match fs::File::open(path).and_then(decode) {
        Ok(text) => Ok(Some(text)),
        // A link to nothing is a damaged download, not an absent file.
        Err(error) if error.kind() == io::ErrorKind::NotFound && !path.is_symlink() => Ok(None),
        Err(error) => Err(TextError::load(path, error)),
    }
}

fn read_json<T: DeserializeOwned + Default>(path: &Path) -> Result<T, TextError> {
    let Some(text) = read_if_present(path)? else { return Ok(T::default()) };
    serde_json::from_str(&text).map_err(|error| TextError::load(path, error))
}
