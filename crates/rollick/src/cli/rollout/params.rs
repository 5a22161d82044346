//! The sampling parameters of a line. Those of the first release are always written, so no default
//! can drift. Later ones are written only when used, so they are not in other runs' lines.

use std::collections::BTreeMap;
use std::ops::Deref;

use rollick_core::Field;
use serde::de::value::MapDeserializer;
use serde::de::{DeserializeOwned, Error};
use serde::ser::SerializeMap;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::value::RawValue;

use crate::SamplingParams;
use crate::cli::lines::json_problem;

/// Always written. The first few may be null.
#[rustfmt::skip]
const RELEASED: [&str; 19] = [
    "max_tokens", "allowed_token_ids", "logprobs", "prompt_logprobs", "logit_bias",
    "n", "min_tokens", "temperature", "top_k", "top_p", "min_p", "repetition_penalty",
    "presence_penalty", "frequency_penalty", "stop", "stop_token_ids", "ignore_eos",
    "logprobs_mode", "return_sampling_mask",
];
const NULLABLE: usize = 5;
const EXPERTS: &str = "enable_return_routed_experts";

/// Each key is named as its flag is.
#[derive(Clone)]
pub struct Params {
    /// With no seed: each line has its own.
    sampling: SamplingParams,
    pub enable_return_routed_experts: bool,
    /// Its digest.
    pub adapter: Option<String>,
    /// The first release wrote no biases as `{}`, which Parquet cannot hold. Its runs go on that way.
    pub has_empty_bias_object: bool,
}

impl Params {
    pub fn new(sampling: SamplingParams, enable_return_routed_experts: bool) -> Self {
        let sampling = SamplingParams { seed: None, ..sampling };
        Self { sampling, enable_return_routed_experts, adapter: None, has_empty_bias_object: false }
    }

    pub fn with_seed(&self, seed: u64) -> SamplingParams {
        SamplingParams { seed: Some(seed), ..self.sampling.clone() }
    }
}

impl Deref for Params {
    type Target = SamplingParams;

    fn deref(&self) -> &SamplingParams {
        &self.sampling
    }
}

impl PartialEq for Params {
    fn eq(&self, other: &Self) -> bool {
        self.sampling == other.sampling
            && self.enable_return_routed_experts == other.enable_return_routed_experts
            && self.adapter == other.adapter
    }
}

impl Serialize for Params {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let (mut own, mut defaults) = (self.sampling.clone(), SamplingParams::default());
        let mut map = serializer.serialize_map(None)?;
        for (own, default) in own.parameters().into_iter().zip(defaults.parameters()) {
            match own.value {
                Field::Biases(biases) if biases.is_empty() && !self.has_empty_bias_object => {
                    map.serialize_entry(own.name, &())?;
                }
                value if value != default.value || RELEASED.contains(&own.name) => {
                    map.serialize_entry(own.name, &value)?;
                }
                _ => {}
            }
        }
        if self.enable_return_routed_experts {
            map.serialize_entry(EXPERTS, &true)?;
        }
        self.adapter.iter().try_for_each(|digest| map.serialize_entry("adapter", digest))?;
        map.end()
    }
}

impl<'de> Deserialize<'de> for Params {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut keys = BTreeMap::<String, Box<RawValue>>::deserialize(deserializer)?;
        // A table gives each line a null for the keys that only other lines have.
        keys.retain(|_, value| value.get() != "null");
        if keys.contains_key("seed") {
            return Err(Error::custom("`seed` belongs beside `params`"));
        }
        let (experts, adapter) = (take(&mut keys, EXPERTS)?, take(&mut keys, "adapter")?);
        let entries = MapDeserializer::new(keys.iter().map(|(key, value)| (&**key, &**value)));
        let sampling: SamplingParams =
            serde_path_to_error::deserialize(entries).map_err(|error| {
                Error::custom(format!("`{}`: {}", error.path(), json_problem("", error.inner())))
            })?;
        if let Some(name) = RELEASED[NULLABLE..].iter().find(|&&name| !keys.contains_key(name)) {
            return Err(Error::missing_field(name));
        }
        let has_empty_bias_object =
            keys.contains_key("logit_bias") && sampling.logit_bias.is_empty();
        Ok(Self { adapter, has_empty_bias_object, ..Self::new(sampling, experts == Some(true)) })
    }
}

fn take<T: DeserializeOwned, E: Error>(
    keys: &mut BTreeMap<String, Box<RawValue>>,
    name: &str,
) -> Result<Option<T>, E> {
    let value = keys.remove(name).map(|value| serde_json::from_str(value.get())).transpose();
    value.map_err(|error| E::custom(format!("`{name}`: {}", json_problem("", &error))))
}
