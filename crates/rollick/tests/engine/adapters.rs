//! LoRA adapters: what they compute, how long they last, and what is refused.

use std::sync::Arc;

use rollick::{
    Adapter, Device, Engine, EngineConfig, LoraFiles, NamedTensor, PauseMode, Request,
    SamplingParams, SleepLevel,
};
use rollick_model::DType;
use serde_json::json;

use crate::control::{in_mid_request, long};
use crate::replay::models;
use crate::support::{Folder, config, model, on_cuda, probe, size, tokens, up_to};

fn settings() -> EngineConfig {
    EngineConfig { enable_lora: true, max_lora_rank: size(8), max_loras: size(2), ..config() }
}

fn with(adapter: &Adapter, request: Request) -> Request {
    Request { adapter: Some(adapter.clone()), ..request }
}

fn floats(tensor: &NamedTensor) -> Vec<f32> {
    (*tensor.data).as_ref().as_chunks().0.iter().copied().map(f32::from_le_bytes).collect()
}

fn scores(engine: &Engine, adapter: Option<Adapter>) -> Vec<f32> {
    let params = SamplingParams { prompt_logprobs: Some(0), ..up_to(0) };
    let output = engine.generate(Request { adapter, ..Request::new((10..50).collect(), params) });
    output.unwrap().prompt_logprobs.unwrap().iter().map(|token| token.logprob).collect()
}

#[test]
fn an_adapter_computes_what_merging_it_in_f32_does() {
    for folder in models() {
        let folder = folder.sibling(DType::F32, 7);
        let engine = folder.load(&settings());
        let (lora, mut merged) = (folder.lora(0, 7, |_| true), folder.sibling(DType::F32, 7));
        for [a, b] in lora.tensors.as_chunks().0 {
            let name = a.name.replace("base_model.model.", "").replace(".lora_A", "");
            let (inputs, a, b) = (a.shape[1], floats(a), floats(b));
            for (index, weight) in merged.1.tensors.get_mut(&name).unwrap().1.iter_mut().enumerate()
            {
                let term = |rank| b[index / inputs * 7 + rank] * a[rank * inputs + index % inputs];
                *weight += 2.0 * (0..7).map(term).sum::<f32>();
            }
        }
        merged.1.save(merged.0.path());
        let expected = scores(&merged.engine(), None);
        let gap = |got: Vec<f32>| {
            got.iter().zip(&expected).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max)
        };
        let (adapted, base) =
            (gap(scores(&engine, engine.load_adapter("a", lora).ok())), gap(scores(&engine, None)));
        // In `fast` and on a GPU, each side has an error of the size of that arithmetic's own.
        let device = if on_cuda() { Device::Cpu } else { config().device };
        let exact = EngineConfig { device, precision: None, ..config() };
        let rounding = gap(scores(&merged.load(&exact), None));
        assert!(
            adapted < 1e-4 + 3.0 * rounding && base > 0.5,
            "{}: {adapted}, {base}",
            folder.1.config
        );
    }
}

#[test]
fn a_request_keeps_its_adapter_and_shares_kv_only_with_equal_ones() {
    let folder = Folder::random(DType::Bf16, model(json!({})));
    let engine = folder.load(&settings());
    let load = |name, seed| engine.load_adapter(name, folder.lora(seed, 4, |_| true)).unwrap();
    let (pending, new) =
        in_mid_request(&engine, with(&load("policy", 0), long()), || load("policy", 1));
    engine.unload_adapter("policy").unwrap();
    let kept = pending.wait().unwrap().completions.remove(0).tokens;

    let cached = |request| engine.generate(request).unwrap().cached_tokens;
    let same = load("again", 0);
    assert_eq!([with(&new, long()), long(), with(&same, long())].map(cached), [0, 0, 19]);
    engine.reset_prefix_cache().unwrap();
    assert_eq!(kept, tokens(&engine, with(&same, long()))[0]);
    assert_ne!(kept, tokens(&engine, with(&new, long()))[0]);
}

#[test]
fn an_adapter_outlasts_a_deep_sleep_and_an_update_of_the_base() {
    let old = Folder::random(DType::Bf16, model(json!({})));
    let new = old.sibling(DType::Bf16, 1);
    let [engine, fresh] = [&old, &new].map(|folder| folder.load(&settings()));
    let [ours, theirs] =
        [&engine, &fresh].map(|engine| engine.load_adapter("a", old.lora(0, 4, |_| true)).unwrap());
    tokens(&engine, with(&ours, probe()));
    engine.sleep(SleepLevel::Discard, PauseMode::Wait).wait().unwrap();
    engine.update_weights(new.update(&engine, "new")).unwrap().wait().unwrap();
    engine.wake_up().wait().unwrap();
    assert_eq!(tokens(&engine, with(&ours, probe())), tokens(&fresh, with(&theirs, probe())));
    assert_eq!(engine.check(with(&theirs, probe())).unwrap_err().param, "adapter");
}

#[test]
fn a_bad_adapter_is_refused_by_name_and_leaves_the_old_one() {
    let folder = Folder::random(DType::Bf16, json!({}));
    let engine = folder.load(&settings());
    let good = || folder.lora(0, 4, |name| name.ends_with("q_proj"));
    let old = engine.load_adapter("a", good()).unwrap();
    // Rollout files store it. A GPU's model has other sizes.
    assert!(on_cuda() || old.digest() == "db6bf522ec00c6d48b200a3bab7fcc52", "{old:?}");
    type Edit<'a> = &'a dyn Fn(&mut LoraFiles);
    let rename = |lora: &mut LoraFiles, from, to| {
        lora.tensors.iter_mut().for_each(|tensor| tensor.name = tensor.name.replace(from, to));
    };
    let cases: [(&str, Edit); 19] = [
        ("layers.1.self_attn.q_proj.lora_B.weight is missing", &|lora| drop(lora.tensors.pop())),
        ("layers.1.self_attn.q_proj.lora_A.weight is missing, though", &|lora| {
            lora.tensors.truncate(2);
            (lora.config["target_modules"], lora.config["layers_to_transform"]) =
                (json!(["q_proj"]), json!(null));
        }),
        ("layers.1.self_attn.q_proj.lora_A.weight is missing, though", &|lora| {
            lora.tensors.truncate(2);
            (lora.config["target_modules"], lora.config["layers_to_transform"]) =
                (json!(".*q_proj"), json!(null));
        }),
        ("rank_pattern has", &|lora| lora.config["rank_pattern"] = json!({r"\w{150}": 4})),
        ("is there twice", &|lora| lora.tensors.push(lora.tensors[0].clone())),
        ("no LoRA tensors", &|lora| lora.tensors.clear()),
        ("layers.7.self_attn.q_proj.lora_A.weight has no place", &|lora| {
            rename(lora, "layers.1", "layers.7")
        }),
        (
            if on_cuda() {
                "shape [384, 48], but the model's is [128, 48]"
            } else {
                "shape [96, 48], but the model's is [32, 48]"
            },
            &|lora| rename(lora, "q_proj", "k_proj"),
        ),
        ("adapts the embedding", &|lora| rename(lora, "lora_A.weight", "lora_embedding_A")),
        ("is no lora_A or lora_B", &|lora| rename(lora, "lora_A.", "")),
        ("is no whole matrix", &|lora| lora.tensors[0].data = Arc::new([0; 12])),
        ("holds a NaN", &|lora| lora.tensors[0].data = Arc::new([0xff; 4 * 4 * 48])),
        ("rank 9, and --max-lora-rank is 8", &|lora| *lora = folder.lora(0, 9, |_| true)),
        ("gives them rank 8", &|lora| lora.config["r"] = json!(8)),
        ("lora_alpha", &|lora| lora.config["lora_alpha"] = json!("8")),
        ("use_dora is not supported", &|lora| lora.config["use_dora"] = json!(true)),
        ("modules_to_save", &|lora| lora.config["modules_to_save"] = json!(["lm_head"])),
        ("\"pissa\"", &|lora| lora.config["init_lora_weights"] = json!("pissa")),
        ("alpha_pattern has \"(\"", &|lora| lora.config["alpha_pattern"] = json!({"(": 1})),
    ];
    for (cause, edit) in cases {
        let mut lora = good();
        edit(&mut lora);
        let message = engine.load_adapter("a", lora).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
    assert_eq!(engine.adapter("a").unwrap(), old);

    engine.load_adapter("b", good()).unwrap();
    assert!(engine.load_adapter("c", good()).unwrap_err().to_string().contains("--max-loras"));
    engine.load_adapter("b", good()).unwrap();
    let refusal = folder.engine().load_adapter("a", good()).unwrap_err();
    assert!(refusal.to_string().contains("--enable-lora"));
}
