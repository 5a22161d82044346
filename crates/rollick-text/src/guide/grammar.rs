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
/// The cost of a regex can grow with the square of its length.
const MAX_REGEX_BYTES: usize = 8 << 10;
/// Each may take much memory.
const COMPILES_AT_A_TIME: usize = 4;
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
    lanes: [Mutex<()>; COMPILES_AT_A_TIME],
}

impl Compiler {
    pub fn new(vocabulary: Vocabulary) -> Result<Self, String> {
        let vocabulary = Arc::new(vocabulary);
        let mut factory =
            ParserFactory::new_simple(&(vocabulary.clone() as TokEnv)).map_err(brief)?;
        let limits = factory.quiet().limits_mut();
        limits.verbose_errors = false;
        // The work for one mask, of which the defaults deny some plain regexes enough.
        (limits.step_lexer_fuel, limits.step_max_items) = (2_000_000, 1_000_000);
        let cache = Mutex::new(LruCache::new(CACHED_GRAMMARS));
        Ok(Self { vocabulary, factory, cache, lanes: Default::default() })
    }

    /// It shares no state with another request's, so a grammar that fails midway fails only its own.
    pub fn matcher(&self, structure: &StructuredOutputs) -> Result<Matcher, String> {
        let own = StructuredOutputs { after_thinking: None, begun_tokens: 0, ..structure.clone() };
        let texts = [&own.json, &own.regex, &own.grammar, &own.whitespace_pattern];
        let texts = texts.into_iter().flatten().chain(own.choice.iter().flatten());
        let bytes: usize = texts.map(|text| text.len().max(1)).sum();
        if bytes > MAX_BYTES {
            return Err(format!("has {bytes} bytes, and the limit is {MAX_BYTES}"));
        }
        if own.regex.as_ref().is_some_and(|regex| regex.len() > MAX_REGEX_BYTES) {
            return Err(format!("has a regex of over {MAX_REGEX_BYTES} bytes"));
        }
        let key = serde_json::to_string(&own).expect("it is plain data");
        let compiled = {
            let mut cache = self.cache.lock().expect("no holder panics");
            let compiled = cache.get(&key).cloned().unwrap_or_default();
            cache.insert(key, compiled.clone());
            compiled
        };
        let compile = || {
            let free = self.lanes.iter().find_map(|lane| lane.try_lock().ok());
            let _lane = free.or_else(|| self.lanes[bytes % COMPILES_AT_A_TIME].lock().ok());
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
    let message = error.to_string().replace("<non-verbose/>", "");
    let message = message.replace("NoExtensionBias", "no token can go on to a match");
    let cause = if message.starts_with("panic") { message.lines().next() } else { None };
    cause.unwrap_or(&message).trim().chars().take(400).collect()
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
    adjust(&mut schema, options.disable_additional_properties)?;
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

/// Refuses the numbers that llguidance would change. With `closes`, objects get only their listed
/// properties.
fn adjust(schema: &mut Value, closes: bool) -> Result<(), String> {
    let listed = schema["enum"].as_array().into_iter().flatten().chain(schema.get("const"));
    if let Some(number) = listed.filter_map(Value::as_f64).find(|own| own.abs() >= 2f64.powi(53)) {
        return Err(format!(
            "lists the number {number:e}, and a grammar keeps only those under 2^53"
        ));
    }
    if schema["multipleOf"].as_f64().is_some_and(|step| step > 1e8) {
        return Err("has a multipleOf of over 1e8".into());
    }
    let mut required = schema["required"].as_array().into_iter().flatten().flat_map(Value::as_str);
    let lists_all = required.all(|name| schema["properties"].get(name).is_some());
    let Value::Object(keywords) = schema else {
        return schema.as_array_mut().into_iter().flatten().try_for_each(|own| adjust(own, closes));
    };
    // The parts of an `allOf` list only some of the properties each.
    let closes = closes && !keywords.contains_key("allOf");
    if closes && lists_all && keywords.contains_key("properties") {
        keywords.entry("additionalProperties").or_insert(false.into());
    }
    keywords.iter_mut().try_for_each(|(keyword, value)| match (keyword.as_str(), value) {
        ("properties" | "patternProperties" | "$defs" | "definitions", Value::Object(all)) => {
            all.values_mut().try_for_each(|own| adjust(own, closes))
        }
        ("items" | "prefixItems" | "additionalProperties" | "anyOf" | "oneOf" | "allOf", own) => {
            adjust(own, closes)
        }
        _ => Ok(()),
    })
}
