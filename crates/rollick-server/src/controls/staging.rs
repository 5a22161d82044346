//! The buckets of an update, kept in host memory until all of it has come.
//!
//! No bucket says that it is the last, so only a whole model counts as a finished update.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard};

use rollick_engine::{NamedTensor, WeightUpdate};

#[derive(Default)]
pub(crate) struct Staging(Mutex<State>);

#[derive(Default)]
struct State {
    round: Round,
    /// Each has a place in the model, which bounds their size.
    tensors: BTreeMap<String, NamedTensor>,
    version: Option<String>,
}

/// Tells the update that a slow bucket began in from those that came after.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Round(u64);

impl State {
    fn next(&mut self) -> Self {
        let round = Round(self.round.0 + 1);
        std::mem::replace(self, Self { round, ..Self::default() })
    }
}

impl Staging {
    /// A bucket with another label than those before it begins a new update.
    pub(crate) fn begin(&self, version: Option<String>) -> Round {
        let mut state = self.lock();
        if version.is_some() && state.version.is_some() && version != state.version {
            state.next();
        }
        state.version = version.or(state.version.take());
        state.round
    }

    /// False if the update has been dropped meanwhile.
    pub(crate) fn add(&self, round: Round, tensors: Vec<NamedTensor>) -> bool {
        let mut state = self.lock();
        if state.round == round {
            state.tensors.extend(tensors.into_iter().map(|tensor| (tensor.name.clone(), tensor)));
        }
        state.round == round
    }

    pub(crate) fn fail(&self, round: Round) {
        let mut state = self.lock();
        if state.round == round {
            state.next();
        }
    }

    pub fn discard(&self) {
        drop(self.take());
    }

    pub fn take(&self) -> Option<WeightUpdate> {
        let State { tensors, version, .. } = self.lock().next();
        (!tensors.is_empty()).then(|| whole(tensors.into_values().collect(), version))
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().expect("no holder panics")
    }
}

pub(crate) fn whole(tensors: Vec<NamedTensor>, version: Option<String>) -> WeightUpdate {
    WeightUpdate { tensors, version, complete: true }
}
