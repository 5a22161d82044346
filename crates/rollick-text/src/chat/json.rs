//! The `tojson` of transformers, which is Python's `json.dumps`.

use minijinja::Error;
use minijinja::value::{Kwargs, Value, ValueKind};
use serde_json::Value as Json;

use super::arguments::Verbatim;
use super::python::{float_repr, invalid};

const MAX_INDENT: usize = 64;
/// A namespace can hold itself.
const MAX_DEPTH: usize = 256;

pub(super) fn tojson(
    value: &Value,
    ensure_ascii: Option<Value>,
    indent: Option<Value>,
    kwargs: Kwargs,
) -> Result<String, Error> {
    let is_true = |flag: Option<Value>| flag.is_some_and(|flag| flag.is_true());
    let ensure_ascii = is_true(ensure_ascii.or(kwargs.get("ensure_ascii")?));
    let sort_keys = is_true(kwargs.get("sort_keys")?);
    let indent = indent.or(kwargs.get("indent")?).map(indent_unit).transpose()?;
    let [comma, colon] = match kwargs.get::<Option<Vec<String>>>("separators")? {
        Some(pair) => pair.try_into().map_err(|_| invalid("`separators` must be two strings"))?,
        None => [if indent.is_some() { "," } else { ", " }.to_owned(), ": ".to_owned()],
    };
    kwargs.assert_all_used()?;

    if value.is_undefined() {
        return Err(invalid("tojson was given an undefined value"));
    }
    Style { ensure_ascii, sort_keys, indent, comma, colon }.dump(value, 0)
}

fn indent_unit(indent: Value) -> Result<String, Error> {
    match (indent.as_str(), indent.as_usize()) {
        (Some(unit), _) => Ok(unit.to_owned()),
        (_, Some(width @ 0..=MAX_INDENT)) => Ok(" ".repeat(width)),
        _ => Err(invalid(format!("`indent` must be a string, or a width up to {MAX_INDENT}"))),
    }
}

struct Style {
    ensure_ascii: bool,
    sort_keys: bool,
    indent: Option<String>,
    comma: String,
    colon: String,
}

impl Style {
    fn dump(&self, value: &Value, depth: usize) -> Result<String, Error> {
        if let Some(Verbatim(json)) = value.downcast_object_ref() {
            return Ok(json.clone());
        }
        Ok(match value.kind() {
            _ if depth > MAX_DEPTH => return Err(invalid("tojson's value is nested too deeply")),
            ValueKind::Seq | ValueKind::Iterable => {
                let items = value.try_iter()?.map(|item| self.dump(&item, depth + 1));
                format!("[{}]", self.lay_out(items.collect::<Result<_, _>>()?, depth))
            }
            ValueKind::Map => {
                let mut keys: Vec<_> = value.try_iter()?.collect();
                if self.sort_keys {
                    keys.sort();
                }
                let fields = keys.iter().map(|key| {
                    let item = self.dump(&value.get_item(key)?, depth + 1)?;
                    Ok(self.quote(&key.to_string()) + &self.colon + &item)
                });
                format!("{{{}}}", self.lay_out(fields.collect::<Result<_, Error>>()?, depth))
            }
            _ => match serde_json::to_value(value).map_err(|error| invalid(error.to_string()))? {
                Json::String(text) => self.quote(&text),
                json => {
                    json.as_f64().filter(|_| json.is_f64()).map_or(json.to_string(), float_repr)
                }
            },
        })
    }

    fn lay_out(&self, items: Vec<String>, depth: usize) -> String {
        if items.is_empty() {
            return String::new();
        }
        let line = |depth| match &self.indent {
            Some(unit) => format!("\n{}", unit.repeat(depth)),
            None => String::new(),
        };
        let inner = line(depth + 1);
        format!("{inner}{}{}", items.join(&format!("{}{inner}", self.comma)), line(depth))
    }

    fn quote(&self, text: &str) -> String {
        let quoted = Json::from(text).to_string();
        if !self.ensure_ascii {
            return quoted;
        }
        let escape = |unit: u16| match u8::try_from(unit) {
            Ok(byte @ ..0x7F) => char::from(byte).to_string(),
            _ => format!("\\u{unit:04x}"),
        };
        quoted.encode_utf16().map(escape).collect()
    }
}
