//! A layer as data. A family fills these in, and nothing after it asks which family that was.

/// One layer: a mixer and then a feed-forward network, each added to the residual stream.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LayerSpec {
    pub mixer: MixerSpec,
    pub ffn: FfnSpec,
    pub norms: NormPlace,
}

/// What lets a token see the ones before it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MixerSpec {
    Attention(AttentionSpec),
    DeltaNet(DeltaNetSpec),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FfnSpec {
    Dense(MlpSpec),
    Routed(ExpertsSpec),
}

/// Which side of the mixer, and of the feed-forward network, has an RMS norm.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NormPlace {
    Input,
    Output,
    Both,
}

/// Causal attention. All layers have the heads of the [`ModelConfig`](crate::ModelConfig).
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AttentionSpec {
    /// How many positions a token sees, its own included. `None` is all.
    pub window: Option<usize>,
    /// Which of the model's ropes turns its queries and keys, if any does.
    pub rope: Option<usize>,
    pub qk_norm: Option<QkNorm>,
    /// Bounds queries, keys and values, after their norms.
    pub clip: Option<f32>,
    /// Multiplies the scores. `None` is one over the root of the head's size.
    pub score_scale: Option<f32>,
    /// The query projection also gives a gate, whose sigmoid multiplies the result.
    pub gated: bool,
    pub(crate) qkv_bias: bool,
    pub(crate) output_bias: bool,
}

/// What an RMS norm of queries, and one of keys, spans.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QkNorm {
    Head,
    Projection,
}

/// A short causal convolution, and then the gated delta rule on a matrix for each value head.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeltaNetSpec {
    pub key_heads: usize,
    /// Consecutive ones share a key head.
    pub value_heads: usize,
    pub key_dim: usize,
    pub value_dim: usize,
    /// The convolution's inputs, the token's own included.
    pub taps: usize,
    /// The checkpoint has two input projections, whose rows are grouped by key head, and not four.
    pub(crate) grouped: bool,
}

/// `down(activation(gate(x)) * up(x))`
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MlpSpec {
    pub width: usize,
    pub activation: Activation,
    pub(crate) bias: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activation {
    Silu,
    GeluTanh,
}

/// MLPs, of which a softmax router picks some for each token.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ExpertsSpec {
    pub count: usize,
    pub top_k: usize,
    pub expert: MlpSpec,
    /// The weights of the picked experts sum to one.
    pub normalize: bool,
    /// An expert for every token, weighted by the sigmoid of a gate of its own.
    pub shared: Option<MlpSpec>,
}

impl LayerSpec {
    pub(crate) fn dense(attention: AttentionSpec, mlp: MlpSpec) -> Self {
        Self::new(MixerSpec::Attention(attention), FfnSpec::Dense(mlp))
    }

    pub(crate) fn new(mixer: MixerSpec, ffn: FfnSpec) -> Self {
        Self { mixer, ffn, norms: NormPlace::Input }
    }
}

impl AttentionSpec {
    /// Llama's, without biases.
    pub(crate) const PLAIN: Self = Self {
        window: None,
        rope: Some(0),
        qk_norm: None,
        clip: None,
        score_scale: None,
        gated: false,
        qkv_bias: false,
        output_bias: false,
    };
}

impl DeltaNetSpec {
    /// The width of all query heads, or of all key heads.
    pub fn key_size(&self) -> usize {
        self.key_heads * self.key_dim
    }

    pub fn value_size(&self) -> usize {
        self.value_heads * self.value_dim
    }

    /// What the convolution sees: queries, keys and values.
    pub fn channels(&self) -> usize {
        2 * self.key_size() + self.value_size()
    }

    /// The output gate, and then each value head's write strength and its time step.
    pub fn gate_size(&self) -> usize {
        self.value_size() + 2 * self.value_heads
    }
}

impl MlpSpec {
    pub(crate) fn silu(width: usize) -> Self {
        Self { width, activation: Activation::Silu, bias: false }
    }
}

impl ExpertsSpec {
    /// How many MLPs a token passes through.
    pub fn active(&self) -> usize {
        self.top_k + usize::from(self.shared.is_some())
    }

    pub fn max_width(&self) -> usize {
        self.expert.width.max(self.shared.map_or(0, |shared| shared.width))
    }

    /// The router's outputs: one for each expert, and then the shared expert's gate.
    pub fn router_size(&self) -> usize {
        self.count + usize::from(self.shared.is_some())
    }
}
