//! The rollout file format: one self-contained JSON object for each sample.
//!
//! Every later release must open these files, so the types here are the format's own and not the
//! library's. A change that an older release would misread needs a new [`VERSION`].

pub mod exchange;
mod params;
mod sample;
mod stop_order;

use anyhow::{Result, anyhow, bail, ensure};
use serde::de::{DeserializeOwned, Error as _};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::value::RawValue;

pub use self::params::Params;
use self::sample::FinishReason;
pub use self::sample::Sample;
use crate::cli::lines::json_problem;
use crate::{Device, EngineConfig, Precision};

pub const VERSION: u32 = 1;

pub const MAX_LINE_BYTES: usize = 1 << 30;

/// One line.
#[derive(Serialize)]
pub struct Rollout {
    #[serde(flatten)]
    pub origin: Origin,
    #[serde(flatten)]
    pub sample: Sample,
}

/// What is known before sampling. It comes first, so that even a cut line shows whose it is.
#[derive(Serialize, Deserialize)]
pub struct Origin {
    pub version: u32,
    pub run: Run,
    /// Which non-blank row of the input, from 0.
    pub record: u64,
    /// Which of the row's `n` samples, from 0.
    pub sample: u32,
    pub seed: u64,
    pub model: String,
    /// Of the weights that gave the first token. Empty if Python could not tell which those were.
    pub fingerprint: String,
    pub numerics: String,
    pub params: Params,
    /// `max_tokens`, cut to the context of the engine that sampled.
    pub token_limit: u32,
    pub eos_token_ids: Vec<u32>,
    pub metadata: Box<RawValue>,
    pub prompt_token_ids: Vec<u32>,
    /// Only Python writes them, since the command's weights never change.
    #[serde(default, deserialize_with = "null_as_empty", skip_serializing_if = "Vec::is_empty")]
    pub weight_versions: Vec<WeightSpan>,
}

/// The weights labelled `version` gave tokens `start..end` of the sample.
#[derive(Serialize, Deserialize)]
pub struct WeightSpan {
    pub version: String,
    pub start: usize,
    pub end: usize,
}

/// Tells the lines of one run, and of its shards, from those of any other.
#[derive(Clone, Serialize, Deserialize)]
pub struct Run {
    /// A string in the file: the user may give one above 2^53, which JSON tools would round.
    #[serde(serialize_with = "to_decimal", deserialize_with = "from_decimal")]
    pub seed: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub shard: Option<String>,
    pub digests: Digests,
}

/// Of the whole input, at three stages, so that a change can be named.
#[derive(Clone, Serialize, Deserialize)]
pub struct Digests {
    /// The rows' text.
    pub input: String,
    /// The rows' tokens.
    pub prompts: String,
    /// Which rows fit in the context, and their token limits.
    pub limits: String,
}

/// The precision that gives a line's `numerics`, unless the flags choose one or a GPU.
pub fn precision(config: &EngineConfig, numerics: &str) -> Option<Precision> {
    let of_line = Precision::of_numerics(numerics).filter(|&own| own != Precision::default());
    let on_gpu = matches!(config.device, Device::Cuda(_) | Device::CudaEmulator { .. });
    config.precision.or(of_line.filter(|_| !on_gpu))
}

/// How each line starts, up to the digits of the run's seed.
pub fn opening() -> String {
    format!(r#"{{"version":{VERSION},"run":{{"seed":""#)
}

pub fn check_version(line: &[u8]) -> Result<()> {
    #[derive(Deserialize)]
    struct Versioned {
        version: Option<u32>,
    }
    match parse_part::<Versioned>(line)?.version {
        Some(VERSION) => Ok(()),
        Some(version) => bail!(
            "it has rollout format version {version}, and this release reads version {VERSION}; \
             upgrade Rollick"
        ),
        None => bail!("it is not a rollout: it has no `version`"),
    }
}

impl Rollout {
    /// Keys that a user has added are ignored.
    pub fn parse(line: &[u8]) -> Result<Self> {
        check_version(line)?;
        // In parts, because `flatten` would round the logprobs through f64.
        Ok(Self { origin: parse_part(line)?, sample: parse_part(line)? })
    }

    /// How many of its tokens the weights of `fingerprint` gave, if an update or an abort came
    /// before the sample's own end.
    pub fn prefix(&self) -> Option<usize> {
        let len = self.sample.token_ids.len();
        match &self.origin.weight_versions[..] {
            [first, _, ..] if (1..len).contains(&first.end) => Some(first.end),
            _ => (self.sample.finish_reason == FinishReason::Abort).then_some(len),
        }
    }

    /// With its newline.
    pub fn to_line(&self) -> Result<Vec<u8>> {
        let mut line = serde_json::to_vec(self)?;
        ensure!(
            line.len() <= MAX_LINE_BYTES,
            "the sample is over the limit of {} MiB for a line; ask for fewer logprobs or tokens",
            MAX_LINE_BYTES >> 20
        );
        line.push(b'\n');
        Ok(line)
    }
}

impl Origin {
    /// The bytes that its line starts with, whatever is sampled.
    pub fn line_start(&self) -> Result<Vec<u8>> {
        let mut start = serde_json::to_vec(self)?;
        start.pop();
        Ok(start)
    }
}

pub fn parse_part<T: DeserializeOwned>(line: &[u8]) -> Result<T> {
    ensure!(line.starts_with(b"{"), "it is not a rollout: it is not a JSON object");
    let mut json = serde_json::Deserializer::from_slice(line);
    let part = serde_path_to_error::deserialize(&mut json).map_err(|error| {
        let (path, problem) = (error.path(), json_problem(line, error.inner()));
        if error.inner().is_eof() {
            anyhow!("it is cut off; `rollick generate --resume` finishes an interrupted run")
        } else if path.iter().next().is_some() && error.inner().is_data() {
            anyhow!("`{path}`: {problem}")
        } else {
            anyhow!(problem)
        }
    })?;
    json.end().map_err(|error| anyhow!(json_problem(line, &error)))?;
    Ok(part)
}

/// A table tool gives each line the keys of all the others.
fn null_as_empty<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<WeightSpan>, D::Error> {
    Option::deserialize(deserializer).map(Option::unwrap_or_default)
}

fn to_decimal<S: Serializer>(seed: &u64, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(seed)
}

fn from_decimal<'de, D: Deserializer<'de>>(deserializer: D) -> Result<u64, D::Error> {
    String::deserialize(deserializer)?.parse().map_err(D::Error::custom)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::sample::StopReason;
    use super::*;

    /// Written by the first release. Never regenerate it.
    const VERSION_1: &str = include_str!("version1.jsonl");

    fn golden(index: usize) -> Rollout {
        Rollout::parse(VERSION_1.lines().nth(index).unwrap().as_bytes()).unwrap()
    }

    #[test]
    fn a_version_1_file_keeps_its_meaning() {
        let Rollout { origin, sample } = golden(0);
        assert_eq!((origin.run.seed, origin.seed), (u64::MAX, 1995167957767102));
        assert_eq!(origin.metadata.get(), r#"{"answer":"4 ☕"}"#);
        assert_eq!(origin.prompt_token_ids, [33, 28, 216, 34, 28, 216, 35, 28]);
        assert_eq!(sample.token_ids, [216, 36]);
        assert_eq!(sample.logprobs, [-0.0469114, -0.23218541]);
        assert_eq!(sample.finish_reason, FinishReason::Length);

        let Rollout { origin, sample } = golden(1);
        let params = origin.params.with_seed(origin.seed);
        assert_eq!((params.temperature, params.top_k, params.top_p), (0.7, 3, 0.9));
        assert_eq!(params.logit_bias, [(28, 0.5)].into());
        assert_eq!(params.logprobs_mode, crate::LogprobsMode::Processed);
        assert_eq!(sample.prompt_logprobs.unwrap()[..2], [None, Some(-3.0523643)]);
        assert_eq!(sample.sampling_mask.unwrap(), [[216], [36], [28]]);
        assert_eq!(sample.stop_reason, Some(StopReason::Text(",".into())));

        let Rollout { origin, sample } = golden(2);
        assert_eq!((origin.params.max_tokens, origin.token_limit), (None, 8187));
        assert_eq!(sample.stop_reason, Some(StopReason::Token(17)));
    }

    #[test]
    fn a_version_1_file_is_written_back_byte_for_byte() {
        for line in VERSION_1.split_inclusive('\n') {
            let rollout = Rollout::parse(line.as_bytes()).unwrap();
            assert_eq!(str::from_utf8(&rollout.to_line().unwrap()).unwrap(), line);
            assert!(line.starts_with(&opening()));
            assert!(line.as_bytes().starts_with(&rollout.origin.line_start().unwrap()));
        }
    }

    #[test]
    fn a_line_cut_at_any_byte_is_an_error() {
        let line = VERSION_1.lines().next().unwrap().as_bytes();
        assert!((0..line.len()).all(|end| Rollout::parse(&line[..end]).is_err()));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(0), ..ProptestConfig::with_cases(2000) })]

        #[test]
        fn every_finite_logprob_keeps_its_bits(
            logprob in prop::num::f32::NEGATIVE | prop::num::f32::NORMAL
                | prop::num::f32::SUBNORMAL | prop::num::f32::ZERO
        ) {
            let mut rollout = golden(0);
            rollout.sample.logprobs = vec![logprob];
            let read = Rollout::parse(&rollout.to_line().unwrap()).unwrap();
            prop_assert_eq!(read.sample.logprobs[0].to_bits(), logprob.to_bits());
        }

        #[test]
        fn a_damaged_line_is_refused_or_read_as_it_would_be_written(
            index in 0..3usize,
            edits in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 1..4),
        ) {
            let mut line = golden(index).to_line().unwrap();
            for (at, byte) in edits {
                *at.get_mut(&mut line) = byte;
            }
            if let Ok(rollout) = Rollout::parse(&line) {
                let written = rollout.to_line().unwrap();
                prop_assert_eq!(Rollout::parse(&written).unwrap().to_line().unwrap(), written);
            }
        }
    }
}
