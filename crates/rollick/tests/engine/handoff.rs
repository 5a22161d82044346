//! A prompt's KV goes from one engine to another, and no bit changes.

use std::sync::Arc;

use futures_executor::block_on;
use rollick::{Engine, EngineConfig, EngineError, PauseMode, Pending, Request, SleepLevel};
use rollick_engine::{Handoff, HeldKv, KvError, KvImport, KvPart};
use rollick_model::DType;
use serde_json::json;

use crate::support::{Folder, cache_for, config, model, probe, settled, tokens};

fn tiny() -> Folder {
    Folder::random(DType::Bf16, model(json!({})))
}

fn export(engine: &Engine, request: Request) -> Arc<HeldKv> {
    engine.submit_with(request, Handoff::new(true)).unwrap().wait().unwrap().kv.unwrap()
}

fn import(engine: &Engine, request: Request) -> (Pending, Option<KvImport>) {
    let mut handoff = Handoff::new(false);
    let wanted = handoff.import();
    (engine.submit_with(request, handoff).unwrap(), block_on(wanted))
}

/// Small enough that a layer takes several parts.
const PART_BYTES: usize = 10_000;

fn read(kv: &HeldKv, start: usize) -> Result<Vec<Vec<u8>>, KvError> {
    let read = |part: KvPart| {
        let mut bytes = vec![0xee; part.bytes];
        kv.read(&part, &mut bytes).map(|()| bytes)
    };
    kv.parts(start, PART_BYTES).map(read).collect()
}

fn copy(from: &HeldKv, mut to: KvImport, alter: impl Fn(&mut [Vec<u8>])) {
    let mut all = read(from, to.start()).unwrap();
    alter(&mut all);
    for (part, bytes) in to.held().parts(to.start(), PART_BYTES).zip(all) {
        to.write(&part, &bytes).unwrap();
    }
    to.commit();
}

fn first_sample(pending: Pending) -> Vec<rollick::Token> {
    pending.wait().unwrap().completions.remove(0).tokens
}

#[test]
fn a_decoder_gives_one_engines_bits_and_computes_only_the_last_prompt_token() {
    let folder = tiny();
    let (prefiller, decoder, whole) = (folder.engine(), folder.engine(), folder.engine());
    // Each is a prefix of the next, so the later ones import only what the decoder's cache lacks.
    for (len, first_block) in [(2, 0), (15, 0), (16, 0), (17, 0), (18, 1), (100, 1)] {
        let request = || Request { token_ids: (0..len).collect(), ..probe() };
        let salt = (len < 17).then(|| len.to_string());
        let request = || Request { cache_salt: salt.clone(), ..request() };
        let (kv, before) = (export(&prefiller, request()), settled(&decoder).computed_tokens);
        let (pending, wanted) = import(&decoder, request());
        assert_eq!(wanted.as_ref().unwrap().start(), first_block);
        copy(&kv, wanted.unwrap(), |_| ());
        assert_eq!(
            pending.wait().unwrap().completions,
            whole.generate(request()).unwrap().completions
        );
        assert_eq!(settled(&decoder).computed_tokens - before, 2 * 5);
        let (again, wanted) = import(&decoder, request());
        assert!(wanted.is_none() && again.wait().is_ok());
    }
}

#[test]
fn altered_kv_changes_the_logprobs() {
    let folder = tiny();
    let (prefiller, decoder) = (folder.engine(), folder.engine());
    let (pending, wanted) = import(&decoder, probe());
    // The sign of the first key, in either type.
    copy(&export(&prefiller, probe()), wanted.unwrap(), |parts| parts[0][3] ^= 0x80);
    assert_ne!(first_sample(pending), tokens(&prefiller, probe())[0]);
}

#[test]
fn an_export_holds_nothing_of_what_its_blocks_held_before_or_gained_later() {
    // Heads that leave padding in their tiles.
    let mut config = model(json!({}));
    config["head_dim"] = json!(24);
    let folder = Folder::random(DType::Bf16, config);
    let (clean, used) = (folder.engine(), folder.engine());
    tokens(&used, Request { token_ids: vec![9; 90], ..probe() });
    used.reset_prefix_cache().unwrap();
    let mut other_samples = probe();
    other_samples.params.seed = Some(77);
    let (first, second) = (export(&clean, probe()), export(&used, other_samples));
    assert!(read(&first, 0).unwrap() == read(&second, 0).unwrap());
}

#[test]
fn a_request_whose_import_is_dropped_computes_its_prompt_and_one_that_fails_says_why() {
    let folder = tiny();
    let engine = folder.engine();
    let (pending, wanted) = import(&engine, probe());
    wanted.unwrap().fail("no route".into());
    assert_eq!(pending.wait().unwrap_err(), EngineError::Transfer("no route".into()));

    let (pending, wanted) = import(&engine, probe());
    // Others run meanwhile.
    tokens(&engine, Request { token_ids: vec![1], ..probe() });
    drop(wanted);
    assert_eq!(first_sample(pending), tokens(&folder.engine(), probe())[0]);
    assert_eq!(settled(&engine).kv_blocks_held, 0);
}

#[test]
fn an_abort_an_update_a_sleep_and_the_engines_end_each_take_the_blocks_back() {
    let folder = tiny();
    let engine = folder.engine();
    let (pending, wanted) = import(&engine, probe());
    pending.abort();
    block_on(wanted.as_ref().unwrap().revoked());
    assert!(first_sample(pending).is_empty());
    assert_eq!(engine.stats().kv_blocks_held, 0);

    let kv = export(&engine, probe());
    assert_eq!(settled(&engine).kv_blocks_held, 3 + engine.info().state_cache_tokens / 16);
    engine.update_weights(folder.update(&engine, "again")).unwrap().wait().unwrap();
    assert!(matches!(read(&kv, 0), Err(KvError::Revoked)));
    assert_eq!(engine.stats().kv_blocks_held, 0);

    let kv = export(&engine, probe());
    engine.sleep(SleepLevel::Offload, PauseMode::Wait).wait().unwrap();
    assert!(kv.is_revoked());
    engine.wake_up().wait().unwrap();
    let kv = export(&engine, probe());
    read(&kv, 0).unwrap();
    drop(engine);
    assert!(kv.is_revoked());
}

#[test]
fn an_update_does_not_wait_for_the_exports_that_it_will_drop() {
    let folder = tiny();
    let config = EngineConfig { kv_cache_tokens: cache_for(&folder.engine(), 64), ..config() };
    let engine = folder.load(&config);
    let kv = export(&engine, probe());
    let crowded_out = engine.submit(Request { token_ids: vec![9; 40], ..probe() }).unwrap();
    engine.update_weights(folder.update(&engine, "next")).unwrap().wait().unwrap();
    assert!(kv.is_revoked());
    assert_eq!(&*crowded_out.wait().unwrap().completions[0].weight_versions[0].version, "default");
}
