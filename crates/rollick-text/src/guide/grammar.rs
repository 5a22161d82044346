//! From `structured_outputs` to a matcher.

use std::sync::{Arc, Mutex, OnceLock};
use std::thread;

use hashlink::LruCache;
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::TokEnv;
use llguidance::{Matcher, ParserFactory};
use rollick_core::StructuredOutputs;
use serde_json::{Value, json};

use super::gbnf;
use super::vocabulary::Vocabulary;

const MAX_BYTES: usize = 256 << 10;
const CACHED_GRAMMARS: usize = 64;
/// llguidance recurses along a chain of rules. Only the pages that it touches take memory.
const STACK_BYTES: usize = 256 << 20;
/// Enough for a deep indent. With no limit, a weak model may write spaces until its tokens run out.
const WHITESPACE: &str = r"[\x20\x0A\x0D\x09]{1,40}";

type Compiled = Arc<OnceLock<Result<Matcher, String>>>;

pub(super) struct Compiler {
    pub vocabulary: Arc<Vocabulary>,
    factory: ParserFactory,
    /// Only requests for one grammar wait for each other.
    cache: Mutex<LruCache<String, Compiled>>,
}

impl Compiler {
    pub fn new(vocabulary: Vocabulary) -> Result<Self, String> {
        let vocabulary = Arc::new(vocabulary);
        let mut factory =
            ParserFactory::new_simple(&(vocabulary.clone() as TokEnv)).map_err(brief)?;
        factory.quiet().limits_mut().verbose_errors = false;
        Ok(Self { vocabulary, factory, cache: Mutex::new(LruCache::new(CACHED_GRAMMARS)) })
    }

    /// It shares no state with another request's, so a grammar that fails midway fails only its own.
    pub fn matcher(&self, structure: &StructuredOutputs) -> Result<Matcher, String> {
        let own = StructuredOutputs { after_thinking: false, begun_tokens: 0, ..structure.clone() };
        let texts = [&own.json, &own.regex, &own.grammar, &own.whitespace_pattern];
        let texts = texts.into_iter().flatten().chain(own.choice.iter().flatten());
        let bytes: usize = texts.map(|text| text.len().max(1)).sum();
        if bytes > MAX_BYTES {
            return Err(format!("has {bytes} bytes, and the limit is {MAX_BYTES}"));
        }
        let key = serde_json::to_string(&own).expect("it is plain data");
        let compiled = {
            let mut cache = self.cache.lock().expect("no holder panics");
            let compiled = cache.get(&key).cloned().unwrap_or_default();
            cache.insert(key, compiled.clone());
            compiled
        };
        let compile = || {
            thread::scope(|scope| {
                let builder = thread::Builder::new().stack_size(STACK_BYTES);
                let thread = builder.spawn_scoped(scope, || self.compile(&own));
                thread
                    .expect("the system starts a thread")
                    .join()
                    .expect("llguidance catches panics")
            })
        };
        compiled.get_or_init(compile).as_ref().map(Matcher::deep_clone).map_err(String::clone)
    }

    fn compile(&self, structure: &StructuredOutputs) -> Result<Matcher, String> {
        let mut matcher = Matcher::new(self.factory.create_parser(source(structure)?));
        let first = matcher.compute_mask_or_eos();
        first.map(|_| matcher).map_err(|error| format!("cannot be compiled: {}", brief(error)))
    }
}

/// llguidance's errors may quote all of a grammar.
pub(super) fn brief(error: impl ToString) -> String {
    error.to_string().trim().chars().take(400).collect()
}

fn source(structure: &StructuredOutputs) -> Result<TopLevelGrammar, String> {
    let StructuredOutputs { json, json_object, regex, choice, grammar, .. } = structure;
    let any_object = (*json_object == Some(true)).then_some(r#"{"type": "object"}"#);
    let shapes_json = structure.disable_any_whitespace
        || structure.disable_additional_properties
        || structure.whitespace_pattern.is_some();
    Ok(match (json.as_deref(), any_object, regex, choice, grammar) {
        (Some(text), None, None, None, None) | (None, Some(text), None, None, None) => {
            let schema = serde_json::from_str(text)
                .map_err(|error| format!("has a schema that is not JSON: {error}"))?;
            TopLevelGrammar::from_json_schema(with_options(schema, structure)?)
        }
        (None, None, ..) if shapes_json => return Err("has an option for JSON, and no JSON".into()),
        (None, None, Some(regex), None, None) => TopLevelGrammar::from_regex(regex),
        (None, None, None, Some(choices), None) if choices.is_empty() => {
            return Err("has an empty choice".into());
        }
        (None, None, None, Some(choices), None) => {
            // As one terminal, so that a choice may be the start of another.
            let choices: Vec<_> = choices.iter().map(|choice| literal(choice)).collect();
            TopLevelGrammar::from_lark(format!("start: CHOICE\nCHOICE: {}", choices.join(" | ")))
        }
        (None, None, None, None, Some(text)) => {
            TopLevelGrammar::from_lark(gbnf::to_lark(text)?.unwrap_or_else(|| text.clone()))
        }
        _ => return Err("needs exactly one of json, json_object, regex, choice and grammar".into()),
    })
}

/// In Lark.
pub(super) fn literal(text: &str) -> String {
    Value::from(text).to_string().replace('\x7f', r"\u007f")
}

/// Puts the options in the schema, where llguidance reads them. Those that it has already stay.
pub(super) fn with_options(schema: Value, options: &StructuredOutputs) -> Result<Value, String> {
    let mut schema = match schema {
        Value::Bool(true) => json!({}),
        Value::Object(_) => schema,
        _ => return Err("has a schema that is not an object".into()),
    };
    if options.disable_additional_properties {
        close_objects(&mut schema);
    }
    let mut own = match (options.disable_any_whitespace, options.whitespace_pattern.as_deref()) {
        (true, Some(_)) => {
            return Err("has both disable_any_whitespace and a pattern for it".into());
        }
        (true, None) => json!({"whitespace_flexible": false}),
        (false, None) if schema["x-guidance"]["whitespace_flexible"] == false => json!({}),
        (false, pattern) => json!({"whitespace_pattern": pattern.unwrap_or(WHITESPACE)}),
    };
    for (name, value) in schema["x-guidance"].as_object().into_iter().flatten() {
        own[name] = value.clone();
    }
    schema["x-guidance"] = own;
    Ok(schema)
}

fn close_objects(schema: &mut Value) {
    let Value::Object(keywords) = schema else {
        return schema.as_array_mut().into_iter().flatten().for_each(close_objects);
    };
    if keywords.contains_key("properties") || keywords.contains_key("patternProperties") {
        keywords.entry("additionalProperties").or_insert(false.into());
    }
    for (keyword, value) in keywords {
        match keyword.as_str() {
            "properties" | "patternProperties" | "$defs" | "definitions" => {
                value
                    .as_object_mut()
                    .into_iter()
                    .flat_map(|all| all.values_mut())
                    .for_each(close_objects);
            }
            "items" | "prefixItems" | "additionalProperties" | "anyOf" | "oneOf" | "allOf" => {
                close_objects(value);
            }
            _ => {}
        }
    }
}
