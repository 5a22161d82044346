//! The device's digests and packing against the host's, and what crosses between the two.

use std::sync::Arc;

use bytemuck::cast_slice;
use half::{bf16, f16};
use rollick_model::DType::{Bf16, F16, F32};
use rollick_model::testing::{TinyModel, hybrid, mixture};
use rollick_model::{
    DType, DeviceTensor, Digests, Form, Model, ModelExecutor, NamedTensor, Tensor,
};
use serde_json::{Value, json};

use super::*;
use crate::executor::CudaExecutor;
use crate::gpu::{self, DevicePtr, Target, ThreadOrder};

/// The GPU if `ROLLICK_TEST_DEVICE` is `cuda`, and otherwise the emulator in both orders.
fn gpus() -> impl Iterator<Item = Box<dyn Gpu>> {
    let targets = match std::env::var("ROLLICK_TEST_DEVICE").as_deref() {
        Ok("cuda") => vec![Target::Device(0)],
        _ => [ThreadOrder::Forward, ThreadOrder::Reverse].map(Target::Emulator).into(),
    };
    targets.into_iter().map(|target| gpu::open(target).unwrap())
}

fn emulator() -> Box<dyn Gpu> {
    gpu::open(Target::Emulator(ThreadOrder::Forward)).unwrap()
}

/// The bytes end where their allocation does, after `skipped` others.
fn upload(gpu: &mut dyn Gpu, bytes: &[u8], skipped: usize) -> DevicePtr {
    let start = gpu.alloc(skipped + bytes.len()).unwrap() + skipped as u64;
    gpu.upload(start, bytes).unwrap();
    start
}

fn row(dtype: DType, address: DevicePtr, bytes: usize) -> DeviceValues {
    DeviceValues { dtype, rows: 1, columns: bytes / dtype.size(), address }
}

#[test]
fn digests_are_the_hosts_at_every_length_and_alignment() {
    let mut rng = fastrand::Rng::with_seed(1);
    // Finite in every type.
    let bytes: Vec<u8> = (0..200_000).map(|_| rng.u8(..) & !0x10).collect();
    let around = |size: usize| (size - 66..size + 68).step_by(2);
    // Every short form, the first scrambles, and the ends of a block's rounds.
    let sizes =
        (2..400).step_by(2).chain([1024, 2048, 65 << 10, 129 << 10].into_iter().flat_map(around));
    let cases: Vec<_> = sizes.flat_map(|size| [0, 2, 4].map(|start| start..start + size)).collect();
    let dtype = |case: &std::ops::Range<usize>| match case.start {
        4 if case.len().is_multiple_of(4) => F32,
        2 => F16,
        _ => Bf16,
    };
    for mut gpu in gpus() {
        let base = upload(&mut *gpu, &bytes, 0);
        let tensors =
            cases.iter().map(|case| row(dtype(case), base + case.start as u64, case.len()));
        let found = digest::digests(&mut *gpu, &Vec::from_iter(tensors)).unwrap();
        for (case, found) in cases.iter().zip(found) {
            assert_eq!(found, Digest::of(dtype(case), &bytes[case.clone()]), "{case:?}");
        }
    }
}

#[test]
fn one_value_that_is_not_finite_is_found_anywhere() {
    let encode = |dtype, x: f32| match dtype {
        F32 => x.to_le_bytes().to_vec(),
        Bf16 => bf16::from_f32(x).to_le_bytes().into(),
        F16 => f16::from_f32(x).to_le_bytes().into(),
    };
    for mut gpu in gpus() {
        for (dtype, largest) in [(F32, f32::MAX), (Bf16, bf16::MAX.into()), (F16, f16::MAX.into())]
        {
            for count in [1, 7, 240 / dtype.size(), 1200 / dtype.size() + 1] {
                // The last has no bad value.
                let tensor = |place: usize| {
                    let bad = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY][place % 3];
                    (0..count)
                        .flat_map(move |i| encode(dtype, if i == place { bad } else { -largest }))
                };
                let (bytes, size) =
                    (Vec::from_iter((0..=count).flat_map(tensor)), count * dtype.size());
                let base = upload(&mut *gpu, &bytes, 0);
                let tensors =
                    (0..=count).map(|place| row(dtype, base + (place * size) as u64, size));
                let found = digest::digests(&mut *gpu, &Vec::from_iter(tensors)).unwrap();
                assert_eq!(
                    found,
                    Vec::from_iter(bytes.chunks(size).map(|own| Digest::of(dtype, own)))
                );
            }
        }
    }
}

/// Every finite value of 16 bits, or a wide choice of those of 32.
fn every_value(dtype: DType) -> Vec<u8> {
    let mut rng = fastrand::Rng::with_seed(2);
    let ends = |high: u16| [0, 1, 0x8000, 0xffff, rng.u16(..), rng.u16(..)].map(|low| [low, high]);
    let all: Vec<u16> = match dtype {
        F32 => (0..=u16::MAX).flat_map(ends).flatten().collect(),
        _ => (0..=u16::MAX).collect(),
    };
    let values = cast_slice(&all).chunks(dtype.size());
    values.filter(|value| dtype.all_finite(value)).flatten().copied().collect()
}

#[test]
fn every_value_takes_each_form_as_on_the_host() {
    for (mut gpu, dtype) in [F32, Bf16, F16].into_iter().flat_map(|dtype| gpus().zip([dtype])) {
        let bytes = every_value(dtype);
        let stored = row(dtype, upload(&mut *gpu, &bytes, 0), bytes.len());
        let target = gpu.alloc(4 * stored.columns).unwrap();
        let tensor = Tensor { dtype, rows: 1, columns: stored.columns, bytes: &bytes };
        for form in [Form::Plain, Form::OnePlus, Form::NegativeExp] {
            pack::vector(&mut *gpu, target, &DeviceVector { stored: Some(stored), form }).unwrap();
            let got = gpu.read(target, 4 * stored.columns).unwrap();
            for (index, &got) in got.as_chunks().0.iter().enumerate() {
                let (got, expected) = (u32::from_le_bytes(got), form.value(&tensor, index));
                assert_eq!(got, expected.to_bits(), "{form:?} of {:e}", tensor.get(index));
            }
        }
    }
}

/// A model and its tensors.
fn random(config: &Value, dtype: DType, seed: u64) -> (Model, Vec<NamedTensor>) {
    let dir = tempfile::tempdir().unwrap();
    TinyModel::create(dir.path(), dtype, seed, config.clone());
    let model = Model::open(dir.path()).unwrap();
    let tensors = Model::read_update(&model.schema.config, dir.path(), true).unwrap();
    (model, tensors)
}

/// Between them they have every kind of part, bias and vector, and rows of several blocks.
fn configs() -> [Value; 4] {
    let dense = json!({
        "attention_bias": true, "mlp_bias": true, "hidden_size": 49, "intermediate_size": 1061,
        "num_hidden_layers": 1,
    });
    let mut grouped = hybrid();
    grouped["model_type"] = "qwen3_next".into();
    [dense, mixture(), hybrid(), grouped]
}

/// The weights of a model on a GPU, and the steps that an engine takes to update them.
struct Bench {
    gpu: Box<dyn Gpu>,
    model: Model,
    weights: Weights,
}

impl Bench {
    fn new(mut gpu: Box<dyn Gpu>, config: &Value) -> Self {
        let (model, _) = random(config, Bf16, 0);
        let decoder = model.schema.decoder(&model.weights);
        let mut weights = Weights::zeros(&decoder, 1);
        weights.reserve(&mut *gpu, false).unwrap();
        weights.write(&mut *gpu, &decoder).unwrap();
        Self { gpu, model, weights }
    }

    /// Each is aligned to its elements, and most to no more.
    fn on_device(&mut self, tensors: &[NamedTensor]) -> Vec<DeviceTensor> {
        let lend = |(index, tensor): (usize, &NamedTensor)| {
            let NamedTensor { name, dtype, shape, data } = tensor.clone();
            let address = upload(&mut *self.gpu, (*data).as_ref(), index % 4 * dtype.size());
            // SAFETY: the memory lives as long as the GPU, or until a sleep after its last use.
            unsafe {
                DeviceTensor::new(name, dtype, shape, self.gpu.intake().0, address, Arc::new(()))
            }
        };
        tensors.iter().enumerate().map(lend).collect()
    }

    fn update(
        &mut self,
        on_host: &[NamedTensor],
        on_device: Vec<DeviceTensor>,
    ) -> Result<Digests, ExecutorError> {
        let schema = &self.model.schema;
        let update = schema.check_update(on_host.into(), on_device, false)?;
        let mut updater = Updater { gpu: &mut *self.gpu, weights: &mut self.weights };
        let tensors = update.on_device();
        let digests = if tensors.is_empty() { Vec::new() } else { updater.digest(&tensors)? };
        let digests = schema.check_digests(&update, digests)?;
        updater.reserve(!update.whole)?;
        updater.weights.write(updater.gpu, &schema.decoder(&update))?;
        updater.write(&schema.decoder_on_device(&update))?;
        Ok(digests)
    }

    fn sleep(&mut self, keep: bool) {
        self.weights.offload(&mut *self.gpu, keep).unwrap();
        self.gpu.free_all().unwrap();
    }

    fn packed(&mut self) -> Vec<u8> {
        self.gpu.read(self.weights.start().unwrap(), self.weights.bytes()).unwrap()
    }

    /// The bytes to and from the host so far, and those in use.
    fn counts(&mut self) -> (u64, usize) {
        self.gpu.start_download(0, 0).and_then(|()| self.gpu.finish_download()).unwrap();
        let (traffic, memory) = (self.gpu.traffic().unwrap(), self.gpu.memory().unwrap());
        (traffic.uploaded + traffic.downloaded, memory.total - memory.free)
    }
}

#[test]
fn whole_partial_and_mixed_updates_pack_the_hosts_bytes() {
    for config in configs() {
        for gpu in gpus() {
            let (mut bench, mut reference) =
                (Bench::new(gpu, &config), Bench::new(emulator(), &config));
            let mut rng = fastrand::Rng::with_seed(3);
            for (seed, dtype) in (1..).zip([F32, Bf16, F16].repeat(2)) {
                let (_, mut tensors) = random(&config, dtype, seed);
                rng.shuffle(&mut tensors);
                // The first three are whole. Then a third is left out, and a third is on the host.
                let third = if seed <= 3 { 0 } else { tensors.len() / 3 };
                let (on_host, on_device) = tensors[third..].split_at(third);
                let on_device = bench.on_device(on_device);
                let digests = bench.update(on_host, on_device).unwrap();
                assert_eq!(digests, reference.update(&tensors[third..], Vec::new()).unwrap());
                assert!(bench.packed() == reference.packed(), "{config}, seed {seed}");
            }
        }
    }
}

#[test]
fn every_value_of_a_matrix_rounds_as_on_the_host() {
    for dtype in [F32, Bf16, F16] {
        let mut bytes = every_value(dtype);
        let rows = bytes.len().div_ceil(48 * dtype.size());
        bytes.resize(rows * 48 * dtype.size(), 0);
        let (name, shape) = ("lm_head.weight".into(), vec![rows, 48]);
        let head = [NamedTensor { name, dtype, shape, data: Arc::new(bytes) }];
        let config = json!({"vocab_size": rows, "num_hidden_layers": 1});
        let mut bench = Bench::new(gpus().next().unwrap(), &config);
        let mut reference = Bench::new(emulator(), &config);
        let on_device = bench.on_device(&head);
        bench.update(&[], on_device).unwrap();
        reference.update(&head, Vec::new()).unwrap();
        assert!(bench.packed() == reference.packed(), "{dtype:?}");
    }
}

#[test]
fn fused_experts_pack_as_separate_ones() {
    let (next, separate) = random(&mixture(), F16, 1);
    let mut fused = separate.clone();
    fused.retain(|tensor| !tensor.name.contains(".experts."));
    for experts in [0, 2].map(|layer| format!("model.layers.{layer}.mlp.experts")) {
        for (name, kinds, shape) in [
            ("gate_up_proj", &["gate_proj", "up_proj"][..], [7, 40, 48]),
            ("down_proj", &["down_proj"], [7, 48, 20]),
        ] {
            let mut bytes = Vec::new();
            for (id, kind) in (0..7).flat_map(|id| kinds.iter().map(move |kind| (id, kind))) {
                let name = format!("{experts}.{id}.{kind}.weight");
                let part = separate.iter().find(|tensor| tensor.name == name).unwrap();
                bytes.extend_from_slice((*part.data).as_ref());
            }
            let (name, data) = (format!("{experts}.{name}"), Arc::new(bytes));
            fused.push(NamedTensor { name, dtype: F16, shape: shape.into(), data });
        }
    }
    let mut reference = Bench::new(emulator(), &mixture());
    reference.update(&separate, Vec::new()).unwrap();
    for gpu in gpus() {
        let mut bench = Bench::new(gpu, &mixture());
        let on_device = bench.on_device(&fused);
        assert_eq!(bench.update(&[], on_device).unwrap(), next.weights.digests);
        assert!(bench.packed() == reference.packed());
    }
}

#[test]
fn no_weight_byte_passes_through_the_host_awake_or_asleep() {
    for config in configs() {
        let (_, tensors) = random(&config, Bf16, 1);
        let mut reference = Bench::new(emulator(), &config);
        let (before, _) = reference.counts();
        reference.update(&tensors, Vec::new()).unwrap();
        let given: usize = tensors.iter().map(|tensor| (*tensor.data).as_ref().len()).sum();
        assert!(reference.counts().0 - before >= given as u64);

        for sleep_keeps in [None, Some(true), Some(false)] {
            let mut bench = Bench::new(emulator(), &config);
            sleep_keeps.into_iter().for_each(|keep| bench.sleep(keep));
            let on_device = bench.on_device(&tensors);
            let (crossed, used) = bench.counts();
            bench.update(&[], on_device).unwrap();
            // The hash's secret, and for each tensor its address and size one way, its digest the other.
            let crossed = crossed + 192 + 48 * tensors.len() as u64;
            let used = used + sleep_keeps.map_or(0, |_| bench.weights.bytes());
            assert_eq!(bench.counts(), (crossed, used));
            assert!(bench.packed() == reference.packed());
        }
    }
}

#[test]
fn an_update_needs_only_the_stated_memory_and_changes_nothing_without_it() {
    let (_, tensors) = random(&json!({}), F32, 1);
    for asleep in [false, true] {
        let mut bench = Bench::new(emulator(), &json!({}));
        let before = bench.packed();
        let mut needed = 192 + 48 * tensors.len();
        if asleep {
            bench.sleep(true);
            needed = bench.weights.bytes();
        }
        let on_device = bench.on_device(&tensors);
        let last_byte = bench.gpu.alloc(1).unwrap();
        let others = bench.gpu.memory().unwrap().free - (needed - 1);
        bench.gpu.alloc(others).unwrap();
        let refusal = bench.update(&[], on_device.clone()).unwrap_err().to_string();
        assert!(refusal.contains("too little GPU memory"), "{refusal}");
        bench.gpu.free(last_byte).unwrap();
        bench.weights.reserve(&mut *bench.gpu, true).unwrap();
        assert!(bench.packed() == before);
        if !asleep {
            bench.update(&[], on_device).unwrap();
        }
    }
}

#[test]
fn a_wake_that_fails_keeps_the_weights_that_an_update_left_on_the_device() {
    let config = json!({"head_dim": 64});
    let mut bench = Bench::new(emulator(), &config);
    let (_, tensors) = random(&config, F32, 1);
    bench.update(&tensors, Vec::new()).unwrap();
    // Emulators share the host's memory, so the other can read these.
    let on_device = bench.on_device(&tensors);
    let expected = bench.packed();

    let Model { schema, weights } = &bench.model;
    let sizes = crate::counts::config(1, 64);
    let mut executor =
        CudaExecutor::new(emulator(), &schema.config, &schema.decoder(weights), &sizes).unwrap();
    executor.sleep(false).unwrap();
    let update = schema.check_update(Vec::new(), on_device, true).unwrap();
    let mut device = executor.device_weights().unwrap();
    device.reserve(false).unwrap();
    device.write(&schema.decoder_on_device(&update)).unwrap();
    drop(device);

    let free = executor.gpu.memory().unwrap().free;
    executor.gpu.alloc(free).unwrap();
    assert!(executor.wake().is_err());
    // That freed all of the emulator's memory, this test's too.
    executor.wake().unwrap();
    let start = executor.weights.start().unwrap();
    assert!(executor.gpu.read(start, expected.len()).unwrap() == expected);
}
