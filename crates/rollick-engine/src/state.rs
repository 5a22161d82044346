//! Pauses and sleeps, as one value. docs/training.md shows its tables.
//!
//! A call changes the state twice: when it comes, and when its turn has come and it is done.

use crate::{EngineError, PauseMode, PauseRules, WakeTags};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct State {
    rules: PauseRules,
    pause: Option<Pause>,
    /// The mode of the latest sleep, until a wake is done.
    sleep: Option<PauseMode>,
    /// Sleeps that are not yet done. A wake from before them does not end the sleep.
    queued_sleeps: usize,
    /// What wakes have named since the latest sleep.
    woken: WakeTags,
    freed: bool,
    lacks_weights: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Pause {
    mode: PauseMode,
    /// Requests in progress may still finish.
    draining: bool,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Change {
    Rules(PauseRules),
    Pause(PauseMode),
    Paused,
    Resume,
    Sleep(PauseMode),
    Slept,
    Wake(WakeTags),
    Woke,
    Weights { whole: bool },
}

/// Why a new request is turned away.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Refusal {
    Paused,
    Asleep,
    NoWeights,
}

impl State {
    #[must_use]
    pub fn after(mut self, change: Change) -> Self {
        match change {
            Change::Rules(rules) => self.rules = rules,
            Change::Pause(mode) => {
                // Only a `wait` after a `keep` sets stopped requests going again.
                let going =
                    self.pause.is_none_or(|old| old.draining || old.mode == PauseMode::Keep);
                self.pause = Some(Pause { mode, draining: going && mode == PauseMode::Wait });
            }
            Change::Paused => self.pause.iter_mut().for_each(|pause| pause.draining = false),
            Change::Resume => self.pause = None,
            Change::Sleep(mode) => {
                (self.sleep, self.woken) = (Some(mode), WakeTags::default());
                self.queued_sleeps += 1;
            }
            Change::Slept => (self.freed, self.queued_sleeps) = (true, self.queued_sleeps - 1),
            Change::Wake(tags) => {
                self.woken.weights |= tags.weights;
                self.woken.kv_cache |= tags.kv_cache;
                let resumes = tags.scheduling || self.rules == PauseRules::Vllm;
                if resumes && (self.sleep.is_none() || self.is_waking()) {
                    self.pause = None;
                }
            }
            Change::Woke => {
                self.freed = false;
                self.sleep = self.sleep.filter(|_| self.queued_sleeps > 0);
            }
            Change::Weights { whole } => self.lacks_weights = !whole,
        }
        self
    }

    pub fn may_step(self) -> bool {
        self.pause.is_none_or(|pause| pause.draining)
            && self.sleep != Some(PauseMode::Keep)
            && !self.freed
            && !self.lacks_weights
    }

    pub fn refusal(self) -> Option<Refusal> {
        let refuses = |mode| mode != PauseMode::Keep && self.rules == PauseRules::Refuse;
        match (self.pause, self.sleep) {
            (_, Some(mode)) if refuses(mode) => Some(Refusal::Asleep),
            (Some(pause), _) if refuses(pause.mode) => Some(Refusal::Paused),
            (None, None) if self.lacks_weights => Some(Refusal::NoWeights),
            _ => None,
        }
    }

    pub fn is_paused(self) -> bool {
        self.pause.is_some()
    }

    pub fn is_sleeping(self) -> bool {
        self.sleep.is_some()
    }

    /// Wakes have named all of the memory.
    pub fn is_waking(self) -> bool {
        self.is_sleeping() && self.woken.weights && self.woken.kv_cache
    }

    /// The executor has freed its memory.
    pub fn is_freed(self) -> bool {
        self.freed
    }
}

impl Refusal {
    pub fn error(self, missing_tensor: &str) -> EngineError {
        match self {
            Self::Paused => EngineError::Paused,
            Self::Asleep => EngineError::Asleep,
            Self::NoWeights => EngineError::NoWeights(missing_tensor.into()),
        }
    }
}
