//! Lines as JSON, for the Python package. They pass through [`Rollout`] both ways, so the format has
//! one definition.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::value::RawValue;

use super::{MAX_LINE_BYTES, Rollout, VERSION};
use crate::cli::lines::{Line, Lines};

type Keys<'a> = BTreeMap<String, &'a RawValue>;

/// A line with its newline. `fields` is an object with all of its keys but `version`, and the keys
/// of the object `extra` follow them.
pub fn line(fields: &str, extra: &str) -> Result<Vec<u8>> {
    let fields = fields.strip_prefix('{').context("a line is a JSON object")?;
    let rollout = Rollout::parse(format!(r#"{{"version":{VERSION},{fields}"#).as_bytes())?;
    let mut line = rollout.to_line()?;
    if !serde_json::from_str::<Keys>(extra)?.is_empty() {
        line.truncate(line.len() - b"}\n".len());
        line.extend([",", &extra.trim()[1..], "\n"].map(str::as_bytes).concat());
        ensure!(line.len() <= MAX_LINE_BYTES, "the line is over {} MiB", MAX_LINE_BYTES >> 20);
    }
    Ok(line)
}

/// Gives each line's place, and as JSON objects its origin, its sample and its other keys.
pub struct Reader(Lines);

impl Reader {
    pub fn open(path: &Path) -> Result<Self> {
        Lines::open(path, MAX_LINE_BYTES).map(Self)
    }
}

impl Iterator for Reader {
    type Item = Result<[String; 4]>;

    fn next(&mut self) -> Option<Self::Item> {
        Some(self.0.next()?.and_then(|Line { number, text }| {
            let place = format!("{}, line {number}", self.0.name);
            let parts = text.map_err(|problem| anyhow!(problem)).and_then(|text| parts(&text));
            let [origin, sample, extra] = parts.with_context(|| place.clone())?;
            Ok([place, origin, sample, extra])
        }))
    }
}

fn parts(line: &str) -> Result<[String; 3]> {
    let rollout = Rollout::parse(line.as_bytes())?;
    let origin = serde_json::to_string(&rollout.origin)?;
    // A `Value` widens each f32, as the engine's results do on their way to Python.
    let sample = serde_json::to_value(&rollout.sample)?;
    let (mut extra, known): (Keys, Keys) =
        (serde_json::from_str(line)?, serde_json::from_str(&origin)?);
    extra.retain(|key, _| !known.contains_key(key) && sample.get(key).is_none());
    Ok([origin, sample.to_string(), serde_json::to_string(&extra)?])
}
