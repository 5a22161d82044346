//! The trainers that `--trainer` knows. config.rs has the defaults that each one changes.

use rollick_engine::PauseRules;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum Trainer {
    Slime,
    PrimeRl,
    Trl,
    Skyrl,
}

impl Trainer {
    pub fn pause_rules(self) -> PauseRules {
        if self == Self::Slime { PauseRules::Sglang } else { PauseRules::Vllm }
    }

    /// The version of vLLM that it must see, if it probes for one.
    pub fn vllm_version(self) -> Option<&'static str> {
        // Below 0.28, TRL does without sampling masks, and it supports none above 0.35.
        (self == Self::Trl).then_some("0.33.0")
    }
}
