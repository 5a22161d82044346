//! The one forward pass that every family and every back end shares.
//!
//! Layers name their weights by number. So the weights are two flat lists, and one layout of the
//! layers serves every form of them: where they come from, as given, and as a back end packs them.

use std::ops::Index;
use std::sync::Arc;

use crate::{Activation, AttentionSpec, DeltaNetSpec, ExpertsSpec};

/// A back end's fused ops. They work on its own buffers, for all the rows of the current step.
///
/// Each half of a layer is `hidden += residual_scale * norm(f(norm(hidden)))`, with the norms it has.
pub trait Ops {
    /// `hidden = table[token] * embedding_scale`
    fn embed(&mut self, table: LinearId);
    fn attention(&mut self, layer: &Attention, norms: Norms);
    fn delta_net(&mut self, layer: &DeltaNet, norms: Norms);
    fn mlp(&mut self, layer: &Mlp, norms: Norms);
    fn experts(&mut self, layer: &Experts, norms: Norms);
    /// Picks or scores a token from `norm(hidden) * head / logit_scale`, in the rows that ask for one.
    fn select(&mut self, norm: VectorId, head: LinearId);
}

/// A matrix and its optional bias.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct LinearId(pub(crate) usize);

/// A weight that is used value by value, such as that of a norm.
#[derive(Clone, Copy)]
pub struct VectorId(pub(crate) usize);

#[derive(Clone, Copy)]
pub struct Norms {
    pub input: Option<VectorId>,
    pub output: Option<VectorId>,
}

pub struct Attention {
    pub spec: AttentionSpec,
    /// Its number among the attention layers, which is its layer in the KV cache.
    pub index: usize,
    /// No later layer looks at other tokens.
    pub is_last: bool,
    /// Gives all queries, then keys, then values, and then the gates if it has them.
    pub qkv: LinearId,
    /// Of the queries and of the keys.
    pub qk_norms: Option<[VectorId; 2]>,
    pub output: LinearId,
}

/// For each token and value head, with `q` and `k` of unit length and `q` then over `sqrt(key_dim)`:
///
/// ```text
/// q, k, v = silu(conv(qkv(x)))
/// z, b, a = gates(x)
/// S *= exp(decay_rate * softplus(a + dt_bias))
/// S += k (sigmoid(b) * (v - S'k))'
/// y = output(norm(S'q) * silu(z))
/// ```
pub struct DeltaNet {
    pub spec: DeltaNetSpec,
    /// Its number among the DeltaNet layers.
    pub index: usize,
    pub qkv: LinearId,
    pub gates: LinearId,
    /// Tap by tap, the oldest input's first.
    pub conv: VectorId,
    pub decay_rate: VectorId,
    pub dt_bias: VectorId,
    pub norm: VectorId,
    pub output: LinearId,
}

#[derive(Clone, Copy)]
pub struct Mlp {
    pub activation: Activation,
    pub gate_up: LinearId,
    pub down: LinearId,
}

/// A tie between experts goes to the lowest id, and a token's experts are summed in order of id.
pub struct Experts {
    pub spec: ExpertsSpec,
    /// Its number among all the layers.
    pub layer: usize,
    /// Has an output for each of `experts`.
    pub router: LinearId,
    /// By id, and then the shared one if there is one.
    pub experts: Vec<Mlp>,
}

/// Half of a layer.
pub(crate) enum Block {
    Attention(Attention),
    DeltaNet(DeltaNet),
    Mlp(Mlp),
    Experts(Experts),
}

pub(crate) struct Layers {
    pub embedding: LinearId,
    pub blocks: Vec<(Block, Norms)>,
    pub final_norm: VectorId,
    /// It may be the embedding.
    pub head: LinearId,
}

/// A model's weights, as linear maps `L` and vectors `V`.
pub struct Decoder<L, V> {
    pub(crate) layers: Arc<Layers>,
    pub(crate) linears: Vec<L>,
    pub(crate) vectors: Vec<V>,
}

impl<L, V> Decoder<L, V> {
    pub fn forward(&self, ops: &mut impl Ops) {
        ops.embed(self.layers.embedding);
        for (block, norms) in &self.layers.blocks {
            match block {
                Block::Attention(layer) => ops.attention(layer, *norms),
                Block::DeltaNet(layer) => ops.delta_net(layer, *norms),
                Block::Mlp(layer) => ops.mlp(layer, *norms),
                Block::Experts(layer) => ops.experts(layer, *norms),
            }
        }
        ops.select(self.layers.final_norm, self.layers.head);
    }

    pub fn head(&self) -> &L {
        &self[self.layers.head]
    }

    /// The norm through which each op after `embed` reads the residual stream, in their order.
    pub fn input_norms(&self) -> impl Iterator<Item = Option<VectorId>> {
        let blocks = self.layers.blocks.iter().map(|(_, norms)| norms.input);
        blocks.chain([Some(self.layers.final_norm)])
    }

    /// The linear maps that a step multiplies by, if it uses every expert.
    pub fn products(&self) -> impl Iterator<Item = &L> {
        let Layers { embedding, head, .. } = *self.layers;
        let ids = (0..self.linears.len()).map(LinearId);
        ids.filter(move |&id| id != embedding && id != head).chain([head]).map(|id| &self[id])
    }

    /// The part of [`Decoder::products`] that a token reads only if it is routed there.
    pub fn routed_products(&self) -> impl Iterator<Item = &L> {
        let experts = self.layers.blocks.iter().flat_map(|(block, _)| match block {
            Block::Experts(layer) => &layer.experts[..layer.spec.count],
            _ => &[],
        });
        experts.flat_map(|expert| [&self[expert.gate_up], &self[expert.down]])
    }

    pub fn linears(&self) -> impl Iterator<Item = &L> {
        self.linears.iter()
    }

    pub fn linears_mut(&mut self) -> impl Iterator<Item = &mut L> {
        self.linears.iter_mut()
    }

    /// Visits each weight with its counterpart in another form of the same model.
    pub fn try_zip<M, W, C, E>(
        &mut self,
        other: &Decoder<M, W>,
        context: &mut C,
        linear: impl Fn(&mut L, &M, &mut C) -> Result<(), E>,
        vector: impl Fn(&mut V, &W, &mut C) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut linears = self.linears.iter_mut().zip(&other.linears);
        linears.try_for_each(|(own, other)| linear(own, other, context))?;
        let mut vectors = self.vectors.iter_mut().zip(&other.vectors);
        vectors.try_for_each(|(own, other)| vector(own, other, context))
    }

    /// Converts each weight, as a back end does to pack it. Linear maps come in order of use.
    pub fn try_map<M, W, E>(
        &self,
        linear: impl FnMut(&L) -> Result<M, E>,
        vector: impl FnMut(&V) -> Result<W, E>,
    ) -> Result<Decoder<M, W>, E> {
        Ok(Decoder {
            layers: self.layers.clone(),
            linears: self.linears.iter().map(linear).collect::<Result<_, E>>()?,
            vectors: self.vectors.iter().map(vector).collect::<Result<_, E>>()?,
        })
    }

    pub fn map<M, W>(
        &self,
        linear: impl FnMut(&L) -> M,
        vector: impl FnMut(&V) -> W,
    ) -> Decoder<M, W> {
        let linears = self.linears.iter().map(linear).collect();
        let vectors = self.vectors.iter().map(vector).collect();
        Decoder { layers: self.layers.clone(), linears, vectors }
    }
}

impl<L, V> Index<LinearId> for Decoder<L, V> {
    type Output = L;

    fn index(&self, id: LinearId) -> &L {
        &self.linears[id.0]
    }
}

impl<L, V> Index<VectorId> for Decoder<L, V> {
    type Output = V;

    fn index(&self, id: VectorId) -> &V {
        &self.vectors[id.0]
    }
}
