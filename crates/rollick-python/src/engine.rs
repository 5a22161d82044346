//! The engine's handle.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use pyo3::prelude::*;
use pyo3::types::PyDict;
use rollick::{ChatOptions, LoraFiles, Messages, PauseMode, SleepLevel, WeightUpdate};

use crate::batch::Batch;
use crate::device::{DeviceTensor, Intake};
use crate::error::{EngineError, from_adapter, from_engine, from_load};
use crate::fork::ProcessLocal;
use crate::origin::{History, Origins};
use crate::request::{parse, requests, tokenizer, value_error};
use crate::tensor::{Tensor, share};
use crate::wait::{in_background, until_done};
use crate::{log, settings};

/// A dict of the named fields of structs.
macro_rules! fields {
    ($py:expr, $($from:expr => [$($field:ident),+]),+) => {{
        let dict = PyDict::new($py);
        $($(dict.set_item(stringify!($field), &$from.$field)?;)+)+
        PyResult::Ok(dict)
    }};
}

#[pyclass(frozen, module = "rollick._native")]
pub struct Engine(ProcessLocal<Mutex<Option<Arc<rollick::Engine>>>>, Arc<History>);

impl Engine {
    fn open(&self) -> PyResult<Arc<rollick::Engine>> {
        let engine = self.0.get()?.lock().expect("no holder panics").clone();
        engine.ok_or_else(|| EngineError::new_err("the engine is closed"))
    }
}

#[pymethods]
impl Engine {
    #[new]
    fn new(
        py: Python<'_>,
        model: String,
        settings: &Bound<'_, PyAny>,
        tensors: Option<Vec<Bound<'_, Tensor>>>,
    ) -> PyResult<Self> {
        log::install();
        rollick_core::setting::spell_as_keywords();
        let config = settings::config(settings)?;
        let shared = tensors.as_deref().map(share);
        let engine = in_background(py, move || match shared {
            Some(tensors) => rollick::load_with_weights(&model, tensors, &config),
            None => rollick::load(&model, &config),
        })?;
        let engine = Arc::new(engine.map_err(from_load)?);
        Ok(Self(ProcessLocal::new(Mutex::new(Some(engine))), Arc::default()))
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
            engine.info() => [numerics, device, max_num_seqs, kv_cache_tokens],
            engine.info().limits => [vocab_size, max_model_len, eos_token_ids]
        )
    }

    fn stats<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let engine = self.open()?;
        let (stats, totals, time) = (engine.stats(), engine.sample_totals(), engine.time_spent());
        let dict = fields!(py, stats => [
            running, waiting, kv_blocks_held, kv_blocks_touched, graph_steps, eager_steps,
            computed_tokens, prompt_tokens, generated_tokens, preemptions, prefix_cache_queries,
            prefix_cache_hits, drafted_tokens
        ])?;
        dict.set_item("accepted_tokens", stats.accepted_tokens.iter().sum::<u64>())?;
        for (name, count) in [
            ("finished_samples", totals.samples),
            ("finished_tokens", totals.tokens),
            ("cut_samples", totals.cut),
            ("duplicate_samples", totals.duplicates),
            ("median_length", totals.length_percentile(50).into()),
            ("p95_length", totals.length_percentile(95).into()),
            ("max_length", totals.length_percentile(100).into()),
        ] {
            dict.set_item(name, count)?;
        }
        for (name, sum) in [
            ("logprob_sum", totals.logprob_sum),
            ("prefill_seconds", time.prefill.as_secs_f64()),
            ("decode_seconds", time.decode.as_secs_f64()),
            ("preemption_seconds", time.preemption.as_secs_f64()),
            ("tail_seconds", time.tail.as_secs_f64()),
        ] {
            dict.set_item(name, sum)?;
        }
        Ok(dict)
    }

    fn status<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let status = self.open()?.status();
        let dict = fields!(py, status => [fingerprint, paused, sleeping])?;
        dict.set_item("weight_version", &*status.weight_version)?;
        Ok(dict)
    }

    fn encode_text(&self, py: Python<'_>, text: &str) -> PyResult<Vec<u32>> {
        py.detach(|| tokenizer(&*self.open()?)?.encode_prompt(text).map_err(value_error))
    }

    /// `chat` is the JSON of the messages, the tools and the template's other variables.
    fn encode_chat(&self, py: Python<'_>, chat: &str, continues: bool) -> PyResult<Vec<u32>> {
        py.detach(|| {
            let (engine, (messages, options)) = (self.open()?, parse_chat(chat)?);
            let tokenizer = tokenizer(&engine)?;
            tokenizer
                .encode_conversation(&messages, &options, continues, false)
                .map_err(value_error)
        })
    }

    /// `turn` is the JSON of the messages that follow the sampled token `last`, in the episode that
    /// `chat` opened.
    fn encode_turn(&self, py: Python<'_>, chat: &str, turn: &str, last: u32) -> PyResult<Vec<u32>> {
        py.detach(|| {
            let (engine, (opening, options)) = (self.open()?, parse_chat(chat)?);
            let (turn, eos): (Messages, _) = (parse(turn)?, &engine.info().limits.eos_token_ids);
            tokenizer(&engine)?
                .encode_turn(&opening, &turn, &options, last, eos)
                .map_err(value_error)
        })
    }

    /// Each prompt is its token ids and the JSON of its parameters. Results name the `model`, and
    /// errors number the prompts from `first`.
    #[allow(clippy::too_many_arguments)]
    fn submit(
        &self,
        py: Python<'_>,
        prompts: Vec<(Bound<'_, PyAny>, String)>,
        first: usize,
        priority: i64,
        cache_salt: Option<&str>,
        adapter: Option<&str>,
        by_sample: bool,
        model: &str,
    ) -> PyResult<Batch> {
        let engine = self.open()?;
        let requests = requests(&engine, &prompts, first, priority, cache_salt, adapter)?;
        let params = prompts.iter().map(|(_, params)| params.as_str());
        let origins = Origins::new(py, &engine, &self.1, model, &requests, params)?;
        py.detach(move || Batch::submit(&engine, requests, first, origins, by_sample))
    }

    fn intake(&self) -> PyResult<Option<Intake>> {
        Ok(self.open()?.intake().cloned().map(Intake))
    }

    #[pyo3(signature = (tensors, version, complete, on_device = Vec::new()))]
    fn update_weights(
        &self,
        py: Python<'_>,
        tensors: Vec<Bound<'_, Tensor>>,
        version: Option<String>,
        complete: bool,
        on_device: Vec<Bound<'_, DeviceTensor>>,
    ) -> PyResult<()> {
        let update = WeightUpdate { tensors: share(&tensors), version, complete };
        let lent = on_device.iter().map(|tensor| tensor.get().0.clone()).collect();
        let control =
            py.detach(|| self.open()?.update_device_weights(update, lent).map_err(from_engine))?;
        let outcome = until_done(py, control);
        _ = py.detach(|| self.open().map(|engine| self.1.note(&engine)));
        outcome
    }

    /// The names of the tensors that are not the engine's, each with the engine's type for it; and
    /// the fingerprint of `tensors`, if none is missing.
    fn differences(
        &self,
        py: Python<'_>,
        tensors: Vec<Bound<'_, Tensor>>,
        complete: bool,
    ) -> PyResult<(BTreeMap<String, &'static str>, Option<String>)> {
        let tensors = share(&tensors);
        let (differing, fingerprint) =
            py.detach(|| self.open()?.differences(tensors, complete).map_err(from_engine))?;
        Ok((differing.into_iter().map(|(name, dtype)| (name, dtype.name())).collect(), fingerprint))
    }

    /// As `load_adapter_tensors`, but nothing is loaded.
    fn adapter_digest(
        &self,
        py: Python<'_>,
        config: &str,
        tensors: Vec<Bound<'_, Tensor>>,
    ) -> PyResult<String> {
        let files = LoraFiles { config: parse(config)?, tensors: share(&tensors) };
        py.detach(|| self.open()?.adapter_digest(files).map_err(from_adapter))
    }

    /// Returns its digest.
    fn load_adapter_folder(&self, py: Python<'_>, name: &str, folder: PathBuf) -> PyResult<String> {
        py.detach(|| {
            let engine = self.open()?;
            let adapter =
                engine.read_adapter(&folder).and_then(|files| engine.load_adapter(name, files));
            Ok(adapter.map_err(from_adapter)?.digest().into())
        })
    }

    /// `config` is the JSON of adapter_config.json. Returns its digest.
    fn load_adapter_tensors(
        &self,
        py: Python<'_>,
        name: &str,
        config: &str,
        tensors: Vec<Bound<'_, Tensor>>,
    ) -> PyResult<String> {
        let files = LoraFiles { config: parse(config)?, tensors: share(&tensors) };
        py.detach(|| {
            Ok(self.open()?.load_adapter(name, files).map_err(from_adapter)?.digest().into())
        })
    }

    fn unload_adapter(&self, name: &str) -> PyResult<()> {
        self.open()?.unload_adapter(name).map_err(from_adapter)
    }

    /// Digests, by name.
    fn adapters(&self) -> PyResult<BTreeMap<String, String>> {
        let adapters = self.open()?.adapters().into_iter();
        Ok(adapters.map(|(name, adapter)| (name, adapter.digest().into())).collect())
    }

    fn pause(&self, py: Python<'_>, mode: &str, clear_cache: bool) -> PyResult<()> {
        let control = self.open()?.pause(pause_mode(mode)?, clear_cache);
        until_done(py, control)
    }

    fn resume(&self, py: Python<'_>) -> PyResult<()> {
        let control = self.open()?.resume();
        until_done(py, control)
    }

    fn sleep(&self, py: Python<'_>, level: i64, mode: &str) -> PyResult<()> {
        let level = (u8::try_from(level).ok().and_then(|level| SleepLevel::try_from(level).ok()))
            .ok_or_else(|| value_error(format!("level must be 1 or 2, got {level}")))?;
        let control = self.open()?.sleep(level, pause_mode(mode)?);
        until_done(py, control)
    }

    fn wake_up(&self, py: Python<'_>) -> PyResult<()> {
        let control = self.open()?.wake_up();
        until_done(py, control)
    }

    fn reset_prefix_cache(&self) -> PyResult<()> {
        self.open()?.reset_prefix_cache().map_err(from_engine)
    }
}

fn parse_chat(json: &str) -> PyResult<(Messages, ChatOptions)> {
    let (messages, tools, kwargs) = parse(json)?;
    Ok((messages, ChatOptions { tools, kwargs, ..ChatOptions::default() }))
}

fn pause_mode(name: &str) -> PyResult<PauseMode> {
    name.parse().map_err(|problem| value_error(format!("mode {problem}")))
}
