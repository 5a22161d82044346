//! Each op against the plain forward pass, in a model where the later ops add nothing.

use rollick::{EngineConfig, Request, SamplingParams};
use rollick_model::DType;
use serde_json::{Value, json};

use crate::plain;
use crate::support::{Folder, bound, config, on_cuda, size, up_to};

/// Compares every logprob after each of 100 tokens, taken many and few at a time. Tensors whose
/// names hold one of `silenced` are zero.
#[track_caller]
fn check(mut model: Value, silenced: &[&str]) {
    model["num_hidden_layers"] = json!(1);
    let folder = Folder::edited(DType::F32, model, |model| {
        for (name, (_, values)) in &mut model.tensors {
            let kept =
                if silenced.iter().any(|part| name.contains(part)) { 0 } else { 0xffff_0000 };
            // Cut to bf16, so that every back end has the same weights.
            values.iter_mut().for_each(|value| *value = f32::from_bits(value.to_bits() & kept));
        }
    });
    let mut rng = fastrand::Rng::with_seed(0);
    let prompt: Vec<u32> = (0..100).map(|_| rng.u32(..211)).collect();
    let expected = plain::logits(&folder.1, &prompt);
    for rows in [100, 13, 1] {
        let engine = folder.load(&EngineConfig { max_num_batched_tokens: size(rows), ..config() });
        let params = SamplingParams { prompt_logprobs: Some(211), ..up_to(0) };
        let scored =
            engine.generate(Request::new(prompt.clone(), params)).unwrap().prompt_logprobs.unwrap();
        let mut errors = Vec::new();
        for (token, logits) in scored.iter().zip(&expected) {
            let expected = plain::log_softmax(logits);
            errors.extend(
                token
                    .top
                    .iter()
                    .map(|top| (f64::from(top.logprob) - expected[top.id as usize]).abs()),
            );
        }
        assert_eq!(errors.len(), 99 * 211);
        let mean = errors.iter().sum::<f64>() / errors.len() as f64;
        let worst = errors.into_iter().fold(0.0, f64::max);
        // Logits are a few units in size, and a GPU rounds each product's input by up to 2^-8.
        let bound = if on_cuda() { 1e-2 } else { bound(1e-5, 1e-3) };
        assert!(
            mean < bound && worst < 10.0 * bound,
            "{rows} rows: mean {mean:e}, worst {worst:e}"
        );
    }
}

#[test]
fn embedding_norm_and_head() {
    check(json!({"hidden_size": 200}), &["o_proj", "down_proj"]);
    check(json!({"hidden_size": 50, "tie_word_embeddings": true}), &["o_proj", "down_proj"]);
}

#[test]
fn the_gated_mlp_with_biases() {
    check(json!({"intermediate_size": 300, "mlp_bias": true}), &["o_proj"]);
}

#[test]
fn products_that_are_long_enough_to_be_sliced() {
    check(json!({"hidden_size": 520, "intermediate_size": 600}), &[]);
}

#[test]
fn values_are_stored_and_averaged_causally() {
    check(json!({"attention_bias": true}), &["q_proj", "down_proj"]);
}

#[test]
fn rotated_attention_for_each_head_size_and_grouping() {
    for (heads, kv_heads, head_dim) in [(2, 2, 16), (6, 2, 40), (17, 1, 6), (3, 1, 96), (2, 1, 256)]
    {
        let sizes = json!({"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": head_dim});
        check(sizes, &["down_proj"]);
    }
}

#[test]
fn head_norms() {
    for head_dim in [16, 40, 96] {
        check(json!({"model_type": "qwen3", "head_dim": head_dim}), &["down_proj"]);
    }
}

#[test]
fn a_sliding_window() {
    for window in [1, 21, 64] {
        check(json!({"model_type": "mistral", "sliding_window": window}), &["down_proj"]);
    }
}
