//! The CPU's choices of arithmetic and of speculation.

use std::str::FromStr;

/// The CPU's arithmetic. Each replays bit for bit, but the two give different samples.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Precision {
    /// Weights as they are stored, and everything else in f32.
    #[default]
    Exact,
    /// Products and the KV cache in 16-bit integers. It is still far closer to f32 than bf16 is.
    Fast,
}

impl Precision {
    /// Names the arithmetic. A change to any bit needs a new name.
    pub fn numerics(self) -> &'static str {
        match self {
            Self::Exact => "cpu-1",
            Self::Fast => "cpu-fast-1",
        }
    }

    /// `None` for the numerics of another back end or release.
    pub fn of_numerics(numerics: &str) -> Option<Self> {
        [Self::Exact, Self::Fast].into_iter().find(|precision| precision.numerics() == numerics)
    }
}

impl FromStr for Precision {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        match name {
            "exact" => Ok(Self::Exact),
            "fast" => Ok(Self::Fast),
            _ => Err(format!("must be exact or fast, got {name:?}")),
        }
    }
}

/// Where drafts of a sample's next tokens come from. No choice changes a bit of any sample.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Speculation {
    /// By lookup and from a 4-bit copy of the weights, whenever that is faster.
    #[default]
    Auto,
    /// Only from the prompt, the sample and its group. It takes no copy.
    Lookup,
    Off,
    /// For tests: as `Auto`, whatever it costs.
    #[doc(hidden)]
    Always,
    /// For tests: every draft is wrong.
    #[doc(hidden)]
    AlwaysWrong,
}

impl FromStr for Speculation {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        match name {
            "auto" => Ok(Self::Auto),
            "lookup" => Ok(Self::Lookup),
            "off" => Ok(Self::Off),
            "always" => Ok(Self::Always),
            "always-wrong" => Ok(Self::AlwaysWrong),
            _ => Err(format!("must be auto, lookup or off, got {name:?}")),
        }
    }
}
