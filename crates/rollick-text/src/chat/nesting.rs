//! Keeps a template from overflowing the stack, which would end the process.
//!
//! minijinja recurses once for each operator of an expression, and once for each level of a value
//! that it prints, compares or drops. The size of the source bounds both, except where a loop keeps
//! a value in a namespace.

use std::sync::LazyLock;
use std::{panic, thread};

use minijinja::value::{Value, ValueKind};
use minijinja::{Environment, Error, State};
use regex::Regex;

use super::python::invalid;

const MAX_OPERATORS: usize = 16_384;
/// Above the 128 levels that a request's JSON may have.
const MAX_DEPTH: usize = 256;
/// It is only reserved: a page counts once it is used.
const STACK_BYTES: usize = 64 << 20;
const VALUES_PER_FUEL: u64 = 8;
const FILTER: &str = "rollick_kept";

pub(super) fn install(env: &mut Environment) {
    env.add_filter(FILTER, kept);
}

pub(super) fn on_deep_stack<T: Send>(work: impl FnOnce() -> T + Send) -> Result<T, Error> {
    thread::scope(|scope| {
        let thread = thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, work);
        let thread = thread.map_err(|error| invalid(format!("cannot start a thread: {error}")))?;
        Ok(thread.join().unwrap_or_else(|cause| panic::resume_unwind(cause)))
    })
}

/// Counts in plain text too, so that it cannot disagree with the parser about where a tag ends.
pub(super) fn check_source(source: &str) -> Result<(), Error> {
    let operator = Regex::new(r"[-+*/%~|.<>=(\[{]|(?:and|or|not|if|in|is)\b");
    match operator.expect("the pattern is valid").find_iter(source).nth(MAX_OPERATORS) {
        Some(_) => Err(invalid(format!("it has over {MAX_OPERATORS} operators and brackets"))),
        None => Ok(()),
    }
}

/// The tag, and after one that sets a namespace's attributes, tags that check their new values.
pub(super) fn check_assignment(tag: &str) -> String {
    static SET: LazyLock<Regex> = LazyLock::new(|| {
        let pattern = r"(?s)^(?<body>\{%[-+]?\s*set\b(?<targets>[\w\s.,()]*)=.*?)(?<end>[-+]?%\})$";
        Regex::new(pattern).expect("the pattern is valid")
    });
    let Some(set) = SET.captures(tag) else { return tag.into() };
    let attributes = set["targets"].split([',', '(', ')']).filter(|target| target.contains('.'));
    let checks = attributes.map(|name| format!("%}}{{% set {name} = {name} | {FILTER} "));
    format!("{}{}{}", &set["body"], String::from_iter(checks), &set["end"])
}

fn kept(state: &State, value: Value) -> Result<Value, Error> {
    visit(state, &value, 0, &mut 0)?;
    // A slice is a view, so a slice of a slice hides a level.
    match value.kind() {
        ValueKind::Iterable => Ok(value.try_iter()?.collect()),
        _ => Ok(value),
    }
}

fn visit(state: &State, value: &Value, depth: usize, visited: &mut u64) -> Result<(), Error> {
    *visited += 1;
    state.consume_fuel(visited.is_multiple_of(VALUES_PER_FUEL).into())?;
    let mut inner = |value: Value| visit(state, &value, depth + 1, visited);
    match value.kind() {
        _ if depth > MAX_DEPTH => Err(invalid(format!("a value is nested over {MAX_DEPTH} deep"))),
        ValueKind::Seq | ValueKind::Iterable => value.try_iter()?.try_for_each(inner),
        ValueKind::Map => value.try_iter().into_iter().flatten().try_for_each(|key| {
            inner(key.clone())?;
            inner(value.get_item(&key)?)
        }),
        _ => Ok(()),
    }
}
