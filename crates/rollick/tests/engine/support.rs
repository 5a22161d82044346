//! Tiny engines.

use std::num::NonZeroUsize;

use rollick::{Completion, Engine, EngineConfig, Request, SamplingParams};
use rollick_model::DType;
use rollick_model::testing::TinyModel;
use serde_json::{Value, json};
use tempfile::TempDir;

pub struct Folder(pub TempDir);

impl Folder {
    pub fn random(dtype: DType, config: Value) -> Self {
        Self::edited(dtype, config, |_| ())
    }

    pub fn edited(dtype: DType, config: Value, edit: impl FnOnce(&mut TinyModel)) -> Self {
        let dir = TempDir::new().unwrap();
        let mut model = TinyModel::create(dir.path(), dtype, 7, config);
        edit(&mut model);
        model.save(dir.path());
        Self(dir)
    }

    /// A model that gives exactly these logits after any context. Its EOS ids are `eos`.
    pub fn fixed(logits: &[f32], eos: &[u32]) -> Self {
        let config = json!({
            "vocab_size": logits.len(), "hidden_size": 4, "intermediate_size": 4, "rms_norm_eps": 0,
            "num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1,
            "max_position_embeddings": 64, "eos_token_id": eos,
        });
        Self::edited(DType::F32, config, |model| {
            for (name, (_, values)) in &mut model.tensors {
                values.fill(if name.contains("norm") || name.contains("embed") {
                    1.0
                } else {
                    0.0
                });
            }
            let head = &mut model.tensors.get_mut("lm_head.weight").unwrap().1;
            head.iter_mut().step_by(4).zip(logits).for_each(|(weight, &logit)| *weight = logit);
        })
    }

    pub fn load(&self, config: &EngineConfig) -> Engine {
        rollick::load(self.0.path().to_str().unwrap(), config).unwrap()
    }

    pub fn engine(&self) -> Engine {
        self.load(&EngineConfig { threads: size(1), ..Default::default() })
    }
}

pub fn size(value: usize) -> Option<NonZeroUsize> {
    NonZeroUsize::new(value)
}

pub fn sample(engine: &Engine, prompt: &[u32], params: SamplingParams) -> Vec<Completion> {
    engine.generate(Request::new(prompt.into(), params)).unwrap().completions
}

/// Seeded, with a limit on the length.
pub fn up_to(max_tokens: u32) -> SamplingParams {
    SamplingParams { seed: Some(1), max_tokens: Some(max_tokens), ..Default::default() }
}
