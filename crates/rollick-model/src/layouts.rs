//! Brings the ways in which checkpoints and trainers name and fuse tensors to one: that of names.rs,
//! with three matrices for each expert. So the same weights have one fingerprint in any layout.

use std::borrow::Cow;
use std::collections::BTreeMap;

use crate::ModelConfig;
use crate::given::Given;

/// What DDP, DeepSpeed and PEFT put before a name.
const PREFIXES: [&str; 2] = ["module.", "base_model.model."];
/// What torch.compile, activation checkpointing and FSDP put in a name, wherever they wrap.
const INFIXES: [&str; 3] = ["_orig_mod.", "_checkpoint_wrapped_module.", "_fsdp_wrapped_module."];

/// A name without what a trainer's wrappers add to it.
pub(crate) fn unwrapped(name: &str) -> Cow<'_, str> {
    let mut name = Cow::from(name);
    for infix in INFIXES {
        if name.contains(infix) {
            name = name.replace(infix, "").into();
        }
    }
    let mut rest = &*name;
    while let Some(inner) = PREFIXES.iter().find_map(|prefix| rest.strip_prefix(prefix)) {
        rest = inner;
    }
    if rest.len() == name.len() { name } else { rest.to_owned().into() }
}

impl ModelConfig {
    /// False for a tensor that no text passes through, such as one of a vision tower.
    pub(crate) fn uses(&self, name: &str) -> bool {
        let name = unwrapped(name);
        // Old checkpoints store the rope frequencies, which the config gives too.
        !name.ends_with("rotary_emb.inv_freq")
            && !self.family.unused.iter().any(|prefix| name.starts_with(prefix))
    }

    pub(crate) fn standard_name(&self, name: &str) -> String {
        let name = unwrapped(name).into_owned();
        self.family.renames.iter().fold(name, |name, (from, to)| name.replacen(from, to, 1))
    }
}

/// One tensor that holds a matrix, or two, of every expert of a layer.
pub(crate) struct Fused {
    pub shape: Vec<usize>,
    /// The tensors in it, in order.
    pub names: Vec<String>,
    part_shape: Vec<usize>,
}

impl Fused {
    /// `None` unless `name` is that of the fused experts of a layer that has experts.
    pub fn find(
        name: &str,
        config: &ModelConfig,
        shapes: &BTreeMap<String, Vec<usize>>,
    ) -> Option<Self> {
        let (experts, kinds): (_, &[&str]) = match name.rsplit_once('.')? {
            (experts, "gate_up_proj") => (experts, &["gate_proj", "up_proj"]),
            (experts, "down_proj") => (experts, &["down_proj"]),
            _ => return None,
        };
        let part = move |id: usize, kind: &str| format!("{experts}.{id}.{kind}.weight");
        let part_shape = shapes.get(&part(0, kinds[0]))?.clone();
        let count = config.routed_layers().next()?.count;
        Some(Self {
            shape: vec![count, kinds.len() * part_shape[0], part_shape[1]],
            names: (0..count).flat_map(|id| kinds.iter().map(move |kind| part(id, kind))).collect(),
            part_shape,
        })
    }

    /// The parts share the tensor's bytes. It has the right shape.
    pub fn split(self, tensor: &Given) -> Vec<Given> {
        let part = |(index, name)| tensor.part(name, self.part_shape.clone(), index);
        self.names.into_iter().enumerate().map(part).collect()
    }
}
