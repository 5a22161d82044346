//! The one forward pass that every family and every back end shares.

/// A back end's fused ops. They work on its own buffers, for all the rows of the current step.
pub trait Ops {
    /// A matrix and its optional bias, in the back end's layout.
    type Linear;
    /// The weight of an RMS norm.
    type Norm;

    /// `hidden = table[token]`
    fn embed(&mut self, table: &Self::Linear);
    /// `qkv = norm(hidden) * weight`
    fn qkv(&mut self, norm: &Self::Norm, weight: &Self::Linear);
    /// Norms and rotates the heads of q and k, and stores k and v in the layer's cache.
    fn rope_and_store(&mut self, layer: usize, qk_norm: Option<&QkNorm<Self::Norm>>);
    /// `attended = softmax(q * k / sqrt(head_dim)) * v`, over the last `window` positions.
    fn attend(&mut self, layer: usize, window: Option<usize>);
    /// `hidden += attended * weight`
    fn add_attention(&mut self, weight: &Self::Linear);
    /// `gated = silu(gate) * up`, where `gate, up = norm(hidden) * weight`
    fn gate_up(&mut self, norm: &Self::Norm, weight: &Self::Linear);
    /// `hidden += gated * weight`
    fn add_mlp(&mut self, weight: &Self::Linear);
    /// Picks or scores a token from `norm(hidden) * head`, in the rows that ask for one.
    fn select(&mut self, norm: &Self::Norm, head: &Self::Linear);
}

/// RMS norms over each query and key head.
pub struct QkNorm<N> {
    pub q: N,
    pub k: N,
}

pub(crate) struct Layer<L, N> {
    pub attention_norm: N,
    pub qkv: L,
    pub qk_norm: Option<QkNorm<N>>,
    pub window: Option<usize>,
    pub output: L,
    pub mlp_norm: N,
    pub gate_up: L,
    pub down: L,
}

/// A model's weights, as linear maps `L` and norms `N`.
pub struct Decoder<L, N> {
    pub(crate) embedding: L,
    pub(crate) layers: Vec<Layer<L, N>>,
    pub(crate) final_norm: N,
    /// `None` when it is the embedding.
    pub(crate) head: Option<L>,
}

impl<L, N> Decoder<L, N> {
    pub fn forward(&self, ops: &mut impl Ops<Linear = L, Norm = N>) {
        ops.embed(&self.embedding);
        for (index, layer) in self.layers.iter().enumerate() {
            ops.qkv(&layer.attention_norm, &layer.qkv);
            ops.rope_and_store(index, layer.qk_norm.as_ref());
            ops.attend(index, layer.window);
            ops.add_attention(&layer.output);
            ops.gate_up(&layer.mlp_norm, &layer.gate_up);
            ops.add_mlp(&layer.down);
        }
        ops.select(&self.final_norm, self.head());
    }

    pub fn head(&self) -> &L {
        self.head.as_ref().unwrap_or(&self.embedding)
    }

    /// The linear maps that a step reads whole.
    pub fn products(&self) -> impl Iterator<Item = &L> {
        let layers = self.layers.iter().flat_map(|l| [&l.qkv, &l.output, &l.gate_up, &l.down]);
        layers.chain([self.head()])
    }

    /// Visits each weight with its counterpart in another form of the same model.
    pub fn try_zip<M, O, C, E>(
        &mut self,
        other: &Decoder<M, O>,
        context: &mut C,
        linear: impl Fn(&mut L, &M, &mut C) -> Result<(), E>,
        norm: impl Fn(&mut N, &O, &mut C) -> Result<(), E>,
    ) -> Result<(), E> {
        linear(&mut self.embedding, &other.embedding, context)?;
        for (own, other) in self.layers.iter_mut().zip(&other.layers) {
            norm(&mut own.attention_norm, &other.attention_norm, context)?;
            linear(&mut own.qkv, &other.qkv, context)?;
            if let (Some(own), Some(other)) = (&mut own.qk_norm, &other.qk_norm) {
                norm(&mut own.q, &other.q, context)?;
                norm(&mut own.k, &other.k, context)?;
            }
            linear(&mut own.output, &other.output, context)?;
            norm(&mut own.mlp_norm, &other.mlp_norm, context)?;
            linear(&mut own.gate_up, &other.gate_up, context)?;
            linear(&mut own.down, &other.down, context)?;
        }
        if let (Some(own), Some(other)) = (&mut self.head, &other.head) {
            linear(own, other, context)?;
        }
        norm(&mut self.final_norm, &other.final_norm, context)
    }

    pub fn linears_mut(&mut self) -> impl Iterator<Item = &mut L> {
        let layers = self.layers.iter_mut();
        let layers = layers.flat_map(|l| [&mut l.qkv, &mut l.output, &mut l.gate_up, &mut l.down]);
        layers.chain([&mut self.embedding]).chain(&mut self.head)
    }

    /// Converts each weight, as a back end does to pack it.
    pub fn try_map<M, O, E>(
        &self,
        linear: impl Fn(&L) -> Result<M, E>,
        norm: impl Fn(&N) -> Result<O, E>,
    ) -> Result<Decoder<M, O>, E> {
        let qk_norm = |qk: &QkNorm<N>| Ok(QkNorm { q: norm(&qk.q)?, k: norm(&qk.k)? });
        let layer = |layer: &Layer<L, N>| {
            Ok(Layer {
                attention_norm: norm(&layer.attention_norm)?,
                qkv: linear(&layer.qkv)?,
                qk_norm: layer.qk_norm.as_ref().map(qk_norm).transpose()?,
                window: layer.window,
                output: linear(&layer.output)?,
                mlp_norm: norm(&layer.mlp_norm)?,
                gate_up: linear(&layer.gate_up)?,
                down: linear(&layer.down)?,
            })
        };
        Ok(Decoder {
            embedding: linear(&self.embedding)?,
            layers: self.layers.iter().map(layer).collect::<Result<_, E>>()?,
            final_norm: norm(&self.final_norm)?,
            head: self.head.as_ref().map(&linear).transpose()?,
        })
    }
}
