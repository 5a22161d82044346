//! The parameters of an XML call, in Lark. A string is written bare, and any other value as JSON.

use std::slice;

use serde_json::{Map, Value, json};

use super::grammar::literal;

pub(super) const CLOSE: &str = "\n</parameter>";
/// How many references and alternatives of one parameter are followed.
const MAX_SCHEMAS: usize = 256;
/// What only the whole object's schema could hold a call to.
const OF_THE_WHOLE: [&str; 8] = [
    "$ref",
    "allOf",
    "anyOf",
    "oneOf",
    "minProperties",
    "maxProperties",
    "dependentRequired",
    "if",
];
const OF_A_STRING: [&str; 5] = ["pattern", "format", "minLength", "maxLength", "not"];

/// In the schema's order. `free_text` is the rule for any string and the closing tag.
pub(super) fn parameters(root: &Value, free_text: &str) -> Result<String, String> {
    let is_strict = root["x-guidance"]["lenient"] == false;
    if let Some(keyword) = OF_THE_WHOLE.iter().find(|own| is_strict && root.get(own).is_some()) {
        return Err(format!("is strict, and XML calls cannot be held to its {keyword}"));
    }
    let required = || root["required"].as_array().into_iter().flatten().flat_map(Value::as_str);
    let listed = root["properties"].as_object().into_iter().flatten();
    let unlisted = required().filter(|name| root["properties"].get(name).is_none());
    let unlisted = unlisted.map(|name| (name, &root["additionalProperties"]));
    let mut all = String::new();
    for (name, schema) in listed.map(|(name, schema)| (name.as_str(), schema)).chain(unlisted) {
        let kinds = Reader { root, is_strict, left: MAX_SCHEMAS }.kinds(schema)?;
        let value = match kinds.strings {
            // It takes in every other value.
            None => free_text.into(),
            Some(strings) => {
                let strings = strings.iter().map(|own| literal(&format!("{own}{CLOSE}")));
                let has_strings = strings.len() > 0;
                let json =
                    || format!("%json {} {}", alone(schema, root, has_strings), literal(CLOSE));
                Vec::from_iter(strings.chain((kinds.others || !has_strings).then(json))).join(" | ")
            }
        };
        let opening = literal(&format!("<parameter={name}>\n"));
        let times = if required().any(|own| own == name) { "" } else { "?" };
        all += &format!(r#"({opening} ({value}) "\n"){times} "#);
    }
    Ok(all)
}

/// The values that a schema allows.
struct Kinds<'a> {
    /// `None` is any string.
    strings: Option<Vec<&'a str>>,
    others: bool,
}

impl Kinds<'_> {
    fn and(self, other: Self) -> Self {
        let strings = match (self.strings, other.strings) {
            (Some(own), Some(other)) => {
                Some(own.into_iter().filter(|own| other.contains(own)).collect())
            }
            (own, other) => own.or(other),
        };
        Self { strings, others: self.others && other.others }
    }

    fn or(self, other: Self) -> Self {
        let strings = self.strings.zip(other.strings).map(|(own, other)| [own, other].concat());
        Self { strings, others: self.others || other.others }
    }
}

struct Reader<'a> {
    root: &'a Value,
    is_strict: bool,
    left: usize,
}

impl<'a> Reader<'a> {
    fn kinds(&mut self, schema: &'a Value) -> Result<Kinds<'a>, String> {
        let too_many = || format!("has a parameter with over {MAX_SCHEMAS} alternatives");
        self.left = self.left.checked_sub(1).ok_or_else(too_many)?;
        let list =
            |value: &'a Value| value.as_array().map_or(slice::from_ref(value), Vec::as_slice);
        let mut kinds = Kinds { strings: None, others: true };
        for (keyword, value) in schema.as_object().into_iter().flatten() {
            let own = match keyword.as_str() {
                "type" => Kinds {
                    strings: list(value).iter().all(|kind| kind != "string").then(Vec::new),
                    others: list(value).iter().any(|kind| kind != "string"),
                },
                "const" | "enum" => {
                    let values =
                        if keyword == "enum" { list(value) } else { slice::from_ref(value) };
                    let strings = Some(values.iter().flat_map(Value::as_str).collect());
                    Kinds { strings, others: !values.iter().all(Value::is_string) }
                }
                "$ref" => self.kinds(target(value, self.root).ok_or(format!("has no {value}"))?)?,
                "allOf" | "anyOf" | "oneOf" => {
                    let all: Result<Vec<_>, _> =
                        list(value).iter().map(|own| self.kinds(own)).collect();
                    let join = if keyword == "allOf" { Kinds::and } else { Kinds::or };
                    all?.into_iter().reduce(join).ok_or(format!("has an empty {keyword}"))?
                }
                _ => continue,
            };
            kinds = kinds.and(own);
        }
        let has_strings = kinds.strings.as_ref().is_none_or(|own| !own.is_empty());
        match OF_A_STRING
            .iter()
            .find(|own| self.is_strict && has_strings && schema.get(own).is_some())
        {
            Some(keyword) => {
                Err(format!("is strict, and XML calls cannot hold a string to {keyword}"))
            }
            None => Ok(kinds),
        }
    }
}

fn target<'a>(reference: &Value, root: &'a Value) -> Option<&'a Value> {
    root.pointer(reference.as_str()?.strip_prefix('#')?)
}

/// A parameter's schema as a document of its own, with the parts of `root` that it refers to.
fn alone(schema: &Value, root: &Value, drops_strings: bool) -> Value {
    let mut references = Vec::new();
    let mut parts = vec![renumbered(schema, root, &mut references)];
    let mut definitions = Map::new();
    while let Some(reference) = references.get(definitions.len()).copied() {
        let own = renumbered(target(reference, root).expect("it was found"), root, &mut references);
        definitions.insert(format!("d{}", definitions.len()), own);
    }
    parts.extend(
        drops_strings.then(|| json!({"type": ["null", "boolean", "number", "array", "object"]})),
    );
    json!({"allOf": parts, "$defs": definitions, "x-guidance": root["x-guidance"]})
}

/// A copy whose references point to `$defs`, by their places in `references`.
fn renumbered<'a>(value: &'a Value, root: &Value, references: &mut Vec<&'a Value>) -> Value {
    let Value::Object(keys) = value else {
        let items =
            value.as_array().map(|all| all.iter().map(|own| renumbered(own, root, references)));
        return items.map_or(value.clone(), Value::from_iter);
    };
    let kept = keys.iter().filter(|(key, _)| !["$defs", "x-guidance"].contains(&key.as_str()));
    let copy = kept.map(|(key, value)| {
        if key != "$ref" || target(value, root).is_none() {
            return (key, renumbered(value, root, references));
        }
        let place = references.iter().position(|&own| own == value).unwrap_or(references.len());
        references.extend((place == references.len()).then_some(value));
        (key, format!("#/$defs/d{place}").into())
    });
    copy.collect()
}
