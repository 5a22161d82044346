//! Where each tensor goes in the decoder, by its name in transformers.

use crate::decoder::Layer;
use crate::linear::Part;
use crate::{Decoder, Linear, ModelConfig, Norm, QkNorm, Tensor};

pub(crate) const EMBEDDING: &str = "model.embed_tokens.weight";
pub(crate) const HEAD: &str = "lm_head.weight";

/// Calls `find` with the name and shape of each tensor.
pub(crate) fn decoder<'a>(
    config: &ModelConfig,
    own_head: bool,
    find: impl FnMut(String, &[usize]) -> Option<Tensor<'a>>,
) -> Decoder<Linear<'a>, Norm<'a>> {
    let mut walk = Walk { config, find };
    let mut table = |name| walk.linear("", &[(name, config.vocab_size)], config.hidden_size, false);
    Decoder {
        embedding: table("model.embed_tokens"),
        head: own_head.then(|| table("lm_head")),
        layers: (0..config.num_layers()).map(|index| walk.layer(index)).collect(),
        final_norm: walk.norm("model.", "norm", config.hidden_size),
    }
}

struct Walk<'c, F> {
    config: &'c ModelConfig,
    find: F,
}

impl<'a, F: FnMut(String, &[usize]) -> Option<Tensor<'a>>> Walk<'_, F> {
    fn norm(&mut self, prefix: &str, name: &str, size: usize) -> Norm<'a> {
        Norm { size, values: (self.find)(format!("{prefix}{name}.weight"), &[size]) }
    }

    fn linear(
        &mut self,
        prefix: &str,
        parts: &[(&str, usize)],
        inputs: usize,
        has_bias: bool,
    ) -> Linear<'a> {
        let parts = parts.iter().map(|&(name, outputs)| {
            let weight = (self.find)(format!("{prefix}{name}.weight"), &[outputs, inputs]);
            let bias = has_bias.then(|| (self.find)(format!("{prefix}{name}.bias"), &[outputs]));
            Part { outputs, weight, bias: bias.flatten() }
        });
        Linear { parts: parts.collect(), inputs, has_bias, gated: false }
    }

    fn layer(&mut self, index: usize) -> Layer<Linear<'a>, Norm<'a>> {
        let config = self.config;
        let (hidden, inner) = (config.hidden_size, config.intermediate_size);
        let (q, kv) = (config.q_size(), config.kv_size());
        let layer = format!("model.layers.{index}.");
        let (attention, mlp) = (format!("{layer}self_attn."), format!("{layer}mlp."));
        let qkv = [("q_proj", q), ("k_proj", kv), ("v_proj", kv)];
        let gate_up = [("gate_proj", inner), ("up_proj", inner)];
        Layer {
            attention_norm: self.norm(&layer, "input_layernorm", hidden),
            qkv: self.linear(&attention, &qkv, hidden, config.qkv_bias),
            qk_norm: config.qk_norm.then(|| QkNorm {
                q: self.norm(&attention, "q_norm", config.head_dim),
                k: self.norm(&attention, "k_norm", config.head_dim),
            }),
            window: config.windows[index],
            output: self.linear(&attention, &[("o_proj", hidden)], q, config.output_bias),
            mlp_norm: self.norm(&layer, "post_attention_layernorm", hidden),
            gate_up: Linear { gated: true, ..self.linear(&mlp, &gate_up, hidden, config.mlp_bias) },
            down: self.linear(&mlp, &[("down_proj", hidden)], inner, config.mlp_bias),
        }
    }
}
