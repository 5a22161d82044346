//! Where each tensor goes in the decoder, by its name in transformers.
//!
//! This is the one walk over a model's layers. Loading, updates, hashing and sizing all follow from
//! what it lists.

use std::ops::Range;
use std::sync::Arc;

use crate::decoder::{Block, Layers};
use crate::linear::{Form, Part};
use crate::{
    Attention, AttentionSpec, Decoder, DeltaNet, DeltaNetSpec, DeviceLinear, DevicePart,
    DeviceValues, DeviceVector, Experts, ExpertsSpec, FfnSpec, Linear, LinearId, MixerSpec, Mlp,
    MlpSpec, ModelConfig, NormPlace, Norms, QkNorm, Role, Tensor, Vector, VectorId,
};

pub(crate) const EMBEDDING: &str = "model.embed_tokens.weight";
pub(crate) const HEAD: &str = "lm_head.weight";

/// A decoder whose weights are the names of their tensors.
pub(crate) type Sources = Decoder<LinearSource, VectorSource>;

pub(crate) struct LinearSource {
    pub parts: Vec<Rows>,
    pub inputs: usize,
    has_bias: bool,
    role: Role,
    pub gated: bool,
}

/// Some rows of the tensor `{module}.weight`, and of its bias.
#[derive(Clone)]
pub(crate) struct Rows {
    pub module: Arc<str>,
    total: usize,
    pub range: Range<usize>,
}

pub(crate) struct VectorSource {
    name: String,
    shape: Vec<usize>,
    form: Form,
}

impl Sources {
    pub fn new(config: &ModelConfig, own_head: bool) -> Self {
        let mut walk = Walk { config, linears: Vec::new(), vectors: Vec::new() };
        let (vocab, hidden) = (config.vocab_size, config.hidden_size);
        let mut table = |name| walk.linear(vec![Rows::all("", name, vocab)], hidden, false);
        let embedding = table("model.embed_tokens");
        let head = if own_head { table("lm_head") } else { embedding };
        if own_head {
            walk.linears[embedding.0].role = Role::Table;
        }
        let final_norm = walk.norm("model.", "norm", hidden);
        let blocks = (0..config.num_layers()).flat_map(|layer| walk.layer(layer)).collect();
        let layers = Arc::new(Layers { embedding, blocks, final_norm, head });
        Self { layers, linears: walk.linears, vectors: walk.vectors }
    }

    /// The name and shape of each tensor, the vectors first.
    pub fn tensors(&self) -> impl Iterator<Item = (String, Vec<usize>)> {
        let matrices = self.linears.iter().flat_map(|linear| {
            let firsts = linear.parts.iter().filter(|rows| rows.range.start == 0);
            firsts.flat_map(|Rows { module, total, .. }| {
                let bias = linear.has_bias.then(|| (format!("{module}.bias"), vec![*total]));
                [(format!("{module}.weight"), vec![*total, linear.inputs])].into_iter().chain(bias)
            })
        });
        self.vectors
            .iter()
            .map(|vector| (vector.name.clone(), vector.shape.clone()))
            .chain(matrices)
    }

    pub fn fill<'a>(
        &self,
        find: impl Fn(&str) -> Option<Tensor<'a>>,
    ) -> Decoder<Linear<'a>, Vector<'a>> {
        let part = |Rows { module, range, .. }: &Rows| Part {
            rows: range.clone(),
            weight: find(&format!("{module}.weight")),
            bias: find(&format!("{module}.bias")),
        };
        self.map(
            |&LinearSource { ref parts, inputs, has_bias, role, gated }| Linear {
                parts: parts.iter().map(part).collect(),
                inputs,
                has_bias,
                role,
                gated,
            },
            |VectorSource { name, shape, form }| Vector {
                size: shape.iter().product(),
                stored: find(name),
                form: *form,
            },
        )
    }

    pub fn fill_on_device(
        &self,
        find: impl Fn(&str) -> Option<DeviceValues>,
    ) -> Decoder<DeviceLinear, DeviceVector> {
        let part = |Rows { module, range, total }: &Rows| {
            let cut = |all: DeviceValues| {
                let columns = all.rows * all.columns / total;
                let address = all.address + (range.start * columns * all.dtype.size()) as u64;
                DeviceValues { rows: range.len(), columns, address, ..all }
            };
            let [weight, bias] =
                ["weight", "bias"].map(|kind| find(&format!("{module}.{kind}")).map(cut));
            DevicePart { rows: range.len(), weight, bias }
        };
        self.map(
            |linear| DeviceLinear {
                parts: linear.parts.iter().map(part).collect(),
                gated: linear.gated,
            },
            |vector| DeviceVector { stored: find(&vector.name), form: vector.form },
        )
    }
}

impl Rows {
    fn all(prefix: &str, name: &str, total: usize) -> Self {
        Self { module: format!("{prefix}{name}").into(), total, range: 0..total }
    }

    /// Undoes a grouping by head, in which each head has runs of `sizes` rows in turn. The result has
    /// each kind's runs together.
    fn ungroup<const N: usize>(
        prefix: &str,
        name: &str,
        heads: usize,
        sizes: [usize; N],
    ) -> [Vec<Self>; N] {
        let stride: usize = sizes.iter().sum();
        let all = Self::all(prefix, name, heads * stride);
        std::array::from_fn(|kind| {
            let starts = (sizes[..kind].iter().sum()..all.total).step_by(stride);
            starts.map(|start| Self { range: start..start + sizes[kind], ..all.clone() }).collect()
        })
    }
}

struct Walk<'c> {
    config: &'c ModelConfig,
    linears: Vec<LinearSource>,
    vectors: Vec<VectorSource>,
}

impl Walk<'_> {
    fn linear(&mut self, parts: Vec<Rows>, inputs: usize, has_bias: bool) -> LinearId {
        self.linears.push(LinearSource {
            parts,
            inputs,
            has_bias,
            role: Role::Product,
            gated: false,
        });
        LinearId(self.linears.len() - 1)
    }

    fn vector(&mut self, prefix: &str, name: &str, shape: &[usize], form: Form) -> VectorId {
        self.vectors.push(VectorSource {
            name: format!("{prefix}{name}"),
            shape: shape.into(),
            form,
        });
        VectorId(self.vectors.len() - 1)
    }

    fn norm(&mut self, prefix: &str, name: &str, size: usize) -> VectorId {
        let form = if self.config.zero_centered_norms { Form::OnePlus } else { Form::Plain };
        self.vector(prefix, &format!("{name}.weight"), &[size], form)
    }

    /// A linear map back into the residual stream.
    fn output(&mut self, prefix: &str, name: &str, inputs: usize, has_bias: bool) -> LinearId {
        self.linear(vec![Rows::all(prefix, name, self.config.hidden_size)], inputs, has_bias)
    }

    fn layer(&mut self, layer: usize) -> [(Block, Norms); 2] {
        let (config, prefix) = (self.config, format!("model.layers.{layer}."));
        let spec = config.layers[layer];
        let (input, middle, end) = (
            Some("input_layernorm"),
            Some("post_attention_layernorm"),
            Some("post_feedforward_layernorm"),
        );
        let names = match spec.norms {
            NormPlace::Input => [(input, None), (middle, None)],
            NormPlace::Output => [(None, middle), (None, end)],
            NormPlace::Both => [(input, middle), (Some("pre_feedforward_layernorm"), end)],
        };
        let mut norm =
            |name: Option<&str>| name.map(|name| self.norm(&prefix, name, config.hidden_size));
        let [mixer_norms, ffn_norms] =
            names.map(|(input, output)| Norms { input: norm(input), output: norm(output) });

        let kind = std::mem::discriminant(&spec.mixer);
        let earlier = config.layers[..layer].iter();
        let index = earlier.filter(|other| std::mem::discriminant(&other.mixer) == kind).count();
        let mixer = match spec.mixer {
            MixerSpec::Attention(spec) => {
                let is_last = layer + 1 == config.num_layers();
                self.attention(&format!("{prefix}self_attn."), spec, index, is_last)
            }
            MixerSpec::DeltaNet(spec) => {
                self.delta_net(&format!("{prefix}linear_attn."), spec, index)
            }
        };
        let prefix = format!("{prefix}mlp.");
        let ffn = match spec.ffn {
            FfnSpec::Dense(spec) => Block::Mlp(self.mlps(&[(prefix, spec)])[0]),
            FfnSpec::Routed(spec) => self.experts(&prefix, spec, layer),
        };
        [(mixer, mixer_norms), (ffn, ffn_norms)]
    }

    fn attention(
        &mut self,
        prefix: &str,
        spec: AttentionSpec,
        index: usize,
        is_last: bool,
    ) -> Block {
        let config = self.config;
        let (q, kv, head) = (config.q_size(), config.kv_size(), config.head_dim);
        let [queries, gates] = match spec.gated {
            true => Rows::ungroup(prefix, "q_proj", config.num_heads, [head, head]),
            false => [vec![Rows::all(prefix, "q_proj", q)], Vec::new()],
        };
        let keys_and_values = ["k_proj", "v_proj"].map(|name| Rows::all(prefix, name, kv));
        let parts = [queries, keys_and_values.into(), gates].concat();
        let qk_norms = spec.qk_norm.map(|span| {
            let (q, k) = if span == QkNorm::Head { (head, head) } else { (q, kv) };
            [self.norm(prefix, "q_norm", q), self.norm(prefix, "k_norm", k)]
        });
        let qkv = self.linear(parts, config.hidden_size, spec.qkv_bias);
        let output = self.output(prefix, "o_proj", q, spec.output_bias);
        Block::Attention(Attention { spec, index, is_last, qkv, qk_norms, output })
    }

    fn delta_net(&mut self, prefix: &str, spec: DeltaNetSpec, index: usize) -> Block {
        let DeltaNetSpec { key_heads, value_heads, key_dim, value_dim, taps, grouped } = spec;
        let (qkv, gates) = if grouped {
            let group = value_heads / key_heads;
            let sizes = [key_dim, key_dim, group * value_dim, group * value_dim];
            let [q, k, v, z] = Rows::ungroup(prefix, "in_proj_qkvz", key_heads, sizes);
            let [b, a] = Rows::ungroup(prefix, "in_proj_ba", key_heads, [group, group]);
            ([q, k, v].concat(), [z, b, a].concat())
        } else {
            let gates = [
                ("in_proj_z", spec.value_size()),
                ("in_proj_b", value_heads),
                ("in_proj_a", value_heads),
            ];
            let qkv = Rows::all(prefix, "in_proj_qkv", spec.channels());
            (vec![qkv], gates.map(|(name, size)| Rows::all(prefix, name, size)).into())
        };
        Block::DeltaNet(DeltaNet {
            spec,
            index,
            qkv: self.linear(qkv, self.config.hidden_size, false),
            gates: self.linear(gates, self.config.hidden_size, false),
            conv: self.vector(
                prefix,
                "conv1d.weight",
                &[spec.channels(), 1, taps],
                Form::Transposed,
            ),
            decay_rate: self.vector(prefix, "A_log", &[value_heads], Form::NegativeExp),
            dt_bias: self.vector(prefix, "dt_bias", &[value_heads], Form::Plain),
            // Unlike the model's other norms, it is never zero-centered.
            norm: self.vector(prefix, "norm.weight", &[value_dim], Form::Plain),
            output: self.output(prefix, "out_proj", spec.value_size(), false),
        })
    }

    fn experts(&mut self, prefix: &str, spec: ExpertsSpec, layer: usize) -> Block {
        let mut gates = vec![Rows::all(prefix, "gate", spec.count)];
        let mut mlps: Vec<_> =
            (0..spec.count).map(|id| (format!("{prefix}experts.{id}."), spec.expert)).collect();
        if let Some(shared) = spec.shared {
            gates.push(Rows::all(prefix, "shared_expert_gate", 1));
            mlps.push((format!("{prefix}shared_expert."), shared));
        }
        let router = self.linear(gates, self.config.hidden_size, false);
        self.linears[router.0].role = Role::Router;
        Block::Experts(Experts { spec, layer, router, experts: self.mlps(&mlps) })
    }

    /// All the first products come before all the second ones, as a step reads them.
    fn mlps(&mut self, mlps: &[(String, MlpSpec)]) -> Vec<Mlp> {
        let first = self.linears.len();
        self.linears.extend(mlps.iter().map(|(prefix, spec)| LinearSource {
            parts: ["gate_proj", "up_proj"].map(|name| Rows::all(prefix, name, spec.width)).into(),
            inputs: self.config.hidden_size,
            has_bias: spec.bias,
            role: Role::Product,
            gated: true,
        }));
        let mlp = |(gate_up, (prefix, spec)): (usize, &(String, MlpSpec))| Mlp {
            activation: spec.activation,
            gate_up: LinearId(gate_up),
            down: self.output(prefix, "down_proj", spec.width, spec.bias),
        };
        (first..).zip(mlps).map(mlp).collect()
    }
}
