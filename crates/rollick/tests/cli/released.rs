//! A program written against the Rust API of the first release, commit c4cd22a, where it passes too.
//! It must go on compiling as it is: a `match` has no `_` arm where that release needed none.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use clap::Parser;
use futures_executor::block_on;
use rollick::{
    AbortHandle, ChatOptions, Completion, Control, DType, Delta, Device, Engine, EngineConfig,
    EngineError, EngineInfo, Event, Finish, FinishReason, Limits, LoadError, Logprob, LogprobsMode,
    ModelError, NamedTensor, Observer, PauseMode, Pending, Request, RequestError, RequestOutput,
    SampleReport, SamplingParams, SleepLevel, Stats, Status, StopReason, Streaming, TextError,
    Token, Tokenizer, ToolFormat, WeightError, WeightSpan, WeightUpdate, derive_seed, random_seed,
};
use serde_json::{Map, Value, json};

const MODEL: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/released/models/llama");
const ROLLOUTS: &str = include_str!("../../../../tests/released/rollouts/sampling.jsonl");
const PATIENCE: Duration = Duration::from_secs(300);

fn config() -> EngineConfig {
    #[allow(clippy::needless_update, reason = "it names every released field")]
    EngineConfig {
        device: Device::CpuPortable,
        threads: NonZeroUsize::new(1),
        max_num_seqs: NonZeroUsize::new(4),
        max_num_batched_tokens: NonZeroUsize::new(32),
        max_model_len: NonZeroUsize::new(128),
        kv_cache_tokens: NonZeroUsize::new(1024),
        gpu_memory_utilization: None::<f64>,
        decode_steps: None::<NonZeroUsize>,
        no_graphs: false,
        idle_cache_tokens: Some(512_usize),
        weight_version: Some(String::from("first")),
        ..Default::default()
    }
}

fn engine() -> Engine {
    rollick::load(MODEL, &config()).unwrap()
}

fn line() -> Value {
    serde_json::from_str(ROLLOUTS.lines().next().unwrap()).unwrap()
}

fn field<T: serde::de::DeserializeOwned>(key: &str) -> T {
    serde_json::from_value(line()[key].take()).unwrap()
}

/// The request of [`line`].
fn request() -> Request {
    #[allow(clippy::needless_update, reason = "it names every released field")]
    let params = SamplingParams {
        n: 1_u32,
        seed: Some(field::<u64>("seed")),
        max_tokens: Some(6_u32),
        min_tokens: 2_u32,
        temperature: 0.7_f32,
        top_k: 40_u32,
        top_p: 0.9_f32,
        min_p: 0.02_f32,
        repetition_penalty: 1.3_f32,
        presence_penalty: 0.5_f32,
        frequency_penalty: -0.25_f32,
        stop: Vec::<String>::new(),
        stop_token_ids: Vec::<u32>::new(),
        ignore_eos: false,
        logit_bias: BTreeMap::from([(97_u32, 2.5_f32), (257, 4.0)]),
        allowed_token_ids: None::<Vec<u32>>,
        logprobs: Some(2_u32),
        prompt_logprobs: None::<u32>,
        logprobs_mode: LogprobsMode::Processed,
        return_sampling_mask: true,
        skip_special_tokens: true,
        include_stop_str_in_output: false,
        ..Default::default()
    };
    #[allow(clippy::needless_update, reason = "it names every released field")]
    Request {
        token_ids: field("prompt_token_ids"),
        params,
        priority: -1_i64,
        cache_salt: Some(String::from("salt")),
        ..Default::default()
    }
}

/// Checks that these are the tokens of [`line`].
fn assert_released(tokens: &[Token]) {
    let (ids, logprobs): (Vec<u32>, Vec<f32>) = (field("token_ids"), field("logprobs"));
    let (tops, masks): (Vec<Vec<Value>>, Vec<Vec<u32>>) =
        (field("top_logprobs"), field("sampling_mask"));
    assert_eq!(tokens.len(), ids.len());
    for (i, token) in tokens.iter().enumerate() {
        let Token { id, logprob, rank, top, mask } = token.clone();
        assert_eq!((id, logprob, &mask), (ids[i], logprobs[i], &masks[i]));
        let Logprob { id: best, logprob: highest } = top[0];
        assert_eq!((json!(best), rank == 1_u32), (tops[i][0]["id"].clone(), highest == logprob));
    }
}

#[derive(Default)]
struct Tally(Mutex<Vec<(Option<FinishReason>, usize, usize)>>);

impl Observer for Tally {
    fn first_token(&self, _wait: Duration) {}
    fn next_token(&self, _gap: Duration) {}
    fn finish(&self, report: &SampleReport) {
        let _: Duration = report.queue + report.prefill + report.decode;
        let seen = (report.finish_reason, report.prompt_tokens, report.generated_tokens);
        self.0.lock().unwrap().push(seen);
    }
}

#[test]
fn it_samples_the_released_bits() {
    let (engine, tally) = (engine(), Arc::new(Tally::default()));
    engine.observe(tally.clone()).unwrap();
    let EngineInfo { model, initial_fingerprint, numerics, limits, .. } = engine.info().clone();
    assert_eq!([model, initial_fingerprint], [MODEL.into(), field::<String>("fingerprint")]);
    assert_eq!((&*numerics, engine.info().device.starts_with("CPU")), ("cpu-1", true));
    assert_eq!((engine.info().max_num_seqs, engine.info().kv_cache_tokens), (4, 1024));
    let Limits { vocab_size, max_model_len, eos_token_ids } = limits;
    assert_eq!((vocab_size, max_model_len, eos_token_ids), (270, 128, vec![257, 258]));

    let output: RequestOutput = engine.generate(request()).unwrap();
    let RequestOutput { prompt_token_ids, prompt_logprobs, completions, cached_tokens, .. } =
        &output;
    assert_eq!(*prompt_token_ids, Arc::<[u32]>::from(request().token_ids));
    assert_eq!((prompt_logprobs, *cached_tokens), (&None::<Vec<Token>>, 0_usize));
    let completion: &Completion = &completions[0];
    assert_released(&completion.tokens);
    assert_eq!(completion.seed, field::<u64>("seed"));
    assert_eq!(completion.token_ids(), field::<Vec<u32>>("token_ids"));
    assert_eq!(completion.logprobs(), field::<Vec<f32>>("logprobs"));
    assert_eq!(output.text(completion).unwrap(), field::<Option<String>>("text"));
    let Finish { reason, stop_reason } = completion.finish();
    assert_eq!((reason, &stop_reason), (completion.finish_reason, &completion.stop_reason));
    assert_eq!((reason.as_str(), stop_reason), (&*field::<String>("finish_reason"), None));
    let (prompt, end) = (prompt_token_ids.len(), completion.tokens.len());
    assert_eq!(completion.weight_versions, [WeightSpan { version: "first".into(), start: 0, end }]);

    engine.pause(PauseMode::Wait, true).wait().unwrap();
    assert_eq!(*tally.0.lock().unwrap(), [(Some(reason), prompt, end)]);
    let stats: Stats = engine.stats();
    let _: [usize; 2] = [stats.kv_blocks_held, stats.kv_blocks_touched];
    let _: [u64; 3] = [stats.eager_steps, stats.computed_tokens, stats.prefix_cache_queries];
    assert_eq!([stats.running, stats.waiting], [0, 0]);
    assert_eq!([stats.prompt_tokens, stats.generated_tokens], [prompt as u64, end as u64]);
    assert_eq!([stats.graph_steps, stats.preemptions, stats.prefix_cache_hits], [0; 3]);
    assert_eq!([stats.external_cache_queries, stats.external_cache_hits], [0; 2]);
}

#[test]
fn it_waits_streams_and_aborts() {
    let engine = engine();
    let submit = || -> Pending { engine.submit(request()).unwrap() };
    let waited = submit().wait_timeout(PATIENCE).unwrap();
    for output in [submit().wait(), waited, block_on(submit().output())] {
        assert_released(&output.unwrap().completions[0].tokens);
    }

    let mut stream: Streaming = engine.stream(request()).unwrap();
    let (mut all, mut joined, mut last) = (Vec::new(), String::new(), None);
    let done = loop {
        match block_on(stream.next()).unwrap() {
            Event::Delta(Delta { index, seed, tokens, text, finish, weight_versions, .. }) => {
                all.extend(tokens);
                joined.extend(text);
                last = finish.map(|_| (index, seed, weight_versions.len()));
            }
            Event::Done(output) => break output,
        }
    };
    assert_released(&all);
    assert_eq!((joined, last), (field("text"), Some((0, done.completions[0].seed, 1))));

    engine.pause(PauseMode::Keep, false).wait().unwrap();
    let (first, second) = (submit(), submit());
    let handles: [AbortHandle; 2] = [second.abort_handle(), stream.abort_handle()];
    first.abort();
    handles.iter().for_each(AbortHandle::abort);
    for pending in [first, second] {
        assert_eq!(pending.wait().unwrap().completions[0].finish(), FinishReason::Abort.into());
    }
}

#[test]
fn it_updates_pauses_and_sleeps() {
    let engine = engine();
    let update = |tensors, complete| -> Result<(), EngineError> {
        #[allow(clippy::needless_update, reason = "it names every released field")]
        let update =
            WeightUpdate { tensors, version: Some("next".into()), complete, ..Default::default() };
        let control: Control = engine.update_weights(update)?;
        block_on(control.done())
    };
    let norm = |name: &str| NamedTensor {
        name: name.into(),
        dtype: DType::F32,
        shape: vec![32],
        data: Arc::new(1f32.to_le_bytes().repeat(32)),
    };
    update(vec![norm("model.norm.weight")], false).unwrap();
    let Status { weight_version, fingerprint, paused, sleeping, .. } = engine.status();
    assert_eq!((&*weight_version, paused, sleeping), ("next", false, false));
    assert_ne!(fingerprint, field::<String>("fingerprint"));
    let Err(EngineError::Weights(WeightError { name, problem, .. })) =
        update(vec![norm("nothing")], false)
    else {
        panic!("an unknown tensor was taken")
    };
    assert_eq!((&*name, problem.is_empty()), ("nothing", false));

    let refusal = || engine.generate(request()).unwrap_err();
    engine.pause("abort".parse().unwrap(), true).wait().unwrap();
    assert_eq!(refusal(), EngineError::Paused);
    engine.resume().wait_timeout(PATIENCE).unwrap().unwrap();
    engine.sleep(SleepLevel::try_from(2).unwrap(), PauseMode::Wait).wait().unwrap();
    assert_eq!(refusal(), EngineError::Asleep);
    engine.wake_up().wait().unwrap();
    assert!(matches!(refusal(), EngineError::NoWeights(name) if name.ends_with("weight")));

    let tensors: Vec<NamedTensor> = engine.read_weights(Path::new(MODEL), true).unwrap();
    update(tensors.clone(), true).unwrap();
    engine.reset_prefix_cache().unwrap();
    for engine in [&engine, &rollick::load_with_weights(MODEL, tensors, &config()).unwrap()] {
        assert!(engine.is_alive());
        assert_released(&engine.generate(request()).unwrap().completions[0].tokens);
    }
}

#[test]
fn it_reads_and_writes_text() {
    let engine = engine();
    let tokenizer: &Arc<Tokenizer> = engine.tokenizer().unwrap();
    assert_eq!(tokenizer.encode("é", true).unwrap(), [256, 195, 169]);
    assert_eq!(tokenizer.encode_prompt("<s>a").unwrap(), [256, 97]);
    assert_eq!(tokenizer.decode(&[256, 263, 169], true).unwrap(), "café");
    assert_eq!(tokenizer.token_bytes(261).unwrap(), b" the");
    assert_eq!(tokenizer.token_name(261).unwrap(), "Ġthe");
    assert_eq!([tokenizer.eos_token_id(), tokenizer.special_token_id("<s>")], [257, 256].map(Some));
    assert_eq!(tokenizer.tool_format(), Some(ToolFormat::Hermes));

    #[allow(clippy::needless_update, reason = "it names every released field")]
    let options = ChatOptions {
        add_generation_prompt: true,
        tools: Some(vec![json!({"name": "add"})]),
        kwargs: Map::from_iter([("terse".into(), json!(true))]),
        ..Default::default()
    };
    let text = r#"<s>{"name": "add"}[user]Hi<|end|>[assistant]In short:"#;
    let array = [json!({"role": "user", "content": "Hi"})];
    let (vector, shared) = (array.to_vec(), Arc::<[Value]>::from(array.clone()));
    let ids = tokenizer.encode(text, false).unwrap();
    assert_eq!(tokenizer.render_chat(&array, &options).unwrap(), text);
    assert_eq!(tokenizer.render_chat(&shared, &options).unwrap(), text);
    assert_eq!(tokenizer.encode_chat(&vector, &options).unwrap(), ids);
    assert_eq!(tokenizer.encode_chat(&vector[..], &options).unwrap(), ids);
    assert!(matches!(tokenizer.encode_chat(&[], &options), Err(TextError::NoMessages)));

    let dir: PathBuf = rollick::model_dir(MODEL).unwrap();
    let alone = Tokenizer::load(&dir).unwrap().unwrap().for_context(1);
    let long = alone.encode(&"a".repeat(2 << 20), false);
    assert!(matches!(long, Err(TextError::TooLong { bytes, most }) if bytes == 2 * most));
}

#[test]
fn it_matches_errors_and_plain_values() {
    let params = SamplingParams { top_p: 2.0, ..Default::default() };
    let RequestError { param, problem } =
        engine().check(Request::new(vec![1], params)).unwrap_err();
    assert_eq!((param, problem.is_empty()), ("top_p", false));
    let load = |model| rollick::load(model, &EngineConfig::default()).err().unwrap();
    assert!(
        matches!(load("/no/model"), LoadError::NotFound { model, problem: _ } if model == "/no/model")
    );
    let empty = tempfile::tempdir().unwrap();
    let LoadError::Model(ModelError { path, .. }) = load(empty.path().to_str().unwrap()) else {
        panic!("an empty folder is a bad model")
    };
    assert!(path.starts_with(empty.path()));

    let level = |level| match level {
        SleepLevel::Offload => 1,
        SleepLevel::Discard => 2,
    };
    assert_eq!([1, 2].map(|number| level(number.try_into().unwrap())), [1, 2]);
    let mode = |mode| match mode {
        PauseMode::Abort => "abort",
        PauseMode::Wait => "wait",
        PauseMode::Keep => "keep",
    };
    assert_eq!(["wait", "keep"].map(|name| mode(name.parse().unwrap())), ["wait", "keep"]);
    let size = |dtype| match dtype {
        DType::F32 => 4,
        DType::Bf16 | DType::F16 => 2,
    };
    assert_eq!((DType::Bf16.size(), DType::Bf16.name()), (size(DType::Bf16), "bf16"));
    let stop = |json| match serde_json::from_value(json).unwrap() {
        StopReason::Token(id) => id.to_string(),
        StopReason::Text(text) => text,
    };
    assert_eq!([json!(7), json!("a")].map(stop), ["7", "a"]);

    let stored: SamplingParams = field("params");
    assert_eq!(stored, SamplingParams { n: 2, seed: None, ..request().params });
    assert!(stored.has_mask());
    assert_eq!(derive_seed(u64::MAX, 1), field::<u64>("seed"));
    assert!(random_seed() < 1 << 53);
}

#[test]
fn its_own_command_line_takes_the_engines_flags() {
    #[derive(Parser)]
    struct Arguments {
        #[command(flatten)]
        engine: EngineConfig,
    }
    let Arguments { engine } = Arguments::parse_from(["program", "--device", "cuda:1"]);
    assert_eq!(engine.device, Device::Cuda(1));
    let devices = ["auto", "cpu", "cpu:avx2"].map(|name| name.parse::<Device>());
    assert_eq!(devices, [Device::Auto, Device::Cpu, Device::CpuAvx2].map(Ok));
}
