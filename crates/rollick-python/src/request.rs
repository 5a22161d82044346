//! Python's prompts and parameters as Rust's. What is nested comes as JSON.

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use rollick::{Engine, Request, SamplingParams, Tokenizer};
use serde::de::DeserializeOwned;

use crate::error::{from_adapter, naming};
use crate::settings::in_python_terms;

/// Checks every request, so that none runs unless all can.
pub fn requests(
    engine: &Engine,
    prompts: &[(Bound<'_, PyAny>, String)],
    priority: i64,
    cache_salt: Option<&str>,
    adapter: Option<&str>,
) -> PyResult<Vec<Request>> {
    let adapter = adapter.map(|name| engine.adapter(name)).transpose().map_err(from_adapter)?;
    let convert = |(token_ids, params): &(Bound<'_, PyAny>, String)| {
        let request = Request {
            token_ids: token_ids.extract().map_err(|e| naming(token_ids.py(), "token_ids", e))?,
            params: parse::<SamplingParams>(params)?,
            priority,
            cache_salt: cache_salt.map(str::to_owned),
            adapter: adapter.clone(),
        };
        // Other threads run on while a grammar is compiled.
        let check = || engine.check(request.clone());
        let is_guided = request.params.guided_by().is_some();
        let verdict = if is_guided { token_ids.py().detach(check) } else { check() };
        verdict.map_err(|error| match error.param {
            // Its message names a flag. Others may quote the caller's strings.
            "routed_experts_prompt_start" => value_error(in_python_terms(&error.to_string())),
            _ => value_error(error),
        })?;
        Ok(request)
    };
    let named = prompts.iter().enumerate().map(|(index, prompt)| {
        convert(prompt).map_err(|error| naming(prompt.0.py(), &format!("prompt {index}"), error))
    });
    named.collect()
}

pub fn parse<T: DeserializeOwned>(json: &str) -> PyResult<T> {
    let mut reader = serde_json::Deserializer::from_str(json);
    serde_path_to_error::deserialize(&mut reader).map_err(|error| {
        // The caller never saw the JSON, so a position in it would not help.
        let message = error.to_string();
        let message = message.rsplit_once(" at line ").map_or(&*message, |(start, _)| start);
        if message.contains("invalid type") {
            PyTypeError::new_err(message.to_owned())
        } else {
            value_error(message)
        }
    })
}

pub fn tokenizer(engine: &Engine) -> PyResult<&Tokenizer> {
    let tokenizer = engine.tokenizer().map(|tokenizer| &**tokenizer);
    tokenizer.ok_or_else(|| value_error("the engine has no tokenizer, so it takes only token ids"))
}

pub fn value_error(problem: impl ToString) -> PyErr {
    PyValueError::new_err(problem.to_string())
}
