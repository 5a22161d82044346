//! Checks tensors against a model, for loading and for updates alike.

use std::collections::BTreeMap;

use crate::digest::{self, Digest, Digests};
use crate::names::{self, EMBEDDING, HEAD};
use crate::{Decoder, Linear, ModelConfig, NamedTensor, Norm};

/// Why tensors do not fit a model.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("tensor {} {problem}", name.escape_debug())]
#[non_exhaustive]
pub struct WeightError {
    /// The tensor at fault.
    pub name: String,
    pub problem: String,
}

fn refuse<T>(name: &str, problem: impl Into<String>) -> Result<T, WeightError> {
    Err(WeightError { name: name.into(), problem: problem.into() })
}

/// The tensors that a model has.
#[derive(Clone)]
pub struct Schema {
    pub config: ModelConfig,
    /// The head is not the embedding.
    own_head: bool,
    shapes: BTreeMap<String, Vec<usize>>,
}

/// Some or all of a model's tensors, each with the right name and shape.
pub struct Weights {
    tensors: BTreeMap<String, NamedTensor>,
    pub digests: Digests,
}

impl Schema {
    /// Follows transformers: a tied model may store either matrix, and if it stores two that
    /// differ, both count.
    pub(crate) fn new(config: ModelConfig, tensors: &[NamedTensor]) -> Self {
        let find = |name| tensors.iter().find(|tensor| tensor.name == name);
        let differ = find(EMBEDDING).zip(find(HEAD)).is_some_and(|(a, b)| !a.same_values(b));
        let (own_head, mut shapes) = (!config.tied || differ, BTreeMap::new());
        names::decoder(&config, own_head, |name, shape| {
            shapes.insert(name, shape.to_vec());
            None
        });
        Self { config, own_head, shapes }
    }

    /// As [`Schema::check`], and refuses NaN and infinity.
    pub fn check_update(
        &self,
        tensors: Vec<NamedTensor>,
        complete: bool,
    ) -> Result<Weights, WeightError> {
        let weights = self.check(tensors, complete)?;
        match weights.digests.iter().find(|(_, digest)| !digest.finite) {
            Some((name, _)) => refuse(name, "holds a NaN or an infinity"),
            None => Ok(weights),
        }
    }

    pub(crate) fn check(
        &self,
        given: Vec<NamedTensor>,
        complete: bool,
    ) -> Result<Weights, WeightError> {
        let mut tensors = BTreeMap::new();
        // Old checkpoints store the rope frequencies, which the config gives too.
        for tensor in given.into_iter().filter(|t| !t.name.ends_with("rotary_emb.inv_freq")) {
            self.check_shape(&tensor)?;
            if let Some(twice) = tensors.insert(tensor.name.clone(), tensor) {
                return refuse(&twice.name, "is there twice");
            }
        }
        if let Some(head) = (!self.own_head).then(|| tensors.remove(HEAD)).flatten()
            && !tensors.entry(EMBEDDING.into()).or_insert(head.clone()).same_values(&head)
        {
            return refuse(HEAD, format!("differs from {EMBEDDING}, to which it is tied"));
        }
        match self.shapes.keys().find(|&name| complete && !tensors.contains_key(name)) {
            Some(name) => refuse(name, "is missing"),
            None => Ok(Weights { digests: digest::all(&tensors), tensors }),
        }
    }

    fn check_shape(&self, tensor: &NamedTensor) -> Result<(), WeightError> {
        let NamedTensor { name, dtype, shape, .. } = tensor;
        let Some(expected) = self.shapes.get(if name == HEAD { EMBEDDING } else { name }) else {
            return refuse(name, "has no place in the model of config.json");
        };
        if shape != expected {
            return refuse(
                name,
                format!("has shape {shape:?}, but config.json implies {expected:?}"),
            );
        }
        let (bytes, needed) =
            (tensor.bytes().len(), shape.iter().product::<usize>() * dtype.size());
        if bytes != needed {
            return refuse(name, format!("has {bytes} bytes, but its shape needs {needed}"));
        }
        Ok(())
    }

    pub fn decoder<'a>(&self, weights: &'a Weights) -> Decoder<Linear<'a>, Norm<'a>> {
        names::decoder(&self.config, self.own_head, |name, _| {
            weights.tensors.get(&name).map(NamedTensor::view)
        })
    }

    /// 32 hex digits that change with anything that changes the logits, and not with the sharding.
    /// The error is the name of a tensor that `digests` lacks.
    pub fn fingerprint(&self, digests: &Digests) -> Result<String, &str> {
        if let Some(name) = self.shapes.keys().find(|&name| !digests.contains_key(name)) {
            return Err(name);
        }
        // An engine that loaded these tensors would have tied the two.
        let tied = self.config.tied && digests.get(HEAD) == digests.get(EMBEDDING);
        let counts = |&(name, _): &(&String, &Digest)| !(tied && name == HEAD);
        Ok(digest::fingerprint(&self.config, digests.iter().filter(counts)))
    }
}
