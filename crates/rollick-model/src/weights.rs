//! Checks tensors against a model, for loading and for updates alike.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use crate::checkpoint::Watch;
use crate::digest::{self, Digest, Digests};
use crate::given::Given;
use crate::layouts::Fused;
use crate::names::{EMBEDDING, HEAD, Sources};
use crate::{
    Decoder, DeviceLinear, DeviceTensor, DeviceValues, DeviceVector, Linear, ModelConfig,
    NamedTensor, Vector,
};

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
    pub(crate) tensors: BTreeMap<String, NamedTensor>,
    on_device: BTreeMap<String, DeviceTensor>,
    /// Of those in host memory.
    pub digests: Digests,
    /// No tensor of the model is missing.
    pub whole: bool,
    /// The name that a tensor came under, where that is another, for messages.
    given_names: BTreeMap<String, Arc<str>>,
    /// The folder that the tensors are mapped from, and its files.
    pub(crate) mapped: Option<(PathBuf, Watch)>,
}

impl Weights {
    /// The tensors whose values only the back end can check.
    pub fn on_device(&self) -> Vec<DeviceValues> {
        self.on_device.values().map(DeviceTensor::view).collect()
    }

    fn check_finite(&self, digests: &Digests) -> Result<(), WeightError> {
        match digests.iter().find(|(_, digest)| !digest.finite) {
            Some((name, _)) => {
                let given = self.given_names.get(name).map_or(name.as_str(), |given| given);
                refuse(given, "holds a NaN or an infinity")
            }
            None => Ok(()),
        }
    }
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

    /// Checks names and shapes, and the values in host memory. See [`Schema::check_digests`].
    pub fn check_update(
        &self,
        tensors: Vec<NamedTensor>,
        on_device: Vec<DeviceTensor>,
        complete: bool,
    ) -> Result<Weights, WeightError> {
        let weights = self.check(tensors, on_device, complete)?;
        weights.check_finite(&weights.digests)?;
        Ok(weights)
    }

    /// Ends an update's check, given a digest for each of [`Weights::on_device`]. Returns them all.
    pub fn check_digests(
        &self,
        weights: &Weights,
        on_device: Vec<Digest>,
    ) -> Result<Digests, WeightError> {
        assert_eq!(on_device.len(), weights.on_device.len());
        let mut digests = weights.digests.clone();
        digests.extend(weights.on_device.keys().cloned().zip(on_device));
        weights.check_finite(&digests)?;
        match (!self.own_head).then(|| digests.remove(HEAD)).flatten() {
            Some(head) if head != digests[EMBEDDING] => refuse_untied(),
            _ => Ok(digests),
        }
    }

    pub(crate) fn check(
        &self,
        on_host: Vec<NamedTensor>,
        on_device: Vec<DeviceTensor>,
        complete: bool,
    ) -> Result<Weights, WeightError> {
        let given = on_host.into_iter().map(Given::Host);
        let given = given.chain(on_device.into_iter().map(Given::Device));
        let (mut all, mut given_names) = (BTreeMap::new(), BTreeMap::new());
        for tensor in given.filter(|tensor| self.config.uses(tensor.name())) {
            let given: Arc<str> = tensor.name().into();
            for part in self.standardize(tensor)? {
                if *part.name() != *given {
                    given_names.insert(part.name().into(), given.clone());
                }
                match all.insert(part.name().to_owned(), part) {
                    Some(twice) if *twice.name() == *given => {
                        return refuse(&given, "is there twice");
                    }
                    Some(twice) => {
                        return refuse(&given, format!("is there twice, also as {}", twice.name()));
                    }
                    None => {}
                }
            }
        }
        if !self.own_head {
            tie(&mut all)?;
        }
        let missing = self.shapes.keys().find(|&name| !all.contains_key(name));
        if let Some(name) = missing.filter(|_| complete) {
            return refuse(name, "is missing");
        }
        let (mut tensors, mut on_device) = (BTreeMap::new(), BTreeMap::new());
        for (name, tensor) in all {
            match tensor {
                Given::Host(tensor) => _ = tensors.insert(name, tensor),
                Given::Device(tensor) => _ = on_device.insert(name, tensor),
            }
        }
        let (digests, whole) = (digest::all(&tensors), missing.is_none());
        Ok(Weights { tensors, on_device, digests, whole, given_names, mapped: None })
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
            let of_peft = name.contains(".base_layer.") || name.contains(".lora_");
            let advice = if of_peft { "; save what PEFT's merge_and_unload returns" } else { "" };
            return refuse(given, format!("has no place in the model of config.json{advice}"));
        };
        check_shape(given, shape, &fused.shape)?;
        Ok((name, Some(fused)))
    }

    /// Checks a tensor, and gives its one or many parts under their standard names.
    fn standardize(&self, tensor: Given) -> Result<Vec<Given>, WeightError> {
        let (name, fused) = self.place(tensor.name(), tensor.shape())?;
        tensor.check_memory()?;
        Ok(match fused {
            Some(fused) => fused.split(&tensor),
            None => vec![tensor.renamed(name)],
        })
    }

    /// Has the tensors in host memory.
    pub fn decoder<'a>(&self, weights: &'a Weights) -> Decoder<Linear<'a>, Vector<'a>> {
        self.sources.fill(|name| weights.tensors.get(name).map(NamedTensor::view))
    }

    pub fn decoder_on_device(&self, weights: &Weights) -> Decoder<DeviceLinear, DeviceVector> {
        self.sources.fill_on_device(|name| weights.on_device.get(name).map(DeviceTensor::view))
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

/// Makes a tied head the embedding. If both are there and one is on a device, the head stays until
/// their digests can be compared.
fn tie(tensors: &mut BTreeMap<String, Given>) -> Result<(), WeightError> {
    let Some(head) = tensors.remove(HEAD) else { return Ok(()) };
    match (tensors.get(EMBEDDING), &head) {
        (None, _) => _ = tensors.insert(EMBEDDING.into(), head),
        (Some(Given::Host(embedding)), Given::Host(head)) if embedding.same_values(head) => {}
        (Some(Given::Host(_)), Given::Host(_)) => return refuse_untied(),
        _ => _ = tensors.insert(HEAD.into(), head),
    }
    Ok(())
}

fn refuse_untied<T>() -> Result<T, WeightError> {
    refuse(HEAD, format!("differs from {EMBEDDING}, to which it is tied"))
}
