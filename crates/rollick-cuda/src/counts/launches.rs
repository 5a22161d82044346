//! A step's launches and their blocks, at the shapes of real models.

use std::collections::BTreeMap;
use std::sync::Arc;

use rollick_core::{BLOCK_SIZE, Chunk, Executor, Limits, Pick, SamplingParams, SlotInit, StepPlan};
use rollick_model::{ModelConfig, testing};
use serde_json::{Value, json};

use super::dry_run::{DryRun, MULTIPROCESSORS};
use crate::CudaConfig;
use crate::executor::CudaExecutor;
use crate::gpu::Launch;

const MAX_MODEL_LEN: usize = 16_384;

fn llama_8b() -> Value {
    json!({
        "model_type": "llama", "num_hidden_layers": 32, "hidden_size": 4096,
        "intermediate_size": 14_336, "num_attention_heads": 32, "num_key_value_heads": 8,
        "vocab_size": 128_256, "max_position_embeddings": MAX_MODEL_LEN,
    })
}

fn qwen3_30b_a3b() -> Value {
    json!({
        "model_type": "qwen3_moe", "num_hidden_layers": 48, "hidden_size": 2048,
        "intermediate_size": 6144, "moe_intermediate_size": 768, "num_experts": 128,
        "num_experts_per_tok": 8, "num_attention_heads": 32, "num_key_value_heads": 4,
        "head_dim": 128, "vocab_size": 151_936, "max_position_embeddings": MAX_MODEL_LEN,
    })
}

/// One step, in which each of `samples` has `rows` that end a context of its own.
fn plan(samples: usize, rows: usize, context: usize, vocab_size: usize) -> StepPlan {
    let limits = Limits { vocab_size, max_model_len: MAX_MODEL_LEN, eos_token_ids: vec![] };
    let selection = Arc::new(SamplingParams::default().select(&limits, context).unwrap());
    let blocks = context.div_ceil(BLOCK_SIZE);
    let chunk = |slot: usize| Chunk {
        slot,
        position: context - rows,
        rows: slot * rows..(slot + 1) * rows,
        blocks: slot * blocks..(slot + 1) * blocks,
        state: 0..0,
        adapter: None,
    };
    let init = |slot| {
        let (selection, prompt) = (selection.clone(), [0].into());
        SlotInit { slot, selection, seed: 0, group: 0, prompt, output: vec![] }
    };
    StepPlan {
        slot_inits: (0..samples).map(init).collect(),
        chunks: (0..samples).map(chunk).collect(),
        tokens: vec![Some(0); samples * rows],
        blocks: (0..(samples * blocks) as u32).collect(),
        picks: (0..samples).map(|slot| Pick { row: (slot + 1) * rows - 1, slot }).collect(),
        steps: 1,
        ..StepPlan::default()
    }
}

/// Prints and returns the step's launches. A graph's grid for attention is an upper bound, and an
/// eager step's has only blocks with work.
fn launches(shape: Value, [samples, rows, context]: [usize; 3], graphs: bool) -> Vec<Launch> {
    let dir = tempfile::tempdir().unwrap();
    std::fs::write(dir.path().join("config.json"), shape.to_string()).unwrap();
    let model = ModelConfig::load(dir.path()).unwrap();
    let gpu = DryRun::new();
    let (launches, config) =
        (gpu.launches.clone(), CudaConfig { graphs, ..super::config(256, MAX_MODEL_LEN) });
    let mut executor =
        CudaExecutor::new(Box::new(gpu), &model, &testing::shapes(&model), &config).unwrap();
    executor.submit(&plan(samples, rows, context, model.vocab_size)).unwrap();
    let mut launches = launches.take();
    launches.retain(|launch| launch.kernel != "init_slots");

    let mut counts = BTreeMap::new();
    for launch in &launches {
        *counts.entry((launch.kernel, blocks(launch))).or_insert(0) += 1;
    }
    let mut table = format!(
        "{}, {samples} x {rows} rows at a context of {context}, {}: {} launches\n",
        model.family(),
        if graphs && rows == 1 { "as a graph" } else { "eager" },
        launches.len()
    );
    for ((kernel, blocks), count) in counts {
        let idle = MULTIPROCESSORS.saturating_sub(blocks);
        table +=
            &format!("{count:6} of {kernel:22} {blocks:6} blocks, {idle:3} multiprocessors idle\n");
    }
    println!("{table}");
    launches
}

fn blocks(launch: &Launch) -> usize {
    launch.grid.iter().product::<u32>() as usize
}

/// The fewest blocks in a launch of the kernels whose names start so.
fn fewest_blocks(launches: &[Launch], kernel: &str) -> usize {
    launches.iter().filter(|launch| launch.kernel.starts_with(kernel)).map(blocks).min().unwrap()
}

#[test]
fn a_short_decode_step_of_the_8b_shape_has_at_most_200_launches() {
    for samples in [1, 64, 256] {
        let launches = launches(llama_8b(), [samples, 1, 100], true);
        assert!((2 * 32..=200).contains(&launches.len()));
        assert!(fewest_blocks(&launches, "matmul") >= 128);
        assert!(fewest_blocks(&launches, "select") >= 63);
    }
}

#[test]
fn one_sample_at_8192_tokens_gives_attention_at_least_128_blocks() {
    let eager = fewest_blocks(&launches(llama_8b(), [1, 1, 8192], false), "decode_attention");
    let graphed = fewest_blocks(&launches(llama_8b(), [1, 1, 8192], true), "decode_attention");
    assert!(128 <= eager && eager <= graphed);
}

#[test]
fn a_prefill_fills_the_device() {
    let launches = launches(llama_8b(), [1, 1024, 1024], true);
    assert!(fewest_blocks(&launches, "prefill_attention") >= MULTIPROCESSORS);
    assert!(fewest_blocks(&launches, "matmul") >= MULTIPROCESSORS);
}

#[test]
fn a_mixtures_launches_do_not_grow_with_its_experts() {
    for samples in [1, 256] {
        assert!(launches(qwen3_30b_a3b(), [samples, 1, 100], true).len() <= 9 * 48 + 8);
    }
}
