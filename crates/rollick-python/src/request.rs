//! Python's prompts and parameters as Rust's. What is nested comes as JSON.

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use rollick::{Engine, Request, SamplingParams, Tokenizer};
use rollick_core::Field;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::error::{from_adapter, naming};

type JsonError = serde_path_to_error::Error<serde_json::Error>;

/// Checks every request, so that none runs unless all can. Errors number them from `first`.
pub fn requests(
    engine: &Engine,
    prompts: &[(Bound<'_, PyAny>, String)],
    first: usize,
    priority: i64,
    cache_salt: Option<&str>,
    adapter: Option<&str>,
) -> PyResult<Vec<Request>> {
    let adapter = adapter.map(|name| engine.adapter(name)).transpose().map_err(from_adapter)?;
    let convert = |(token_ids, json): &(Bound<'_, PyAny>, String)| {
        let request = Request {
            token_ids: token_ids.extract().map_err(|e| naming(token_ids.py(), "token_ids", e))?,
            params: params(json)?,
            priority,
            cache_salt: cache_salt.map(str::to_owned),
            adapter: adapter.clone(),
        };
        // Other threads run on while a grammar is compiled.
        let check = || engine.check(request.clone());
        let is_guided = request.params.guided_by().is_some();
        let verdict = if is_guided { token_ids.py().detach(check) } else { check() };
        verdict.map_err(value_error)?;
        Ok(request)
    };
    let named = (first..).zip(prompts).map(|(index, prompt)| {
        convert(prompt).map_err(|error| naming(prompt.0.py(), &format!("prompt {index}"), error))
    });
    named.collect()
}

pub fn parse<T: DeserializeOwned>(json: &str) -> PyResult<T> {
    read(json).map_err(|error| value_error(describe(&error)))
}

pub fn params(json: &str) -> PyResult<SamplingParams> {
    read(json).map_err(|error| {
        let name = error.path().iter().next().map(ToString::to_string).unwrap_or_default();
        let given: Value = serde_json::from_str(json).unwrap_or_default();
        let is_mistyped = (SamplingParams::default().parameters().iter())
            .any(|own| own.name == name && !has_type(&given[&name], &own.value));
        let message = describe(&error);
        if is_mistyped { PyTypeError::new_err(message) } else { value_error(message) }
    })
}

fn has_type(value: &Value, field: &Field) -> bool {
    let integer = |value: &Value| value.is_i64() || value.is_u64();
    let list = |value: &Value, item: &dyn Fn(&Value) -> bool| {
        value.as_array().is_some_and(|items| items.iter().all(item))
    };
    match field {
        Field::Switch(_) => value.is_boolean(),
        Field::Count(_) | Field::OptionalCount(_) | Field::Seed(_) => integer(value),
        Field::Number(_) => value.is_number(),
        Field::Strings(_) => list(value, &Value::is_string),
        Field::Ids(_) | Field::OptionalIds(_) => list(value, &integer),
        Field::IdRows(_) => list(value, &|row| list(row, &integer)),
        Field::Biases(_) => value.as_object().is_some_and(|all| {
            // JSON has made each key a string.
            let is_float = |key: &str| key.parse::<Value>().is_ok_and(|key| key.is_f64());
            all.iter().all(|(key, bias)| !is_float(key) && bias.is_number())
        }),
        // Whatever is not one of its names is a wrong value.
        Field::Mode(_) => true,
        Field::Structure(_) => value.is_object(),
    }
}

fn read<T: DeserializeOwned>(json: &str) -> Result<T, JsonError> {
    serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_str(json))
}

/// The caller never saw the JSON, so a position in it would not help.
fn describe(error: &JsonError) -> String {
    rollick::cli::without_place(&error.to_string(), error.inner()).into()
}

pub fn tokenizer(engine: &Engine) -> PyResult<&Tokenizer> {
    let tokenizer = engine.tokenizer().map(|tokenizer| &**tokenizer);
    tokenizer.ok_or_else(|| value_error("the engine has no tokenizer, so it takes only token ids"))
}

pub fn value_error(problem: impl ToString) -> PyErr {
    PyValueError::new_err(problem.to_string())
}
