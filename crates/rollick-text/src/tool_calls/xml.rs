//! Qwen's XML parameters. Values have no quotes, so the schema decides whether `12` is a number.

use std::collections::HashSet;
use std::slice;

use serde_json::Value;
use serde_json::value::RawValue;

pub(super) const OPEN: &str = "<parameter=";
pub(super) const CLOSE: &str = "</parameter>";
pub(super) const END: &str = "</function>";

/// The JSON object of `parameters`. `root` is the function's schema for them.
pub(super) fn arguments(parameters: &str, root: &Value) -> Option<String> {
    let (mut fields, mut rest) = (Vec::new(), parameters.trim());
    let objects = alternatives(vec![root], root);
    while !rest.is_empty() {
        let (key, after) = rest.strip_prefix(OPEN)?.split_once('>')?;
        // A value may hold the closing tag, unless another parameter follows that.
        let (text, after) = after.match_indices(CLOSE).find_map(|(end, _)| {
            let next = after[end + CLOSE.len()..].trim_start();
            (next.is_empty() || next.starts_with(OPEN)).then(|| (&after[..end], next))
        })?;
        // The template puts each value on lines of its own.
        let text = text.strip_prefix('\n').unwrap_or(text);
        let text = text.strip_suffix('\n').unwrap_or(text);
        let schemas = objects.iter().filter_map(|object| {
            let other = object.get("additionalProperties").filter(|other| **other != false);
            object["properties"].get(key).or(other)
        });
        let value = typed(text, &alternatives(schemas.collect(), root));
        fields.push(format!("{}:{value}", Value::from(key)));
        rest = after;
    }
    Some(format!("{{{}}}", fields.join(",")))
}

/// The schemas, with all that they refer to or are combined from.
fn alternatives<'a>(mut schemas: Vec<&'a Value>, root: &'a Value) -> Vec<&'a Value> {
    let (mut followed, mut index) = (HashSet::new(), 0);
    while let Some(&schema) = schemas.get(index) {
        let pointer = schema["$ref"].as_str().filter(|&pointer| followed.insert(pointer));
        schemas.extend(pointer.and_then(|pointer| root.pointer(pointer.strip_prefix('#')?)));
        let lists = ["anyOf", "oneOf", "allOf"].map(|name| schema[name].as_array());
        schemas.extend(lists.into_iter().flatten().flatten());
        index += 1;
    }
    schemas
}

/// As JSON.
fn typed(text: &str, schemas: &[&Value]) -> String {
    let literal = match text.trim() {
        // Templates print these as Python does, and models copy that.
        "True" => Some("true"),
        "False" => Some("false"),
        "None" => Some("null"),
        json => serde_json::from_str::<&RawValue>(json).ok().map(RawValue::get),
    };
    let allows = |kind| schemas.iter().any(|schema| names_kind(schema, kind));
    let fits = |json: &&str| match kind_of(json) {
        // A string is written bare, so its quotes belong to it.
        "string" => false,
        kind => allows(kind) || !(schemas.is_empty() || allows("string")),
    };
    literal.filter(fits).map_or_else(|| Value::from(text).to_string(), String::from)
}

fn names_kind(schema: &Value, kind: &str) -> bool {
    let types = schema["type"].as_array().map_or(slice::from_ref(&schema["type"]), Vec::as_slice);
    let mut values = schema["enum"].as_array().into_iter().flatten().chain(schema.get("const"));
    types.iter().any(|name| name == kind || name == "integer" && kind == "number")
        || values.any(|value| kind_of(&value.to_string()) == kind)
}

fn kind_of(json: &str) -> &'static str {
    match json.as_bytes()[0] {
        b'"' => "string",
        b'{' => "object",
        b'[' => "array",
        b't' | b'f' => "boolean",
        b'n' => "null",
        _ => "number",
    }
}
