//! The KV bytes that attention really fetches on the emulator, under the real scheduler.

use std::sync::Arc;

use rollick_core::{
    Executor, Finish, Hold, Limits, Request, RequestId, SampleError, SampleId, SamplingParams,
    Scheduler, SchedulerConfig, Selected, Sink,
};
use rollick_model::testing::TinyModel;
use rollick_model::{DType, Model};
use serde_json::json;

use crate::executor::CudaExecutor;
use crate::gpu::{self, Target, ThreadOrder};

const PROMPT: usize = 2048;
const NEW_TOKENS: usize = 64;
const SAMPLES: usize = 8;
/// One layer with one KV head of 64, in bf16.
const TOKEN_BYTES: usize = 2 * 64 * 2;

struct Discard;

impl Sink for Discard {
    fn prompt_token(&mut self, _: RequestId, _: Selected) {}
    fn unscore(&mut self, _: RequestId) {}
    fn import(&mut self, _: RequestId, _: Option<Hold>) {}
    fn export(&mut self, _: RequestId, _: Hold) {}
    fn token(&mut self, _: SampleId, _: Selected) -> Option<Finish> {
        None
    }
    fn finish(&mut self, _: SampleId, finish: Result<Finish, SampleError>, _: usize) {
        finish.unwrap();
    }
}

#[test]
fn a_group_of_8_fetches_its_prompt_once_a_step() {
    let (dir, max_model_len) = (tempfile::tempdir().unwrap(), PROMPT + NEW_TOKENS);
    // Four queries for each KV head, as the 8B shape has.
    let sizes = json!({
        "num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 64,
        "max_position_embeddings": max_model_len,
    });
    TinyModel::create(dir.path(), DType::Bf16, 0, sizes);
    let Model { schema, weights } = Model::open(dir.path()).unwrap();
    let gpu = gpu::open(Target::Emulator(ThreadOrder::Forward)).unwrap();
    let config = super::config(SAMPLES, max_model_len);
    let mut executor =
        CudaExecutor::new(gpu, &schema.config, &schema.decoder(&weights), &config).unwrap();
    let mut scheduler = Scheduler::new(SchedulerConfig {
        max_num_seqs: SAMPLES,
        max_num_batched_tokens: config.max_rows,
        max_idle_blocks: 0,
        capacity: executor.capacity(),
    });

    let (n, max_tokens) = (SAMPLES as u32, Some(NEW_TOKENS as u32));
    let params = SamplingParams { n, max_tokens, ..SamplingParams::default() };
    let request = Request::new((0..PROMPT as u32).map(|i| i * i % 211).collect(), params);
    let limits = Limits { vocab_size: 211, max_model_len, eos_token_ids: vec![] };
    let id = RequestId { priority: 0, arrival: 0 };
    scheduler.add(id, &Arc::new(request.validate(&limits, 0).unwrap()));
    while let Some(plan) = scheduler.schedule(&mut Discard) {
        executor.submit(&plan).unwrap();
        scheduler.update(executor.collect().unwrap(), &mut Discard);
    }
    assert_eq!(scheduler.stats().generated_tokens as usize, SAMPLES * NEW_TOKENS);

    let fetched = executor.gpu.traffic().unwrap().fetched;
    let [prefill, decode] =
        ["prefill_attention_64", "decode_attention_64"].map(|name| fetched[name]);
    // The least that decode steps could fetch if each sample read its whole context.
    let apart = (SAMPLES * TOKEN_BYTES * (PROMPT + 1..max_model_len).sum::<usize>()) as u64;
    println!(
        "KV bytes of a group of {SAMPLES}, with a prompt of {PROMPT} and {NEW_TOKENS} new tokens:\n\
         {prefill} in prefill, and {decode} in decode, which is {:.3} of its samples' contexts",
        decode as f64 / apart as f64
    );
    assert!(apart / SAMPLES as u64 <= decode && 3 * (prefill + decode) <= apart);
}
