//! Finds the decoder's weights in a checkpoint, by their transformers names.

use std::collections::BTreeMap;
use std::path::Path;

use twox_hash::XxHash3_128;

use crate::checkpoint::Checkpoint;
use crate::decoder::Layer;
use crate::{DType, Decoder, ModelConfig, ModelError, QkNorm, Tensor};

const EMBEDDING: &str = "model.embed_tokens";
const HEAD: &str = "lm_head";

/// An open model folder. Drop it once a back end has packed its weights.
pub struct Model {
    pub config: ModelConfig,
    checkpoint: Checkpoint,
}

/// The stored weights, checked against the config.
pub struct Weights<'a> {
    pub decoder: Decoder<Linear<'a>, Tensor<'a>>,
    /// 32 hex digits that change with anything that changes the logits, and not with the sharding.
    pub fingerprint: String,
}

/// One or more stored matrices that take the same input, to be fused into one product.
pub struct Linear<'a> {
    /// Each `[outputs, inputs]`, with its bias.
    parts: Vec<(Tensor<'a>, Option<Tensor<'a>>)>,
    /// The parts are a gate and the values that it gates.
    gated: bool,
}

impl<'a> Linear<'a> {
    pub fn inputs(&self) -> usize {
        self.parts[0].0.columns
    }

    pub fn has_bias(&self) -> bool {
        self.parts[0].1.is_some()
    }

    /// The type that holds every part exactly.
    pub fn dtype(&self) -> DType {
        let first = self.parts[0].0.dtype;
        if self.parts.iter().all(|(weight, _)| weight.dtype == first) { first } else { DType::F32 }
    }

    pub fn stored_bytes(&self) -> usize {
        self.parts.iter().map(|(weight, _)| weight.bytes.len()).sum()
    }

    /// The weights and the bias of each output, `None` being padding.
    ///
    /// Parts come end to end. Gate and value instead alternate in runs of `run` outputs, so that
    /// one tile of a product holds both halves of an activation.
    pub fn outputs(&self, run: usize) -> Vec<Option<(Tensor<'a>, f32)>> {
        let output = |&(weight, bias): &(Tensor<'a>, Option<Tensor>), row: usize| {
            (row < weight.rows).then(|| (weight.row(row), bias.map_or(0.0, |bias| bias.get(row))))
        };
        let mut outputs = Vec::new();
        if self.gated {
            for start in (0..self.parts[0].0.rows).step_by(run) {
                for part in &self.parts {
                    outputs.extend((start..start + run).map(|row| output(part, row)));
                }
            }
        } else {
            for part in &self.parts {
                outputs.extend((0..part.0.rows).map(|row| output(part, row)));
            }
        }
        outputs
    }
}

impl Model {
    pub fn open(dir: &Path) -> Result<Self, ModelError> {
        Ok(Self { config: ModelConfig::load(dir)?, checkpoint: Checkpoint::open(dir)? })
    }

    pub fn weights(&self) -> Result<Weights<'_>, ModelError> {
        let config = &self.config;
        let mut reader = Reader { model: self, used: BTreeMap::new() };
        let (embedding, head) = reader.embedding_and_head()?;
        let layers = (0..config.num_layers()).map(|index| reader.layer(index));
        let layers = layers.collect::<Result<_, _>>()?;
        let final_norm = reader.tensor("model.norm.weight".into(), &[config.hidden_size])?;
        let fingerprint = reader.finish()?;
        Ok(Weights { decoder: Decoder { embedding, layers, final_norm, head }, fingerprint })
    }
}

struct Reader<'a> {
    model: &'a Model,
    used: BTreeMap<String, Tensor<'a>>,
}

impl<'a> Reader<'a> {
    fn tensor(&mut self, name: String, shape: &[usize]) -> Result<Tensor<'a>, ModelError> {
        let tensor = self.model.checkpoint.tensor(&name, shape)?;
        self.used.insert(name, tensor);
        Ok(tensor)
    }

    fn linear(
        &mut self,
        prefix: &str,
        parts: &[(&str, usize)],
        inputs: usize,
        has_bias: bool,
    ) -> Result<Linear<'a>, ModelError> {
        let parts = parts.iter().map(|&(name, outputs)| {
            let weight = self.tensor(format!("{prefix}{name}.weight"), &[outputs, inputs])?;
            let bias = has_bias.then(|| self.tensor(format!("{prefix}{name}.bias"), &[outputs]));
            Ok((weight, bias.transpose()?))
        });
        Ok(Linear { parts: parts.collect::<Result<_, _>>()?, gated: false })
    }

    /// Follows transformers: a tied model may store either matrix, and if it stores two that
    /// differ, both count.
    fn embedding_and_head(&mut self) -> Result<(Linear<'a>, Option<Linear<'a>>), ModelError> {
        let Model { config, checkpoint } = self.model;
        let stored = |name| !config.tied || checkpoint.contains(&format!("{name}.weight"));
        let mut read =
            |name| self.linear("", &[(name, config.vocab_size)], config.hidden_size, false);
        let embedding = read(if stored(EMBEDDING) || !stored(HEAD) { EMBEDDING } else { HEAD })?;
        let head = stored(HEAD).then(|| read(HEAD)).transpose()?;
        let (table, _) = embedding.parts[0];
        let same = |(head, _): (Tensor, _)| (head.dtype, head.bytes) == (table.dtype, table.bytes);
        let head = head.filter(|head| !(config.tied && same(head.parts[0])));
        if head.is_none() {
            self.used.remove(&format!("{HEAD}.weight"));
            self.used.insert(format!("{EMBEDDING}.weight"), table);
        }
        Ok((embedding, head))
    }

    fn layer(&mut self, index: usize) -> Result<Layer<Linear<'a>, Tensor<'a>>, ModelError> {
        let config = &self.model.config;
        let (hidden, inner) = (config.hidden_size, config.intermediate_size);
        let (q, kv) = (config.q_size(), config.kv_size());
        let layer = format!("model.layers.{index}.");
        let (attention, mlp) = (format!("{layer}self_attn."), format!("{layer}mlp."));
        let mut norm = |name, size| self.tensor(format!("{layer}{name}.weight"), &[size]);
        let attention_norm = norm("input_layernorm", hidden)?;
        let mlp_norm = norm("post_attention_layernorm", hidden)?;
        let qk_norm = config.qk_norm.then(|| {
            let q = norm("self_attn.q_norm", config.head_dim)?;
            Ok(QkNorm { q, k: norm("self_attn.k_norm", config.head_dim)? })
        });
        let qkv = [("q_proj", q), ("k_proj", kv), ("v_proj", kv)];
        let gate_up = [("gate_proj", inner), ("up_proj", inner)];
        Ok(Layer {
            attention_norm,
            qk_norm: qk_norm.transpose()?,
            qkv: self.linear(&attention, &qkv, hidden, config.qkv_bias)?,
            window: config.windows[index],
            output: self.linear(&attention, &[("o_proj", hidden)], q, config.output_bias)?,
            mlp_norm,
            gate_up: Linear {
                gated: true,
                ..self.linear(&mlp, &gate_up, hidden, config.mlp_bias)?
            },
            down: self.linear(&mlp, &[("down_proj", hidden)], inner, config.mlp_bias)?,
        })
    }

    /// Refuses decoder tensors that the config has no place for, and returns the fingerprint.
    fn finish(self) -> Result<String, ModelError> {
        let Model { config, checkpoint } = self.model;
        for name in checkpoint.names().filter(|&name| !self.used.contains_key(name)) {
            if name == format!("{HEAD}.weight") || name.ends_with("rotary_emb.inv_freq") {
                continue;
            }
            if name.starts_with("model.") || name.starts_with(HEAD) {
                let problem = format!("tensor {name:?} has no place in the model of config.json");
                return Err(ModelError::new(&checkpoint.dir, problem));
            }
            tracing::warn!("tensor {name:?} is not part of the language model, and is not loaded");
        }

        // Rollout files store this value: what goes into it must never change.
        let mut hasher = XxHash3_128::new();
        let windows = config.windows.iter().map(|window| window.unwrap_or(0));
        for size in [config.num_heads, config.num_kv_heads].into_iter().chain(windows) {
            hasher.write(&(size as u64).to_le_bytes());
        }
        for value in
            config.rope.frequencies.iter().chain([&config.rope.scale, &config.rms_norm_eps])
        {
            hasher.write(&value.to_le_bytes());
        }
        for (name, tensor) in &self.used {
            hasher.write(format!("{name} {} ", tensor.dtype.name()).as_bytes());
            hasher.write(&XxHash3_128::oneshot(tensor.bytes).to_le_bytes());
        }
        Ok(format!("{:032x}", hasher.finish_128()))
    }
}
