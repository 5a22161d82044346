//! Checks tensors against a model, for loading and for updates alike.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::digest::{self, Digest, Digests};
use crate::layouts::Fused;
use crate::names::{EMBEDDING, HEAD, Sources};
use crate::{Decoder, Linear, ModelConfig, NamedTensor, Vector};

/// Why tensors do not fit a model.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("tensor {} {problem}", name.escape_debug())]
#[non_exhaustive]
pub struct WeightError {
    /// The tensor at fault.
    pub name: String,
    pub problem: String,
}

pub(crate) fn refuse<T>(name: &str, problem: impl Into<String>) -> Result<T, WeightError> {
    Err(WeightError { name: name.into(), problem: problem.into() })
}

/// The tensors that a model has.
#[derive(Clone)]
pub struct Schema {
    pub config: ModelConfig,
    /// The head is not the embedding.
    own_head: bool,
    pub(crate) sources: Arc<Sources>,
    pub(crate) shapes: Arc<BTreeMap<String, Vec<usize>>>,
}

/// Some or all of a model's tensors, each with the right name and shape.
pub struct Weights {
    tensors: BTreeMap<String, NamedTensor>,
    pub digests: Digests,
    /// The name that a tensor came under, where that is another, for messages.
    given_names: BTreeMap<String, Arc<str>>,
}

impl Schema {
    /// Follows transformers: a tied model may store either matrix, and if it stores two that
    /// differ, both count.
    pub(crate) fn new(config: ModelConfig, tensors: &[NamedTensor]) -> Self {
        let find = |name| tensors.iter().find(|tensor| config.standard_name(&tensor.name) == name);
        let differ = find(EMBEDDING).zip(find(HEAD)).is_some_and(|(a, b)| !a.same_values(b));
        let own_head = !config.tied || differ;
        let sources = Arc::new(Sources::new(&config, own_head));
        Self { shapes: Arc::new(sources.tensors().collect()), config, own_head, sources }
    }

    /// As [`Schema::check`], and refuses NaN and infinity.
    pub fn check_update(
        &self,
        tensors: Vec<NamedTensor>,
        complete: bool,
    ) -> Result<Weights, WeightError> {
        let weights = self.check(tensors, complete)?;
        match weights.digests.iter().find(|(_, digest)| !digest.finite) {
            Some((name, _)) => {
                let given = weights.given_names.get(name).map_or(name.as_str(), |given| given);
                refuse(given, "holds a NaN or an infinity")
            }
            None => Ok(weights),
        }
    }

    pub(crate) fn check(
        &self,
        given: Vec<NamedTensor>,
        complete: bool,
    ) -> Result<Weights, WeightError> {
        let (mut tensors, mut given_names) = (BTreeMap::new(), BTreeMap::new());
        for tensor in given.into_iter().filter(|tensor| self.config.uses(&tensor.name)) {
            let given: Arc<str> = tensor.name.as_str().into();
            for part in self.standardize(tensor)? {
                if *part.name != *given {
                    given_names.insert(part.name.clone(), given.clone());
                }
                match tensors.insert(part.name.clone(), part) {
                    Some(twice) if *twice.name == *given => {
                        return refuse(&given, "is there twice");
                    }
                    Some(twice) => {
                        return refuse(&given, format!("is there twice, also as {}", twice.name));
                    }
                    None => {}
                }
            }
        }
        if let Some(head) = (!self.own_head).then(|| tensors.remove(HEAD)).flatten()
            && !tensors.entry(EMBEDDING.into()).or_insert(head.clone()).same_values(&head)
        {
            return refuse(HEAD, format!("differs from {EMBEDDING}, to which it is tied"));
        }
        match self.shapes.keys().find(|&name| complete && !tensors.contains_key(name)) {
            Some(name) => refuse(name, "is missing"),
            None => Ok(Weights { digests: digest::all(&tensors), tensors, given_names }),
        }
    }

    /// Checks a name and a shape alone. False is a tensor that an update would skip.
    pub fn check_place(&self, given: &str, shape: &[usize]) -> Result<bool, WeightError> {
        let used = self.config.uses(given);
        if used {
            self.place(given, shape)?;
        }
        Ok(used)
    }

    /// The standard name of a tensor with the right shape, and its parts if it has several.
    fn place(&self, given: &str, shape: &[usize]) -> Result<(String, Option<Fused>), WeightError> {
        let name = self.config.standard_name(given);
        if let Some(expected) = self.shapes.get(if name == HEAD { EMBEDDING } else { &name }) {
            check_shape(given, shape, expected)?;
            return Ok((name, None));
        }
        let Some(fused) = Fused::find(&name, &self.config, &self.shapes) else {
            return refuse(given, "has no place in the model of config.json");
        };
        check_shape(given, shape, &fused.shape)?;
        Ok((name, Some(fused)))
    }

    /// Checks a tensor, and gives its one or many parts under their standard names.
    fn standardize(&self, tensor: NamedTensor) -> Result<Vec<NamedTensor>, WeightError> {
        let (name, fused) = self.place(&tensor.name, &tensor.shape)?;
        check_size(&tensor)?;
        Ok(match fused {
            Some(fused) => fused.split(&tensor),
            None => vec![NamedTensor { name, ..tensor }],
        })
    }

    pub fn decoder<'a>(&self, weights: &'a Weights) -> Decoder<Linear<'a>, Vector<'a>> {
        self.sources.fill(|name| weights.tensors.get(name).map(NamedTensor::view))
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

fn check_shape(name: &str, shape: &[usize], expected: &[usize]) -> Result<(), WeightError> {
    if shape != expected {
        return refuse(name, format!("has shape {shape:?}, but config.json implies {expected:?}"));
    }
    Ok(())
}

fn check_size(tensor: &NamedTensor) -> Result<(), WeightError> {
    let NamedTensor { name, dtype, shape, .. } = tensor;
    let (bytes, needed) = (tensor.bytes().len(), shape.iter().product::<usize>() * dtype.size());
    if bytes != needed {
        return refuse(name, format!("has {bytes} bytes, but its shape needs {needed}"));
    }
    Ok(())
}
