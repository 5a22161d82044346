//! Sampling parameters, as a caller gives them. Each is declared here, once.

use std::collections::BTreeMap;

use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;

/// Which distribution the logprobs of generated tokens describe.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum LogprobsMode {
    /// The model's own, before bias, penalties, temperature and truncation.
    #[default]
    #[serde(alias = "raw_logprobs")]
    Raw,
    /// The one that the token was drawn from.
    #[serde(alias = "processed_logprobs")]
    Processed,
    /// The model's own at the sampling temperature, with nothing else applied: what a trainer
    /// computes. Under argmax it is the raw one.
    Scaled,
}

/// Declares [`SamplingParams`] and lists its fields. A row is a parameter's help, name, type and
/// default, and then its [`Effect`].
macro_rules! parameters {
    ($($(#[doc = $help:literal])+ $(#[serde $serde:tt])? $name:ident: $type:ty = $default:expr, $effect:ident;)+) => {
        /// How to sample. The defaults draw from the model's unmodified distribution.
        ///
        /// Build it with `..Default::default()`: later releases may add fields.
        #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
        #[serde(default, deny_unknown_fields)]
        pub struct SamplingParams {
            $($(#[doc = $help])+ $(#[serde $serde])? pub $name: $type,)+
        }

        impl Default for SamplingParams {
            fn default() -> Self {
                Self { $($name: $default,)+ }
            }
        }

        impl SamplingParams {
            #[doc(hidden)]
            pub const NAMES: &[&str] = &[$(stringify!($name)),+];

            /// Flags, the server's fields and rollout lines are all made from this list.
            #[doc(hidden)]
            pub fn parameters(&mut self) -> Vec<Parameter<'_>> {
                vec![$(Parameter {
                    name: stringify!($name),
                    help: concat!($($help),+).trim(),
                    effect: Effect::$effect,
                    value: (&mut self.$name).into(),
                }),+]
            }
        }
    };
}

parameters! {
    /// Samples of each prompt. They share one prefill.
    n: u32 = 1, Text;
    /// The same seed gives the same samples. Without one, a seed is drawn.
    seed: Option<u64> = None, Text;
    /// The most tokens in a sample. Without it, the rest of the context. Zero only scores the prompt.
    max_tokens: Option<u32> = None, Text;
    /// No EOS, stop id or stop string ends a sample before it has this many tokens.
    min_tokens: u32 = 0, Text;
    /// Divides the logits. Zero or less is argmax.
    temperature: f32 = 1.0, Text;
    /// Keeps this many of the likeliest tokens, and their ties. Zero is off.
    top_k: u32 = 0, Text;
    /// Keeps a token if the mass of the strictly likelier ones is under this.
    top_p: f32 = 1.0, Text;
    /// Keeps a token if it is at least this many times as likely as the best.
    min_p: f32 = 0.0, Text;
    /// Divides positive and multiplies negative logits of the ids in the prompt and the output.
    repetition_penalty: f32 = 1.0, Text;
    /// Subtracted from the logit of each id in the output.
    presence_penalty: f32 = 0.0, Text;
    /// Subtracted from an id's logit once for each time that it is in the output.
    frequency_penalty: f32 = 0.0, Text;
    /// Strings that end a sample. The text is cut at the match; the ids stay whole.
    stop: Vec<String> = Vec::new(), Text;
    /// Ids that end a sample, beside the model's EOS ids. The id is kept.
    stop_token_ids: Vec<u32> = Vec::new(), Text;
    /// The model's EOS ids do not end a sample.
    ignore_eos: bool = false, Text;
    /// Added to the logits of these ids.
    #[serde(deserialize_with = "empty_if_null")]
    logit_bias: BTreeMap<u32, f32> = BTreeMap::new(), Text;
    /// Masks every id but these.
    allowed_token_ids: Option<Vec<u32>> = None, Text;
    /// How many of the likeliest tokens to list beside each sampled one, whose own logprob is always
    /// returned.
    logprobs: Option<u32> = None, Numbers;
    /// Scores the prompt, and lists this many of the likeliest tokens at each position. It may be 0.
    prompt_logprobs: Option<u32> = None, Numbers;
    /// Which distribution the logprobs describe: the model's own (raw), that at the temperature
    /// (scaled), or the one that was drawn from (processed).
    logprobs_mode: LogprobsMode = LogprobsMode::Raw, Numbers;
    /// Returns the ids that each token was drawn among.
    return_sampling_mask: bool = false, Numbers;
    /// Leaves special tokens out of the text, where stop strings then do not see them.
    skip_special_tokens: bool = true, Text;
    /// Keeps the stop string, or the token that stopped the sample, in the text.
    include_stop_str_in_output: bool = false, Text;
    /// Leaves this many prompt tokens out of the routed experts, as when an earlier turn has them.
    routed_experts_prompt_start: u32 = 0, Numbers;
    /// Holds the text to one of json, regex, choice and grammar, as in {"choice": ["yes", "no"]}.
    structured_outputs: Option<StructuredOutputs> = None, Text;
    /// Words whose tokens may not be sampled.
    bad_words: Vec<String> = Vec::new(), Text;
    /// Once the model has thought for this many tokens, the tag that ends its thinking is forced.
    thinking_token_budget: Option<u32> = None, Text;
    /// Returns the entropy at each sampled or scored position.
    return_entropy: bool = false, Numbers;
    /// Returns the logprobs of these ids at each sampled position.
    logprob_token_ids: Vec<u32> = Vec::new(), Numbers;
    /// Leaves this many positions of the prompt unscored, so that the prefix cache can serve them.
    prompt_logprob_start: u32 = 0, Numbers;
    /// Divides the logits that score the prompt.
    prompt_logprob_temperature: f32 = 1.0, Numbers;
    /// For each scored position of the prompt, ids whose logprobs to return. -1 pads a row.
    prompt_logprob_token_ids: Option<Vec<Vec<i32>>> = None, Numbers;
}

/// A rollout line has null for no biases, since Parquet cannot hold an empty object.
fn empty_if_null<'de, D: Deserializer<'de>>(from: D) -> Result<BTreeMap<u32, f32>, D::Error> {
    Option::deserialize(from).map(Option::unwrap_or_default)
}

/// One field of [`SamplingParams`].
pub struct Parameter<'a> {
    pub name: &'static str,
    pub help: &'static str,
    pub effect: Effect,
    pub value: Field<'a>,
}

/// What a parameter changes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Effect {
    Text,
    /// Only the numbers that come with the tokens.
    Numbers,
}

macro_rules! fields {
    ($($kind:ident($type:ty),)+) => {
        /// The value of a [`Parameter`], by its type.
        #[derive(PartialEq, Serialize)]
        #[serde(untagged)]
        pub enum Field<'a> { $($kind(&'a mut $type),)+ }

        $(impl<'a> From<&'a mut $type> for Field<'a> {
            fn from(value: &'a mut $type) -> Self {
                Self::$kind(value)
            }
        })+
    };
}

fields! {
    Switch(bool),
    Count(u32),
    OptionalCount(Option<u32>),
    Seed(Option<u64>),
    Number(f32),
    Strings(Vec<String>),
    Ids(Vec<u32>),
    OptionalIds(Option<Vec<u32>>),
    IdRows(Option<Vec<Vec<i32>>>),
    Biases(BTreeMap<u32, f32>),
    Mode(LogprobsMode),
    Structure(Option<StructuredOutputs>),
}

/// What a sample's text must match. Exactly one of the first five fields is set.
///
/// Build it with `..Default::default()`: later releases may add fields.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct StructuredOutputs {
    /// A JSON schema, or a string that holds one. It is saved as a string, which keeps the order of
    /// its properties through any tool.
    #[serde(deserialize_with = "json_text", skip_serializing_if = "is_unused")]
    pub json: Option<String>,
    /// Any JSON object.
    #[serde(skip_serializing_if = "is_unused")]
    pub json_object: Option<bool>,
    #[serde(skip_serializing_if = "is_unused")]
    pub regex: Option<String>,
    #[serde(skip_serializing_if = "is_unused")]
    pub choice: Option<Vec<String>>,
    /// In Lark or GBNF.
    #[serde(skip_serializing_if = "is_unused")]
    pub grammar: Option<String>,
    /// JSON has no whitespace outside its strings.
    #[serde(skip_serializing_if = "is_unused")]
    pub disable_any_whitespace: bool,
    /// A regex for each run of whitespace in JSON.
    #[serde(skip_serializing_if = "is_unused")]
    pub whitespace_pattern: Option<String>,
    /// An object has only the properties that its schema lists, unless the schema says otherwise.
    #[serde(skip_serializing_if = "is_unused")]
    pub disable_additional_properties: bool,
    /// The model may think first, between `<think>` and `</think>`. By default it may only if it has a
    /// `thinking_token_budget`.
    #[serde(skip_serializing_if = "is_unused")]
    pub after_thinking: Option<bool>,
    /// This many tokens at the prompt's end are the start of the sample, as after an abort.
    #[serde(skip_serializing_if = "is_unused")]
    pub begun_tokens: u32,
}

fn is_unused<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

fn json_text<'de, D: Deserializer<'de>>(from: D) -> Result<Option<String>, D::Error> {
    Ok(Option::deserialize(from)?.map(|schema| match schema {
        Value::String(text) => text,
        schema => schema.to_string(),
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_manual_has_each_parameter_once() {
        let manual = include_str!("../../../docs/sampling.md");
        let rows = manual.lines().filter(|line| line.starts_with("| `"));
        let cells = rows.map(|row| row.split('|').nth(1).unwrap());
        let mut listed: Vec<_> =
            cells.flat_map(|cell| cell.split('`').skip(1).step_by(2)).collect();
        let mut names = SamplingParams::NAMES.to_vec();
        listed.sort_unstable();
        names.sort_unstable();
        assert_eq!(listed, names);
    }
}
