//! Python's behaviour, where minijinja's own would change a prompt.

use minijinja::value::{Value, ValueKind};
use minijinja::{Environment, Error, ErrorKind, State, escape_formatter, filters};
use minijinja_contrib::pycompat;

pub(super) fn install(env: &mut Environment) {
    env.set_unknown_method_callback(method);
    env.set_formatter(|out, state, value| escape_formatter(out, state, &spell_float(value)));
    env.add_filter("string", |state: &State, v: &Value| filters::string(state, &spell_float(v)));
    env.add_filter("trim", |value: &Value, chars: Option<&str>| {
        let text = spell_float(value).to_string();
        text.trim_matches(|c| chars.map_or(is_space(c), |chars| chars.contains(c))).to_owned()
    });
    // `tools` is none when there are none, and templates guard it with this test.
    env.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    env.add_test("sequence", |value: &Value| {
        use ValueKind::{Iterable, Map, Seq, String, Undefined};
        // A slice or a sum of lists is a list in Python, and may be a lazy iterable here.
        matches!(value.kind(), Seq | Iterable | Map | String | Undefined)
    });
}

pub(super) fn invalid(reason: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidOperation, reason.into())
}

fn method(state: &mut State, value: &Value, name: &str, args: &[Value]) -> Result<Value, Error> {
    match (value.as_str(), name, args) {
        (Some(text), "strip", []) => Ok(text.trim_matches(is_space).into()),
        (Some(text), "lstrip", []) => Ok(text.trim_start_matches(is_space).into()),
        (Some(text), "rstrip", []) => Ok(text.trim_end_matches(is_space).into()),
        _ => pycompat::unknown_method_callback(state, value, name, args),
    }
}

/// Python also counts the four separator controls, and a sampled turn can end in any byte.
fn is_space(c: char) -> bool {
    c.is_whitespace() || ('\x1c'..='\x1f').contains(&c)
}

fn spell_float(value: &Value) -> Value {
    let is_float = value.is_number() && !value.is_integer();
    match is_float.then(|| f64::try_from(value.clone())) {
        Some(Ok(number)) => float_repr(number).into(),
        _ => value.clone(),
    }
}

/// Rust's `{:?}` has the same digits and turns to an exponent at the same sizes; Python gives
/// the exponent a sign and two digits.
pub(super) fn float_repr(number: f64) -> String {
    let text = format!("{number:?}");
    match text.split_once('e').and_then(|(digits, e)| Some((digits, e.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text,
    }
}
