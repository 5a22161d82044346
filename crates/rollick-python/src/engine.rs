//! The engine's handle.

use std::sync::{Arc, Mutex};

use pyo3::prelude::*;
use pyo3::types::PyDict;
use rollick::ChatOptions;
use serde_json::Value;

use crate::batch::Batch;
use crate::error::{EngineError, from_engine, from_load};
use crate::fork::ProcessLocal;
use crate::request::{parse, requests, tokenizer, value_error};
use crate::wait::in_background;
use crate::{log, settings};

/// A dict of the named fields of structs.
macro_rules! fields {
    ($py:expr, $($from:expr => [$($field:ident),+]),+) => {{
        let dict = PyDict::new($py);
        $($(dict.set_item(stringify!($field), &$from.$field)?;)+)+
        Ok(dict)
    }};
}

#[pyclass(frozen, module = "rollick._native")]
pub struct Engine(ProcessLocal<Mutex<Option<Arc<rollick::Engine>>>>);

impl Engine {
    fn open(&self) -> PyResult<Arc<rollick::Engine>> {
        let engine = self.0.get()?.lock().expect("no holder panics").clone();
        engine.ok_or_else(|| EngineError::new_err("the engine is closed"))
    }
}

#[pymethods]
impl Engine {
    #[new]
    fn new(py: Python<'_>, model: String, settings: &Bound<'_, PyAny>) -> PyResult<Self> {
        log::install();
        let config = settings::config(settings)?;
        let engine = in_background(py, move || rollick::load(&model, &config))?;
        Ok(Self(ProcessLocal::new(Mutex::new(Some(Arc::new(engine.map_err(from_load)?))))))
    }

    fn close(&self, py: Python<'_>) {
        if let Ok(slot) = self.0.get() {
            let engine = slot.lock().expect("no holder panics").take();
            py.detach(|| drop(engine));
        }
    }

    fn info<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let engine = self.open()?;
        fields!(
            py,
            engine.info() => [model, numerics, device, max_num_seqs, kv_cache_tokens],
            engine.info().limits => [vocab_size, max_model_len, eos_token_ids]
        )
    }

    fn stats<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let stats = self.open()?.stats();
        fields!(py, stats => [
            running, waiting, kv_blocks_held, kv_blocks_touched, graph_steps, eager_steps,
            computed_tokens, prompt_tokens, generated_tokens, preemptions, prefix_cache_queries,
            prefix_cache_hits
        ])
    }

    fn encode_text(&self, py: Python<'_>, text: &str) -> PyResult<Vec<u32>> {
        py.detach(|| tokenizer(&*self.open()?)?.encode_prompt(text).map_err(value_error))
    }

    /// `chat` is the JSON of the messages, the tools and the template's other variables.
    fn encode_chat(&self, py: Python<'_>, chat: &str) -> PyResult<Vec<u32>> {
        py.detach(|| {
            let (messages, tools, kwargs): (Vec<Value>, _, _) = parse(chat)?;
            let options = ChatOptions { tools, kwargs, ..ChatOptions::default() };
            tokenizer(&*self.open()?)?.encode_chat(&messages, &options).map_err(value_error)
        })
    }

    /// Each prompt is its token ids and the JSON of its parameters.
    fn submit(
        &self,
        py: Python<'_>,
        prompts: Vec<(Bound<'_, PyAny>, String)>,
        priority: i64,
        cache_salt: Option<&str>,
    ) -> PyResult<Batch> {
        let engine = self.open()?;
        let requests = requests(&engine, &prompts, priority, cache_salt)?;
        py.detach(move || Batch::submit(&engine, requests))
    }

    fn reset_prefix_cache(&self) -> PyResult<()> {
        self.open()?.reset_prefix_cache().map_err(from_engine)
    }
}
