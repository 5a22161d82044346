//! LoRA adapters as PEFT saves them, checked against a model.
//!
//! An adapter is never merged: rounding `W + BA` to bf16 would lose most of what training has moved.

mod config;
mod files;
mod tensors;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use serde_json::Value;
use twox_hash::XxHash3_128;

use self::config::LoraConfig;
pub use self::files::LoraFiles;
use crate::linear::arrange;
use crate::names::{EMBEDDING, HEAD, LinearSource};
use crate::{Decoder, Digests, NamedTensor, Schema, WeightError};

/// Why an adapter does not fit a model.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum LoraError {
    #[error("adapter_config.json: {0}")]
    Config(String),
    #[error(transparent)]
    Tensor(#[from] WeightError),
    #[error("it has no LoRA tensors for the language model")]
    Empty,
}

/// What an adapter adds to one matrix: `B A`.
struct Factors {
    rank: usize,
    /// A row for each rank. The gate and values of a fused expert share it.
    a: Arc<[f32]>,
    /// A row for each output, already scaled.
    b: Vec<f32>,
}

/// An adapter that fits its model.
pub struct Lora<'s> {
    schema: &'s Schema,
    /// By the standard name of the matrix.
    factors: BTreeMap<String, Factors>,
}

/// What an adapter adds to each linear map. A head that is tied has the head's term alone.
pub type LowRanks<'a> = Decoder<Option<LowRank<'a>>, ()>;

/// What an adapter adds to one linear map, which may fuse several matrices.
pub struct LowRank<'a> {
    pub inputs: usize,
    /// The rows of every part's A. Their products with an input are its reduced values.
    pub reducers: Vec<&'a [f32]>,
    /// Each part's rows, and its factors with the first of its reduced values.
    rows: Vec<Range<usize>>,
    parts: Vec<Option<(usize, &'a Factors)>>,
    gated: bool,
}

impl<'s> Lora<'s> {
    /// `config` is that of adapter_config.json, and the tensors have PEFT's names. `base` has the
    /// digests of the model's tensors.
    pub fn new(
        schema: &'s Schema,
        base: &Digests,
        config: &Value,
        tensors: Vec<NamedTensor>,
        max_rank: usize,
    ) -> Result<Self, LoraError> {
        let config = LoraConfig::parse(config).map_err(LoraError::Config)?;
        let factors = tensors::factors(schema, base, &config, tensors, max_rank)?;
        if factors.is_empty() { Err(LoraError::Empty) } else { Ok(Self { schema, factors }) }
    }

    /// Rollout files store this value: what goes into it must never change.
    pub fn digest(&self) -> String {
        let mut hasher = XxHash3_128::new();
        for (name, Factors { rank, a, b }) in &self.factors {
            hasher.write(format!("{name} {rank} ").as_bytes());
            hasher.write(&Vec::from_iter(a.iter().chain(b).flat_map(|value| value.to_le_bytes())));
        }
        format!("{:032x}", hasher.finish_128())
    }

    pub fn low_ranks(&self) -> LowRanks<'_> {
        self.schema.sources.map(|source| self.low_rank(source), |_| ())
    }

    fn low_rank(&self, source: &LinearSource) -> Option<LowRank<'_>> {
        let (mut reducers, mut firsts) = (Vec::new(), BTreeMap::new());
        let mut parts = Vec::new();
        for part in &source.parts {
            let name = format!("{}.weight", part.module);
            let tied = name == EMBEDDING && !self.schema.shapes.contains_key(HEAD);
            parts.push(self.factors.get(if tied { HEAD } else { &name }).map(|factors| {
                let first = *firsts.entry(factors.a.as_ptr()).or_insert_with(|| {
                    reducers.extend(factors.a.chunks(source.inputs));
                    reducers.len() - factors.rank
                });
                (first, factors)
            }));
        }
        let rows = source.parts.iter().map(|part| part.range.clone()).collect();
        let (inputs, gated) = (source.inputs, source.gated);
        (!reducers.is_empty()).then_some(LowRank { inputs, reducers, rows, parts, gated })
    }
}

impl<'a> LowRank<'a> {
    /// In the order of [`Linear::outputs`](crate::Linear::outputs): the first reduced value that each
    /// output takes, and its weights for that one and the next.
    pub fn outputs(&self, run: usize) -> Vec<Option<(usize, &'a [f32])>> {
        let output = |(part, row): (usize, usize)| {
            let (first, Factors { rank, b, .. }) = self.parts[part]?;
            Some((first, &b[row * rank..][..*rank]))
        };
        arrange(&self.rows, self.gated, run).into_iter().map(|place| output(place?)).collect()
    }
}
