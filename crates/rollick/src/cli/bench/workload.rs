//! The benchmark's workloads, and the least time that each can take.

use crate::{Request, SamplingParams};
use rollick_core::Ceilings;
use rollick_model::{ExpertsSpec, Linear, Model, ModelConfig};

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Workload {
    /// 8 prompts of 256 tokens, 8 samples each, 64 new tokens
    Grpo,
    /// 64 prompts of 32 tokens, 8 to 256 new tokens
    Ragged,
    /// 2 prompts of 128 tokens, 8 samples each, 1,024 new tokens
    Long,
    /// One prompt of 16 tokens, 128 new tokens
    Single,
    /// One prompt of 1,024 tokens, 1 new token; counts prompt tokens
    Prefill,
    /// 8 math and code problems, one sample at a time, to their end or 512 tokens
    Tail,
    /// 32 prompts of 256 tokens, 8 samples each, 512 new tokens; for a GPU
    GrpoLarge,
    /// One prompt of 8,192 tokens, 256 new tokens; for a GPU
    SingleLong,
}

/// One request's sizes.
#[derive(Clone, Copy)]
pub struct Shape {
    pub prompt: usize,
    pub n: usize,
    pub new: usize,
}

/// What a step must compute and read.
pub struct Costs {
    pub config: ModelConfig,
    /// Of the weights that every step reads, and of all the routed experts.
    weight_bytes: usize,
    expert_bytes: usize,
    /// Of one position in one layer. On a CPU it is left out, since arithmetic binds long before it.
    kv_bytes: usize,
}

impl Costs {
    pub fn new(model: Model, gpu: bool) -> Self {
        let config = model.schema.config.clone();
        if gpu {
            return Self::in_bf16(config);
        }
        let decoder = model.schema.decoder(&model.weights);
        let expert_bytes = decoder.routed_products().map(Linear::stored_bytes).sum();
        let all_bytes: usize = decoder.products().map(Linear::stored_bytes).sum();
        Self { config, weight_bytes: all_bytes - expert_bytes, expert_bytes, kv_bytes: 0 }
    }

    /// As a GPU keeps weights and KV, whatever their type in the files.
    fn in_bf16(config: ModelConfig) -> Self {
        let experts = |count: fn(&ExpertsSpec) -> usize| -> usize {
            let widths = config.routed_layers().map(|spec| count(&spec) * 3 * spec.expert.width);
            config.hidden_size * widths.sum::<usize>()
        };
        // A token's parameters include the experts that it picks.
        let unrouted = config.layer_parameters() - experts(|spec| spec.top_k);
        let weight_bytes = 2 * (unrouted + config.vocab_size * config.hidden_size);
        let (expert_bytes, kv_bytes) = (2 * experts(|spec| spec.count), 4 * config.kv_size());
        Self { config, weight_bytes, expert_bytes, kv_bytes }
    }

    /// The weights that a step of `rows` reads. It counts the experts that so many rows use on
    /// average if each picks evenly, which for one row is exact.
    fn weights_read(&self, rows: usize) -> usize {
        let picked = self
            .config
            .routed_layers()
            .next()
            .map_or(0.0, |spec| spec.top_k as f64 / spec.count as f64);
        let used = 1.0 - (1.0 - picked).powf(rows as f64);
        self.weight_bytes + (used * self.expert_bytes as f64) as usize
    }
}

impl Workload {
    pub const USUAL: [Self; 4] = [Self::Grpo, Self::Ragged, Self::Single, Self::Prefill];

    pub fn shapes(self) -> Vec<Shape> {
        let shape = |prompt, n, new| Shape { prompt, n, new };
        match self {
            Self::Grpo => vec![shape(256, 8, 64); 8],
            Self::Ragged => [8, 16, 16, 32, 32, 64, 64, 256].map(|new| shape(32, 1, new)).repeat(8),
            Self::Long => vec![shape(128, 8, 1024); 2],
            // Its sizes come out of the run. The limit takes a typical one.
            Self::Tail => vec![shape(128, 1, 256)],
            Self::GrpoLarge => vec![shape(256, 8, 512); 32],
            Self::Single => vec![shape(16, 1, 128)],
            Self::SingleLong => vec![shape(8192, 1, 256)],
            Self::Prefill => vec![shape(1024, 1, 1)],
        }
    }

    pub fn counted_tokens(self) -> usize {
        let count =
            |shape: &Shape| if self == Self::Prefill { shape.prompt } else { shape.n * shape.new };
        self.shapes().iter().map(count).sum()
    }

    /// The time of an ideal schedule: one step prefills each prompt once, and each later step
    /// decodes all live rows. A step takes the longer of its arithmetic and its reads.
    pub fn least_seconds(self, costs: &Costs, ceilings: Ceilings) -> f64 {
        let Costs { config, kv_bytes, .. } = costs;
        // Summed over the layers.
        let visible = |positions: usize| -> usize {
            config
                .attention_layers()
                .map(|spec| spec.window.unwrap_or(usize::MAX).min(positions))
                .sum()
        };
        // A state is read by the key, written, and read by the query.
        let states = config.delta_net_layers().map(|net| 3 * net.key_dim * net.value_size());
        let fixed = config.layer_parameters() + states.sum::<usize>();
        let row = |position: usize| fixed + 2 * config.q_size() * visible(position + 1);
        let head = config.vocab_size * config.hidden_size;
        let shapes = self.shapes();
        let step = |step: usize| {
            let (mut multiply_adds, mut bytes, mut rows) = (0, 0, 0);
            for &Shape { prompt, n, .. } in shapes.iter().filter(|shape| step < shape.new) {
                multiply_adds += match step {
                    0 => (0..prompt).map(row).sum::<usize>() + head,
                    _ => n * (row(prompt + step - 1) + head),
                };
                rows += if step == 0 { prompt } else { n };
                // The samples of a prompt read its KV once between them.
                bytes += kv_bytes * (visible(prompt + step) + (n - 1) * visible(step));
            }
            bytes += costs.weights_read(rows);
            (2.0 * multiply_adds as f64 / ceilings.flops).max(bytes as f64 / ceilings.bandwidth)
        };
        (0..shapes.iter().map(|shape| shape.new).max().unwrap_or(0)).map(step).sum()
    }
}

impl Shape {
    /// A fresh random prompt, which no cache holds.
    pub fn request(self, vocab_size: usize) -> Request {
        let end = vocab_size.min(20_000) as u32;
        let token_ids = (0..self.prompt).map(|_| fastrand::u32(end / 20..end)).collect();
        let params = SamplingParams {
            n: self.n as u32,
            max_tokens: Some(self.new as u32),
            top_p: 0.95,
            ignore_eos: true,
            logprobs: Some(0),
            ..SamplingParams::default()
        };
        Request::new(token_ids, params)
    }
}

#[cfg(test)]
mod tests {
    use rollick_model::DType;
    use rollick_model::testing::{TinyModel, mixture};
    use serde_json::json;

    use super::*;

    #[test]
    fn the_limits_of_a_135m_model_are_those_worked_out_by_hand() {
        let dir = tempfile::tempdir().unwrap();
        let config = r#"{"model_type": "llama", "vocab_size": 49152, "hidden_size": 576,
            "intermediate_size": 1536, "num_hidden_layers": 30, "num_attention_heads": 9,
            "num_key_value_heads": 3}"#;
        std::fs::write(dir.path().join("config.json"), config).unwrap();
        let costs = Costs {
            config: ModelConfig::load(dir.path()).unwrap(),
            weight_bytes: 269_000_000,
            expert_bytes: 0,
            kv_bytes: 0,
        };
        let ceilings = Ceilings { flops: 170e9, bandwidth: 26e9 };
        let limit = |workload: Workload| {
            (workload.counted_tokens() as f64 / workload.least_seconds(&costs, ceilings)).round()
        };
        // A prompt token is 212.3 MFLOP of products and 35.4 of attention; a lone step is 10.3 ms.
        assert_eq!(
            [Workload::Prefill, Workload::Single, Workload::Grpo].map(limit),
            [686.0, 96.0, 430.0]
        );
    }

    #[test]
    fn a_step_of_a_mixture_reads_only_the_experts_that_it_uses() {
        // A GPU rounds f32 weights to bf16.
        for (dtype, gpu) in [(DType::Bf16, false), (DType::Bf16, true), (DType::F32, true)] {
            let dir = tempfile::tempdir().unwrap();
            TinyModel::create(dir.path(), dtype, 0, mixture());
            let costs = Costs::new(Model::open(dir.path()).unwrap(), gpu);
            let one_token = 2 * (costs.config.layer_parameters() + 211 * 48);
            let idle_experts = 2 * (2 * (7 - 3) * 3 * 20 * 48);
            assert!(costs.weights_read(1).abs_diff(one_token) <= 1);
            assert!(costs.weights_read(1000).abs_diff(one_token + idle_experts) <= 1);
        }
    }

    #[test]
    fn a_group_reads_its_prompt_once_a_step() {
        let dir = tempfile::tempdir().unwrap();
        TinyModel::create(dir.path(), DType::Bf16, 0, json!({"num_hidden_layers": 1}));
        let config = ModelConfig::load(dir.path()).unwrap();
        let costs = Costs { config, weight_bytes: 0, expert_bytes: 0, kv_bytes: 1 };
        let ceilings = Ceilings { flops: f64::INFINITY, bandwidth: 1.0 };
        let (prompts, samples) = (8 * 64 * 256, 64 * (0..64).sum::<usize>());
        assert_eq!(Workload::Grpo.least_seconds(&costs, ceilings), (prompts + samples) as f64);
    }
}
