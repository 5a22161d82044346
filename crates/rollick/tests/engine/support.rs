//! Tiny engines.

use std::cell::Cell;
use std::io::Write;
use std::num::NonZeroUsize;
use std::sync::Arc;

use rollick::{
    Completion, Device, DeviceTensor, Engine, EngineConfig, LoraFiles, NamedTensor, Precision,
    Request, SamplingParams, Speculation, Stats, Token, WeightUpdate,
};
use rollick_model::DType;
use rollick_model::testing::{TinyModel, hybrid, mixture};
use serde_json::{Value, json};
use tempfile::TempDir;

thread_local! {
    /// The device that a test took in place of the environment's. Each test has a thread of its own.
    static SUBSTITUTE: Cell<Option<Device>> = const { Cell::new(None) };
}

pub fn device() -> Device {
    SUBSTITUTE.get().unwrap_or_else(|| {
        std::env::var("ROLLICK_TEST_DEVICE").map_or(Device::Cpu, |name| name.parse().unwrap())
    })
}

pub fn use_cpu() {
    if on_cuda() {
        SUBSTITUTE.set(Some(Device::Cpu));
    }
}

pub fn use_gpu() {
    if !on_cuda() {
        use_emulator();
    }
}

pub fn use_emulator() {
    if !matches!(device(), Device::CudaEmulator { .. }) {
        SUBSTITUTE.set(Some(Device::CudaEmulator { reverse: false }));
    }
}

pub fn on_cuda() -> bool {
    matches!(device(), Device::Cuda(_) | Device::CudaEmulator { .. })
}

/// The test's device, precision and speculation, with one thread since tests run side by side.
pub fn config() -> EngineConfig {
    // The environment's settings are meant for its own device.
    let setting = |name| std::env::var(name).ok().filter(|_| SUBSTITUTE.get().is_none());
    let precision = setting("ROLLICK_TEST_PRECISION").map(|name| name.parse().unwrap());
    let speculation =
        setting("ROLLICK_TEST_SPECULATION").map_or(Speculation::Auto, |name| name.parse().unwrap());
    EngineConfig {
        device: device(),
        threads: size(1),
        precision,
        speculation,
        ..Default::default()
    }
}

/// The bound on an error, for the test's precision. `fast` rounds each product's inputs to 16 bits or
/// a few less, where f32 has 24.
pub fn bound(exact: f64, fast: f64) -> f64 {
    if config().precision == Some(Precision::Fast) { fast } else { exact }
}

/// The test's kind of model. A dense one takes `dense` for its config.
pub fn model(dense: Value) -> Value {
    match std::env::var("ROLLICK_TEST_MODEL").as_deref() {
        Err(_) => dense,
        Ok("mixture") => mixture(),
        Ok("hybrid") => hybrid(),
        Ok(other) => panic!("no kind of model is called {other}"),
    }
}

pub struct Folder(pub TempDir, pub TinyModel);

impl Folder {
    pub fn random(dtype: DType, config: Value) -> Self {
        Self::edited(dtype, config, |_| ())
    }

    /// A GPU takes only four head sizes. Any other becomes the nearer of the two common ones.
    pub fn edited(dtype: DType, mut config: Value, edit: impl FnOnce(&mut TinyModel)) -> Self {
        if on_cuda() && !matches!(config["head_dim"].as_u64(), Some(96 | 256)) {
            config["head_dim"] =
                json!(if config["head_dim"].as_u64() > Some(32) { 128 } else { 64 });
        }
        let dir = TempDir::new().unwrap();
        let mut model = TinyModel::create(dir.path(), dtype, 7, config);
        edit(&mut model);
        model.save(dir.path());
        Self(dir, model)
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
            // Three terms of eight bits each, which bf16 holds exactly.
            for (weights, mut rest) in head.chunks_mut(4).zip(logits.iter().copied()) {
                for weight in &mut weights[..3] {
                    *weight = f32::from_bits(rest.to_bits() & 0xffff_0000);
                    rest -= *weight;
                }
            }
        })
    }

    /// The same model with other random weights.
    pub fn sibling(&self, dtype: DType, seed: u64) -> Self {
        let dir = TempDir::new().unwrap();
        let model = TinyModel::create(dir.path(), dtype, seed, self.1.config.clone());
        Self(dir, model)
    }

    /// All its tensors, as an update for `engine`.
    pub fn update(&self, engine: &Engine, version: &str) -> WeightUpdate {
        let tensors = engine.read_weights(self.0.path(), true).unwrap();
        WeightUpdate { tensors, version: Some(version.into()), complete: true }
    }

    /// A random adapter on the matrices whose names are `chosen`, with a scale of 2.
    pub fn lora(&self, seed: u64, rank: usize, chosen: impl Fn(&str) -> bool) -> LoraFiles {
        let (mut rng, mut tensors) = (fastrand::Rng::with_seed(seed), Vec::new());
        for (name, (shape, _)) in &self.1.tensors {
            let module = name.trim_end_matches(".weight");
            let (&[outputs, inputs], true) =
                (&shape[..], chosen(module) && !name.contains("embed"))
            else {
                continue;
            };
            for (side, shape) in [("A", vec![rank, inputs]), ("B", vec![outputs, rank])] {
                let values = (0..shape[0] * shape[1]).map(|_| 0.3 * rng.f32() - 0.15);
                let data = Arc::new(Vec::from_iter(values.flat_map(f32::to_le_bytes)));
                let name = format!("base_model.model.{module}.lora_{side}.weight");
                tensors.push(NamedTensor { name, dtype: DType::F32, shape, data });
            }
        }
        LoraFiles { config: json!({"r": rank, "lora_alpha": 2 * rank}), tensors }
    }

    /// A mixture records its experts, so that comparing completions compares those too.
    pub fn load(&self, config: &EngineConfig) -> Engine {
        let enable_return_routed_experts = self.1.config.get("num_experts").is_some();
        let config = EngineConfig { enable_return_routed_experts, ..config.clone() };
        rollick::load(self.0.path().to_str().unwrap(), &config).unwrap()
    }

    pub fn engine(&self) -> Engine {
        self.load(&config())
    }
}

/// The tensor as the emulator's GPU would hold it, `skipped` bytes into an allocation.
pub fn lend(tensor: &NamedTensor, gpu: i32, skipped: usize) -> DeviceTensor {
    let NamedTensor { name, dtype, shape, data } = tensor.clone();
    let bytes = Arc::new([&vec![0; skipped], (*data).as_ref()].concat());
    let address = bytes[skipped..].as_ptr() as u64;
    // SAFETY: only the emulator reads these, and its memory is the host's.
    unsafe { DeviceTensor::new(name, dtype, shape, gpu, address, bytes) }
}

pub fn size(value: usize) -> Option<NonZeroUsize> {
    NonZeroUsize::new(value)
}

/// The smallest cache that gives `engine`'s model a context of `tokens`.
pub fn cache_for(engine: &Engine, tokens: usize) -> Option<NonZeroUsize> {
    let state = engine.info().state_cache_tokens;
    size(tokens + if state > 0 { 3 * state + 16 } else { 0 })
}

pub fn sample(engine: &Engine, prompt: &[u32], params: SamplingParams) -> Vec<Completion> {
    engine.generate(Request::new(prompt.into(), params)).unwrap().completions
}

/// Two samples of a prompt that ends inside its third block.
pub fn probe() -> Request {
    let params = SamplingParams { n: 2, ignore_eos: true, logprobs: Some(2), ..up_to(5) };
    Request::new((10..50).collect(), params)
}

pub fn tokens(engine: &Engine, request: Request) -> Vec<Vec<Token>> {
    engine.generate(request).unwrap().completions.into_iter().map(|sample| sample.tokens).collect()
}

/// Seeded, with a limit on the length.
pub fn up_to(max_tokens: u32) -> SamplingParams {
    SamplingParams { seed: Some(1), max_tokens: Some(max_tokens), ..Default::default() }
}

/// Says that the test did not run. It writes past the harness, which hides a passing test's output.
pub fn skip(reason: &str) {
    let test = std::thread::current().name().unwrap_or_default().to_owned();
    std::io::stderr().write_all(format!("SKIPPED {test}: {reason}\n").as_bytes()).unwrap();
}

/// The statistics once nothing runs. A launch in flight may outlive the last answer.
pub fn settled(engine: &Engine) -> Stats {
    for _ in 0..10_000 {
        if engine.stats().running == 0 {
            return engine.stats();
        }
        std::thread::sleep(std::time::Duration::from_millis(1));
    }
    panic!("samples still run: {:?}", engine.stats());
}
