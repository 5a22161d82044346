//! Keyword arguments as an [`EngineConfig`].

use std::num::NonZeroUsize;
use std::str::FromStr;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use rollick::EngineConfig;

use crate::error::naming;

pub fn config(settings: &Bound<'_, PyAny>) -> PyResult<EngineConfig> {
    let count = |name| match read::<Option<i64>>(settings, name)? {
        None => Ok(None),
        Some(value) => (usize::try_from(value).ok().and_then(NonZeroUsize::new).map(Some))
            .ok_or_else(|| PyValueError::new_err(format!("{name} must be positive, got {value}"))),
    };
    // Exhaustive, so that a new setting cannot be forgotten here.
    Ok(EngineConfig {
        revision: read(settings, "revision")?,
        device: read::<String>(settings, "device")?.parse().map_err(PyValueError::new_err)?,
        precision: read::<Option<String>>(settings, "precision")?
            .map(|name| choice("precision", &name))
            .transpose()?,
        speculation: choice("speculation", &read::<String>(settings, "speculation")?)?,
        threads: count("threads")?,
        max_num_seqs: count("max_num_seqs")?,
        max_num_batched_tokens: count("max_num_batched_tokens")?,
        max_model_len: count("max_model_len")?,
        kv_cache_tokens: count("kv_cache_tokens")?,
        gpu_memory_utilization: read(settings, "gpu_memory_utilization")?,
        decode_steps: count("decode_steps")?,
        no_graphs: read(settings, "no_graphs")?,
        enable_return_routed_experts: read(settings, "enable_return_routed_experts")?,
        enable_lora: read(settings, "enable_lora")?,
        max_lora_rank: count("max_lora_rank")?,
        max_loras: count("max_loras")?,
        idle_cache_tokens: read(settings, "idle_cache_tokens")?,
        weight_version: read(settings, "weight_version")?,
    })
}

fn choice<T: FromStr<Err = String>>(setting: &str, name: &str) -> PyResult<T> {
    name.parse().map_err(|problem| PyValueError::new_err(format!("{setting} {problem}")))
}

fn read<'py, T: FromPyObjectOwned<'py>>(settings: &Bound<'py, PyAny>, name: &str) -> PyResult<T> {
    let value = settings.get_item(name)?;
    value.extract::<T>().map_err(|error| naming(settings.py(), name, error.into()))
}
