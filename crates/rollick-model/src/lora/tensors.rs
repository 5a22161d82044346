//! From PEFT's tensors to the factors of each of the model's matrices.

use std::collections::BTreeMap;
use std::sync::Arc;

use rollick_core::setting::MAX_LORA_RANK;

use super::config::LoraConfig;
use super::{Factors, LoraError};
use crate::digest::digest;
use crate::layouts::{Fused, unwrapped};
use crate::names::{EMBEDDING, HEAD};
use crate::weights::refuse;
use crate::{Digests, NamedTensor, Schema, WeightError};

/// One parameter of the trainer's model.
struct Target {
    parameter: String,
    /// The standard names of the matrices in it, expert by expert.
    matrices: Vec<String>,
    experts: usize,
    outputs: usize,
    inputs: usize,
}

pub(super) fn factors(
    schema: &Schema,
    base: &Digests,
    config: &LoraConfig,
    tensors: Vec<NamedTensor>,
    max_rank: usize,
) -> Result<BTreeMap<String, Factors>, LoraError> {
    let mut all = BTreeMap::new();
    for (module, [a, b]) in pairs(schema, base, tensors)? {
        let target = target(schema, &module.replace(".base_layer", ""), [&a, &b])?;
        if target.experts > 1 && config.swaps_experts {
            let problem = "is for fused experts, which PEFT before 0.19 laid out another way";
            refuse(&a.name, problem)?;
        }
        let (rank, scale) = config.rank_and_scale(&target.parameter).map_err(LoraError::Config)?;
        if rank == 0 || [a.shape[0], b.shape[1]] != [rank.saturating_mul(target.experts); 2] {
            let (a_shape, b_shape) = (&a.shape, &b.shape);
            refuse(
                &a.name,
                format!(
                    "has shape {a_shape:?} and its lora_B {b_shape:?}, but adapter_config.json gives them rank {rank}"
                ),
            )?;
        }
        if rank > max_rank {
            refuse(&a.name, format!("has rank {rank}, and {MAX_LORA_RANK} is {max_rank}"))?;
        }
        for (name, factors) in split(&target, (values(&a, 1.0)?, values(&b, scale)?), rank) {
            if all.insert(name.clone(), factors).is_some() {
                refuse(&a.name, format!("is a second adapter on {name}"))?;
            }
        }
    }
    // Which of the experts a target means depends on the trainer's layout.
    let modules = schema
        .shapes
        .keys()
        .filter(|name| name.ends_with("_proj.weight") && !name.contains(".experts."));
    for name in modules.filter(|&name| !all.is_empty() && !all.contains_key(name)) {
        let module = name.trim_end_matches(".weight");
        if config.targets(module) {
            let problem = "is missing, though target_modules covers it";
            refuse(&format!("{module}.lora_A.weight"), problem)?;
        }
    }
    Ok(all)
}

/// Each module's A and B, which are whole matrices.
fn pairs(
    schema: &Schema,
    base: &Digests,
    tensors: Vec<NamedTensor>,
) -> Result<BTreeMap<String, [NamedTensor; 2]>, WeightError> {
    let mut found: BTreeMap<String, [Option<NamedTensor>; 2]> = BTreeMap::new();
    for tensor in tensors {
        let name = unwrapped(&tensor.name);
        // SkyRL writes vLLM's name for the text of a multimodal model.
        let name = name.strip_prefix("language_model.").unwrap_or(&name);
        if !schema.config.uses(name) || is_copy(schema, base, name, &tensor) {
            continue;
        }
        // A live model has the adapter's own name before `weight`.
        let side = |(side, infix): (usize, &str)| {
            let (module, rest) = name.split_once(infix)?;
            rest.ends_with("weight").then(|| (module.to_owned(), side))
        };
        let Some((module, side)) = [".lora_A.", ".lora_B."].into_iter().enumerate().find_map(side)
        else {
            let problem = match name.contains("lora_embedding") {
                true => "adapts the embedding, which is not supported; merge this adapter",
                false => {
                    "is no lora_A or lora_B, nor a copy of the base in its dtype; merge this \
                    adapter, or if the tensor has not changed, save with save_embedding_layers=False"
                }
            };
            return refuse(&tensor.name, problem);
        };
        let whole =
            |rows: usize, columns| rows.checked_mul(columns)?.checked_mul(tensor.dtype.size());
        if !matches!(tensor.shape[..], [rows, columns] if whole(rows, columns) == Some(tensor.bytes().len()))
        {
            return refuse(
                &tensor.name,
                format!("is no whole matrix: its shape is {:?}", tensor.shape),
            );
        }
        if let Some(twice) = found.entry(module).or_default()[side].replace(tensor) {
            return refuse(&twice.name, "is there twice");
        }
    }
    let pair = |(module, sides): (String, [Option<NamedTensor>; 2])| match sides {
        [Some(a), Some(b)] => Ok((module, [a, b])),
        [Some(a), None] => refuse(&a.name.replace(".lora_A.", ".lora_B."), "is missing"),
        [_, b] => {
            refuse(&b.expect("one was found").name.replace(".lora_B.", ".lora_A."), "is missing")
        }
    };
    found.into_iter().map(pair).collect()
}

/// PEFT saves the embedding and the head beside an adapter on either.
fn is_copy(schema: &Schema, base: &Digests, name: &str, tensor: &NamedTensor) -> bool {
    let name = schema.config.standard_name(&name.replace(".base_layer", ""));
    let own = base.get(&name).or(base.get(EMBEDDING).filter(|_| name == HEAD));
    own.is_some_and(|own| *own == digest(tensor))
}

/// A module of fused experts has two parameters, and only their shapes tell PEFT's tensors apart.
fn target(schema: &Schema, module: &str, [a, b]: [&NamedTensor; 2]) -> Result<Target, WeightError> {
    let find = |kind: &str| {
        let parameter = format!("{module}.{kind}");
        let name = schema.config.standard_name(&parameter);
        let shape = schema.shapes.get(if name == HEAD { EMBEDDING } else { &name });
        let (matrices, [experts, outputs, inputs]) = match shape.map(Vec::as_slice) {
            Some(&[outputs, inputs]) if name != EMBEDDING => (vec![name], [1, outputs, inputs]),
            _ => {
                let fused = Fused::find(&name, &schema.config, &schema.shapes)?;
                (fused.names, fused.shape.try_into().ok()?)
            }
        };
        Some(Target { parameter, matrices, experts, outputs, inputs })
    };
    let mut targets: Vec<_> =
        ["weight", "gate_up_proj", "down_proj"].into_iter().filter_map(find).collect();
    let sizes = [b.shape[0], a.shape[1]];
    match (
        targets.iter().position(|target| [target.outputs, target.inputs] == sizes),
        targets.first(),
    ) {
        (Some(index), _) => Ok(targets.swap_remove(index)),
        (None, None) => refuse(&a.name, "has no place in the model"),
        (None, Some(Target { outputs, inputs, .. })) => refuse(
            &a.name,
            format!("adapts a matrix of shape {sizes:?}, but the model's is [{outputs}, {inputs}]"),
        ),
    }
}

fn values(tensor: &NamedTensor, scale: f32) -> Result<Vec<f32>, WeightError> {
    let view = tensor.view();
    let values: Vec<_> =
        (0..view.rows * view.columns).map(|index| view.get(index) * scale).collect();
    match values.iter().all(|value| value.is_finite()) {
        true => Ok(values),
        false => refuse(&tensor.name, "holds a NaN or an infinity"),
    }
}

/// PEFT stacks fused experts expert by expert in A, and rank by rank in B.
fn split(target: &Target, (a, b): (Vec<f32>, Vec<f32>), rank: usize) -> Vec<(String, Factors)> {
    let (experts, each) = (target.experts, target.matrices.len() / target.experts);
    let (rows, mut all) = (target.outputs / each, Vec::new());
    for (expert, a) in a.chunks(rank * target.inputs).enumerate() {
        let a: Arc<[f32]> = a.into();
        for (name, b) in
            target.matrices[expert * each..].iter().zip(b.chunks(rows * rank * experts))
        {
            let b = b[expert..].iter().step_by(experts).copied().collect();
            all.push((name.clone(), Factors { rank, a: a.clone(), b }));
        }
    }
    all
}
