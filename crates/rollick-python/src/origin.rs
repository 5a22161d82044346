//! What produced a sample, which a rollout file and a comparison need beside its tokens.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString};
use rollick::{Engine, Request, Status};

use crate::bell::lock;

/// The weights that an engine has had, in order. A sample names its own only by their label, and
/// may be taken long after they were replaced.
#[derive(Default)]
pub struct History(Mutex<Vec<Weights>>);

struct Weights {
    status: Status,
    /// Steps that had run when they were first seen.
    steps: u64,
}

impl History {
    /// Adds the engine's weights if they are new, and returns their place.
    pub fn note(&self, engine: &Engine) -> usize {
        let mut all = lock(&self.0);
        let (status, stats) = (engine.status(), engine.stats());
        let steps = stats.graph_steps + stats.eager_steps;
        let is_new = all.last().is_none_or(|last| {
            (&last.status.weight_version, &last.status.fingerprint)
                != (&status.weight_version, &status.fingerprint)
        });
        if is_new {
            // An update in parts gives one label to several weights, and only the last are used.
            all.pop_if(|last| last.status.halted && last.steps == steps);
            all.push(Weights { status, steps });
        }
        all.len() - 1
    }

    /// Of the weights from place `since` on that have this label, or any. `None` if they differ.
    fn fingerprint(&self, since: usize, label: Option<&str>) -> Option<String> {
        let all = lock(&self.0);
        let mut found = (all[since..].iter().map(|weights| &weights.status))
            .filter(|status| label.is_none_or(|label| *status.weight_version == *label))
            .map(|status| &status.fingerprint)
            .filter(|fingerprint| !fingerprint.is_empty());
        let first = found.next()?;
        found.all(|other| other == first).then(|| first.clone())
    }
}

/// Those of one call's samples.
pub struct Origins {
    engine: Weak<Engine>,
    history: Arc<History>,
    since: usize,
    /// The fields that a prompt's samples share.
    by_prompt: Vec<Py<PyDict>>,
}

impl Origins {
    /// `params` has the JSON of each request's.
    pub fn new<'a>(
        py: Python<'_>,
        engine: &Arc<Engine>,
        history: &Arc<History>,
        model: &str,
        requests: &[Request],
        params: impl Iterator<Item = &'a str>,
    ) -> PyResult<Self> {
        let info = engine.info();
        // Most calls have one for all prompts, and it may be long.
        let mut shared = HashMap::new();
        let by_prompt = requests.iter().zip(params).map(|(request, params)| {
            let room = info.limits.max_model_len - request.token_ids.len();
            let limit = request.params.max_tokens.map_or(room, |most| room.min(most as usize));
            let params = &*shared.entry(params).or_insert_with(|| PyString::new(py, params));
            let fields = PyDict::new(py);
            fields.set_item("model", model)?;
            fields.set_item("numerics", &info.numerics)?;
            fields.set_item("adapter", request.adapter.as_ref().map(|one| one.digest()))?;
            fields.set_item("params_json", params)?;
            fields.set_item("token_limit", limit)?;
            fields.set_item("eos_token_ids", &info.limits.eos_token_ids)?;
            fields.set_item("records_experts", info.routing.is_some())?;
            Ok(fields.unbind())
        });
        Ok(Self {
            engine: Arc::downgrade(engine),
            history: history.clone(),
            since: history.note(engine),
            by_prompt: by_prompt.collect::<PyResult<_>>()?,
        })
    }

    /// A result can come before the update that it waited for has returned.
    pub fn catch_up(&self) {
        if let Some(engine) = self.engine.upgrade() {
            self.history.note(&engine);
        }
    }

    /// Adds `origin` to the fields of a sample of prompt `index`.
    pub fn stamp(&self, index: usize, sample: &Bound<'_, PyAny>) -> PyResult<()> {
        let spans: Vec<(String, usize, usize)> = sample.get_item("weight_versions")?.extract()?;
        let label = spans.first().map(|(label, ..)| label.as_str());
        let origin = self.by_prompt[index].bind(sample.py()).copy()?;
        origin.set_item("fingerprint", self.history.fingerprint(self.since, label))?;
        sample.set_item("origin", origin)
    }
}
