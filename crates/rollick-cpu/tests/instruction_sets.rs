//! Every instruction set gives the bits that are on record, and so those of every other machine.

use std::sync::Arc;

use rollick_core::{Chunk, Limits, Pick, SamplingParams, SlotInit, StepPlan};
use rollick_cpu::{CpuConfig, Isa, Precision, Speculation, executor};
use rollick_model::testing::{TinyModel, hybrid, mixture};
use rollick_model::{DType, Model};
use serde_json::{Value, json};

/// Runs one prompt in chunks of every tile shape, and folds in a pick after each.
fn digest(model: &Model, isa: Isa, precision: Precision, mut digest: u64) -> u64 {
    let Model { schema, weights } = model;
    let config = CpuConfig {
        isa,
        precision,
        speculation: Speculation::Off,
        threads: Some(2),
        max_num_seqs: 1,
        max_model_len: 256,
        max_rows: 128,
        kv_blocks: None,
        record_routes: false,
    };
    let mut executor = executor(&schema.config, &schema.decoder(weights), &config).unwrap();
    let state_blocks = executor.capacity().state_blocks;
    let limits = Limits { vocab_size: 211, max_model_len: 256, eos_token_ids: vec![] };
    let params = SamplingParams { temperature: 0.8, top_k: 100, top_p: 0.9, ..Default::default() };
    let selection = Arc::new(params.select(&limits, 1).unwrap());
    let mut slot_inits = vec![SlotInit {
        slot: 0,
        selection,
        seed: 1,
        group: 0,
        prompt: [0].into(),
        output: vec![],
    }];
    let mut position = 0;
    for rows in [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 90, 1] {
        let plan = StepPlan {
            slot_inits: std::mem::take(&mut slot_inits),
            chunks: vec![Chunk {
                slot: 0,
                position,
                rows: 0..rows,
                blocks: 0..16,
                state: 16..16 + state_blocks,
                adapter: None,
            }],
            tokens: (position..position + rows).map(|position| Some(position as u32)).collect(),
            blocks: (0..16).rev().chain(16..16 + state_blocks as u32).collect(),
            picks: vec![Pick { row: rows - 1, slot: 0 }],
            steps: 1,
            ..StepPlan::default()
        };
        executor.submit(&plan).unwrap();
        let token = executor.collect().unwrap().picks.remove(0).remove(0).unwrap().token;
        digest = digest.wrapping_mul(1_000_003)
            ^ u64::from(token.id) << 32
            ^ u64::from(token.logprob.to_bits());
        position += rows;
    }
    digest
}

#[track_caller]
fn assert_bits(models: &[(DType, Value)], expected: [u64; 2]) {
    let open = |(dtype, config): &(DType, Value)| {
        let dir = tempfile::tempdir().unwrap();
        TinyModel::create(dir.path(), *dtype, 0, config.clone());
        (Model::open(dir.path()).unwrap(), dir)
    };
    let models: Vec<_> = models.iter().map(open).collect();
    for isa in Isa::all() {
        let bits = [Precision::Exact, Precision::Fast].map(|precision| {
            let fold = |so_far, (model, _): &(Model, _)| digest(model, isa, precision, so_far);
            (precision.numerics(), models.iter().fold(0, fold))
        });
        println!("ran {isa:?}");
        assert_eq!(bits, [("cpu-1", expected[0]), ("cpu-fast-1", expected[1])], "{isa:?}");
    }
}

#[test]
fn every_instruction_set_gives_the_bits_on_record() {
    let models = [
        (DType::Bf16, json!({"attention_bias": true, "head_dim": 64})),
        (DType::Bf16, json!({"num_attention_heads": 2, "head_dim": 128})),
        (DType::F32, json!({"num_attention_heads": 4, "head_dim": 96})),
        (DType::F16, json!({"model_type": "qwen3", "num_attention_heads": 4, "head_dim": 40})),
        (
            DType::F32,
            json!({"model_type": "mistral", "sliding_window": 21, "num_attention_heads": 2}),
        ),
    ];
    assert_bits(&models, [2947355299323527625, 17189249037718635959]);
}

#[test]
fn so_do_experts_states_and_the_other_kinds_of_layer() {
    let models = [
        (DType::Bf16, mixture()),
        (DType::F32, hybrid()),
        (
            DType::F16,
            json!({"model_type": "gemma3_text", "sliding_window": 21, "sliding_window_pattern": 2}),
        ),
        (DType::Bf16, json!({"model_type": "olmoe", "num_experts": 19, "clip_qkv": 1.5})),
        (
            DType::Bf16,
            json!({"model_type": "granite", "residual_multiplier": 0.3, "logits_scaling": 1.7}),
        ),
    ];
    assert_bits(&models, [12968860123272845662, 8708100792899417122]);
}
