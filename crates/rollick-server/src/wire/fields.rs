//! Reads a JSON body field by field, so that every field is either used or accounted for.

use std::collections::BTreeMap;

use axum::http::StatusCode;
use serde::de::DeserializeOwned;
use serde::de::value::MapDeserializer;
use serde_json::Value;
use serde_json::value::RawValue;

use crate::error::ApiError;

/// A parsed JSON value takes dozens of bytes, so fields that are trees are limited by their commas
/// and brackets. No context holds that many.
const MAX_TREE_MARKS: usize = 1 << 20;
const TREES: &[&str] = &[
    "bad_words",
    "chat_template_kwargs",
    "messages",
    "response_format",
    "stop",
    "structured_outputs",
    "tool_choice",
    "tools",
];

/// What vLLM or OpenAI would act on and Rollick cannot, or not in this place, each with a value that asks for nothing.
/// Null, false and empty ask for nothing too.
const UNSUPPORTED: &[(&str, &str)] = &[
    ("audio", ""),
    ("bad_words", ""),
    ("best_of", "1"),
    ("chat_template", ""),
    ("content_parts", ""),
    ("continue_final_message", ""),
    ("documents", ""),
    ("ec_transfer_params", ""),
    ("echo", ""),
    ("features", ""),
    ("function_call", "\"none\""),
    ("functions", ""),
    ("guided_choice", ""),
    ("guided_grammar", ""),
    ("guided_json", ""),
    ("guided_regex", ""),
    ("kv_transfer_params", ""),
    ("length_penalty", "1"),
    ("logits_processors", ""),
    ("logprob_token_ids", ""),
    ("mm_processor_kwargs", ""),
    ("modalities", "[\"text\"]"),
    ("output_mode", "\"tokens\""),
    ("parse_context", ""),
    ("prompt_embeds", ""),
    ("prompt_logprob_start", "0"),
    ("prompt_logprob_token_ids", ""),
    ("reasoning_effort", ""),
    ("reasoning_ended", ""),
    ("reasoning_parser_kwargs", ""),
    ("repetition_detection", ""),
    ("response_format", "{\"type\": \"text\"}"),
    ("return_entropy", ""),
    ("return_prompt_text", ""),
    ("structural_tag", ""),
    ("structured_outputs", ""),
    ("suffix", ""),
    ("thinking_token_budget", ""),
    ("token_offsets", ""),
    ("trace_decode_token_ids", ""),
    ("truncate_prompt_tokens", ""),
    ("use_beam_search", ""),
    ("verbosity", "\"medium\""),
    ("watermarking", ""),
    ("web_search_options", ""),
];

/// Bookkeeping and hints, which change no result anywhere.
const HARMLESS: &[&str] = &[
    "flat_logprobs",
    "include_reasoning",
    "metadata",
    "output_kind",
    "output_text_buffer_length",
    "prediction",
    "prompt_cache_key",
    "safety_identifier",
    "service_tier",
    "skip_clone",
    "skip_reading_prefix_cache",
    "spaces_between_special_tokens",
    "store",
    "stream_interval",
    "user",
];

/// The fields of an object that nothing has taken yet.
pub(crate) struct Fields<'a> {
    left: BTreeMap<String, &'a RawValue>,
    ignored: Vec<String>,
}

impl<'a> Fields<'a> {
    /// `None` is a value that is not an object.
    fn inner(json: &'a str) -> Option<Result<Self, ApiError>> {
        serde_json::from_str(json).ok().map(Self::new)
    }

    pub(super) fn new(left: BTreeMap<String, &'a RawValue>) -> Result<Self, ApiError> {
        for (name, json) in TREES.iter().filter_map(|&name| Some((name, left.get(name)?.get()))) {
            if json.bytes().filter(|byte| b",[{".contains(byte)).count() > MAX_TREE_MARKS {
                return Err(ApiError::bad_request(
                    name,
                    &format!("has over {MAX_TREE_MARKS} commas and brackets"),
                ));
            }
        }
        Ok(Self { left, ignored: Vec::new() })
    }

    /// Takes the fields that `T` has.
    pub fn take<T: DeserializeOwned>(&mut self) -> Result<T, ApiError> {
        let mut left = BTreeMap::new();
        let mut leave = |path: serde_ignored::Path| {
            if let serde_ignored::Path::Map { parent: serde_ignored::Path::Root, key } = path {
                left.extend(self.left.get(&key).map(|&value| (key, value)));
            } else {
                // Its path has a `?` for each optional value on the way.
                self.ignored.push(path.to_string().replace(".?", ""));
            }
        };
        let entries =
            MapDeserializer::new(self.left.iter().map(|(key, &value)| (key.as_str(), value)));
        let taken =
            serde_path_to_error::deserialize(serde_ignored::Deserializer::new(entries, &mut leave));
        self.left = left;
        taken.map_err(|error: serde_path_to_error::Error<serde_json::Error>| {
            let message = error.to_string();
            // A missing field has no path, and only serde's message names it.
            let missing =
                || Some(message.strip_prefix("missing field `")?.split('`').next()?.into());
            let param = error.path().iter().next().map(ToString::to_string).or_else(missing);
            ApiError::new(StatusCode::BAD_REQUEST, param.as_deref(), &message)
        })
    }

    /// Takes the fields with these names, as a `T` that knows no others. A null is left out.
    pub fn take_named<'n, T: DeserializeOwned>(
        &mut self,
        names: impl IntoIterator<Item = &'n str>,
    ) -> Result<T, ApiError> {
        let named = names.into_iter().filter_map(|name| self.left.remove_entry(name));
        let left = named.filter(|(_, value)| value.get() != "null").collect();
        Self { left, ignored: Vec::new() }.take()
    }

    /// Drops the fields of [`UNSUPPORTED`] that ask for nothing, so that a route which does serve one
    /// takes the same values for "off".
    pub fn drop_unused(&mut self) {
        for (name, neutral) in UNSUPPORTED {
            if self.left.get(*name).is_some_and(|value| asks_for_nothing(value, neutral)) {
                self.left.remove(*name);
            }
        }
    }

    /// Takes the object called `name`, which may be absent, and has `read` take its fields.
    pub fn nested<T>(
        &mut self,
        name: &str,
        read: impl FnOnce(&mut Self) -> Result<T, ApiError>,
    ) -> Result<T, ApiError> {
        let json = self.left.remove(name).map(RawValue::get);
        self.read_object(name, json, read)
    }

    /// As [`Fields::nested`], for each object of a list.
    pub fn nested_list<T>(
        &mut self,
        name: &str,
        read: impl Fn(&mut Self) -> Result<T, ApiError>,
    ) -> Result<Vec<T>, ApiError> {
        let list = self.left.remove(name).and_then(|list| serde_json::from_str(list.get()).ok());
        let list: Vec<&RawValue> =
            list.ok_or_else(|| ApiError::bad_request(name, "must be a list"))?;
        let values = list.iter().map(|json| self.read_object(name, Some(json.get()), &read));
        let values = values.collect();
        self.ignored.sort();
        self.ignored.dedup();
        values
    }

    fn read_object<T>(
        &mut self,
        name: &str,
        json: Option<&'a str>,
        read: impl FnOnce(&mut Self) -> Result<T, ApiError>,
    ) -> Result<T, ApiError> {
        let json = json.filter(|&json| json != "null");
        let mut inner = Self::inner(json.unwrap_or("{}"))
            .ok_or_else(|| ApiError::bad_request(name, "must be an object"))??;
        let value = read(&mut inner)?;
        self.ignored.extend(inner.finish()?);
        Ok(value)
    }

    /// Reads fields of the object at `path`, if there is one, and leaves them to be taken later.
    pub fn peek<T: DeserializeOwned>(&self, path: &[&str]) -> Result<Option<T>, ApiError> {
        let inner = path.first().and_then(|&name| Self::inner(self.left.get(name)?.get()));
        match inner.transpose()? {
            Some(mut inner) if path.len() == 1 => inner.take().map(Some),
            Some(inner) => inner.peek(&path[1..]),
            None => Ok(None),
        }
    }

    /// The JSON of a field that nothing has taken yet.
    pub fn raw(&self, name: &str) -> Option<&'a str> {
        self.left.get(name).map(|json| json.get())
    }

    /// Takes these fields, and refuses any that asks for something. See [`UNSUPPORTED`].
    pub fn refuse(&mut self, unsupported: &[(&str, &str)]) -> Result<(), ApiError> {
        for (name, neutral) in unsupported {
            if self.left.remove(*name).is_some_and(|value| !asks_for_nothing(value, neutral)) {
                return Err(ApiError::unsupported(name));
            }
        }
        Ok(())
    }

    /// Notes something that the request has and that takes no effect.
    pub fn ignore(&mut self, name: String) {
        self.ignored.push(name);
    }

    /// Refuses what would have changed the result. Unknown fields are let through, as vLLM does,
    /// but returned by name.
    pub(super) fn finish(mut self) -> Result<Vec<String>, ApiError> {
        for (name, value) in self.left {
            match UNSUPPORTED.iter().find(|(known, _)| *known == name) {
                Some((_, neutral)) if asks_for_nothing(value, neutral) => {}
                Some(_) => return Err(ApiError::unsupported(&name)),
                None if value.get() == "null" || HARMLESS.contains(&name.as_str()) => {}
                None => self.ignored.push(name),
            }
        }
        Ok(self.ignored)
    }
}

fn asks_for_nothing(value: &RawValue, neutral: &str) -> bool {
    let parse = |json: &str| serde_json::from_str::<Value>(json).ok();
    let Some(value) = Some(value.get()).filter(|json| json.len() < 256).and_then(parse) else {
        return false;
    };
    let same =
        |other: Value| value == other || (value.is_number() && value.as_f64() == other.as_f64());
    ["null", "false", "[]", "{}", "\"\"", neutral].into_iter().filter_map(parse).any(same)
}
