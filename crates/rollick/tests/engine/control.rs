//! Updates, pauses and sleeps among requests in progress.

use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use rollick::{
    Completion, Engine, EngineError, FinishReason, Observer, PauseMode, Pending, Request,
    SampleReport, SamplingParams, SleepLevel,
};
use rollick_model::DType;
use serde_json::json;

use crate::support::{Folder, model, probe, sample, settled, tokens, up_to};

const LENGTH: usize = 40;

fn pair() -> (Folder, Folder) {
    let old = Folder::random(DType::Bf16, model(json!({})));
    let new = old.sibling(DType::Bf16, 1);
    (old, new)
}

pub fn long() -> Request {
    Request::new(vec![7; 20], SamplingParams { ignore_eos: true, ..up_to(LENGTH as u32) })
}

/// Holds the engine's thread at the next first token.
struct Gate(Mutex<Option<(mpsc::Sender<()>, mpsc::Receiver<()>)>>);

impl Observer for Gate {
    fn first_token(&self, _: Duration) {
        if let Some((reached, opened)) = self.0.lock().unwrap().take() {
            reached.send(()).unwrap();
            _ = opened.recv();
        }
    }
    fn next_token(&self, _: Duration) {}
    fn finish(&self, _: &SampleReport) {}
}

/// Submits `long()`, and has the engine hear what `act` says just after its first token.
fn in_mid_sample<T>(engine: &Engine, act: impl FnOnce() -> T) -> (Pending, T) {
    in_mid_request(engine, long(), act)
}

pub fn in_mid_request<T>(
    engine: &Engine,
    request: Request,
    act: impl FnOnce() -> T,
) -> (Pending, T) {
    let ((reached, reach), (_open, opened)) = (mpsc::channel(), mpsc::channel());
    engine.observe(Arc::new(Gate(Mutex::new(Some((reached, opened)))))).unwrap();
    let pending = engine.submit(request).unwrap();
    reach.recv().unwrap();
    (pending, act())
}

fn only_sample(pending: Pending) -> Completion {
    pending.wait().unwrap().completions.remove(0)
}

fn spans(sample: &Completion) -> Vec<(&str, usize, usize)> {
    sample.weight_versions.iter().map(|span| (&*span.version, span.start, span.end)).collect()
}

#[test]
fn without_a_pause_earlier_requests_get_the_old_weights_and_later_ones_the_new() {
    let (old, new) = pair();
    let engine = old.engine();
    let (before, (update, after)) = in_mid_sample(&engine, || {
        (engine.update_weights(new.update(&engine, "new")).unwrap(), engine.submit(long()).unwrap())
    });
    for (pending, folder, version) in [(before, &old, "default"), (after, &new, "new")] {
        let sample = only_sample(pending);
        assert_eq!(sample.tokens, tokens(&folder.engine(), long())[0]);
        assert_eq!(spans(&sample), [(version, 0, LENGTH)]);
    }
    update.wait().unwrap();
}

#[test]
fn a_request_between_two_calls_runs_after_the_first_and_before_the_second() {
    let (old, new) = pair();
    let engine = old.engine();
    let update = |folder: &Folder, name| engine.update_weights(folder.update(&engine, name));
    let (_first, (_updates, between, pause)) = in_mid_sample(&engine, || {
        let (one, after_one) = (update(&new, "one"), engine.submit(long()).unwrap());
        let (two, after_two) = (update(&old, "two"), engine.submit(long()).unwrap());
        ([one, two], [after_one, after_two], engine.pause(PauseMode::Wait, true))
    });
    pause.wait().unwrap();
    for (pending, version) in between.into_iter().zip(["one", "two"]) {
        let output = pending.wait_timeout(Duration::ZERO).expect("it has ended").unwrap();
        assert_eq!(spans(&output.completions[0]), [(version, 0, LENGTH)]);
    }
}

#[test]
fn an_update_that_is_withdrawn_changes_nothing_and_lets_go_of_its_tensors() {
    let (old, new) = pair();
    let engine = old.engine();
    let update = new.update(&engine, "new");
    let data = Arc::downgrade(&update.tensors[0].data);
    let (pending, ()) = in_mid_sample(&engine, || drop(engine.update_weights(update).unwrap()));
    assert!(data.upgrade().is_none());
    only_sample(pending);
    assert_eq!(tokens(&engine, probe()), tokens(&old.engine(), probe()));
}

#[test]
fn a_pause_aborts_or_awaits_requests_and_refuses_new_ones() {
    let engine = pair().0.engine();
    for (mode, reason) in
        [(PauseMode::Abort, FinishReason::Abort), (PauseMode::Wait, FinishReason::Length)]
    {
        let (pending, pause) = in_mid_sample(&engine, || engine.pause(mode, true));
        pause.wait().unwrap();
        let output = pending.wait_timeout(Duration::ZERO).expect("it has ended").unwrap();
        assert_eq!(output.completions[0].finish_reason, reason);
        assert_eq!(engine.generate(probe()).unwrap_err(), EngineError::Paused);
        engine.resume().wait().unwrap();
        assert_eq!(engine.generate(probe()).unwrap().cached_tokens, 0);
    }
}

#[test]
fn a_resume_calls_off_a_pause_that_still_waits() {
    let engine = pair().0.engine();
    let (pending, (pause, resume)) =
        in_mid_sample(&engine, || (engine.pause(PauseMode::Wait, true), engine.resume()));
    assert_eq!((pause.wait(), resume.wait()), (Err(EngineError::CalledOff), Ok(())));
    assert_eq!(only_sample(pending).tokens.len(), LENGTH);
}

#[test]
fn a_sleep_that_keeps_requests_does_not_wait_for_them_behind_other_calls() {
    let engine = pair().0.engine();
    let sleep = |mode| engine.sleep(SleepLevel::Offload, mode);
    let (pending, calls) = in_mid_sample(&engine, || {
        [sleep(PauseMode::Wait), engine.wake_up(), sleep(PauseMode::Keep)]
    });
    calls.into_iter().for_each(|call| call.wait().unwrap());
    assert!(engine.status().sleeping && pending.wait_timeout(Duration::ZERO).is_none());
}

#[test]
fn a_kept_sample_goes_on_with_the_new_weights_and_its_old_kv_stays_its_own() {
    let (old, new) = pair();
    let fresh = new.engine();
    for clear_cache in [true, false] {
        let engine = old.engine();
        let (pending, pause) =
            in_mid_sample(&engine, || engine.pause(PauseMode::Keep, clear_cache));
        pause.wait().unwrap();
        let (queued, aborted) = (engine.submit(probe()).unwrap(), engine.submit(probe()).unwrap());
        aborted.abort();
        assert_eq!(only_sample(aborted).finish_reason, FinishReason::Abort);
        engine.update_weights(new.update(&engine, "new")).unwrap().wait().unwrap();
        engine.resume().wait().unwrap();
        assert_eq!(only_sample(queued).tokens, tokens(&fresh, probe())[0]);

        let kept = only_sample(pending);
        let cut = kept.weight_versions[0].end;
        assert_eq!(spans(&kept), [("default", 0, cut), ("new", cut, LENGTH)]);
        assert_eq!(kept.tokens[..cut], tokens(&old.engine(), long())[0][..cut]);
        if let Some(routed) = &kept.routed_experts {
            // Each token keeps the experts that gave it, though its KV may have been computed again.
            let before = only_sample(old.engine().submit(long()).unwrap()).routed_experts.unwrap();
            let [rows, layers, top_k] = routed.shape();
            let old_ids = (20 + cut - 1) * layers * top_k;
            assert_eq!((rows, &routed.ids[..old_ids]), (20 + LENGTH - 1, &before.ids[..old_ids]));
        }
        let whole = [long().token_ids, kept.token_ids()].concat();
        let params = SamplingParams { max_tokens: Some((LENGTH - cut) as u32), ..long().params };
        let rest = sample(&fresh, &whole[..20 + cut], params).remove(0);
        assert_eq!(kept.tokens[cut..] == rest.tokens, clear_cache);

        // The old prompt is cached anew, so a stale block after it would now be found.
        tokens(&engine, long());
        let next_turn = || Request::new(whole.clone(), up_to(3));
        assert_eq!(tokens(&engine, next_turn()), tokens(&fresh, next_turn()));
    }
}

#[test]
fn a_reset_of_the_prefix_cache_leaves_running_samples_as_they_were() {
    let folder = pair().0;
    let engine = folder.engine();
    let (pending, ()) = in_mid_sample(&engine, || engine.reset_prefix_cache().unwrap());
    assert_eq!(only_sample(pending).tokens, tokens(&folder.engine(), long())[0]);
}

#[test]
fn a_sleep_frees_the_cache_and_waking_restores_the_same_bits() {
    let (old, new) = pair();
    let engine = old.engine();
    let (pending, sleep) =
        in_mid_sample(&engine, || engine.sleep(SleepLevel::Offload, PauseMode::Keep));
    sleep.wait().unwrap();
    assert_eq!((engine.stats().kv_blocks_touched, engine.status().sleeping), (0, true));
    engine.wake_up().wait().unwrap();
    assert_eq!(only_sample(pending), only_sample(old.engine().submit(long()).unwrap()));

    for _ in 0..2 {
        engine.sleep(SleepLevel::Offload, PauseMode::Wait).wait().unwrap();
    }
    assert_eq!(engine.generate(probe()).unwrap_err(), EngineError::Asleep);
    engine.update_weights(new.update(&engine, "new")).unwrap().wait().unwrap();
    for _ in 0..2 {
        engine.wake_up().wait().unwrap();
    }
    assert_eq!(tokens(&engine, probe()), tokens(&new.engine(), probe()));
    assert_eq!(settled(&engine).kv_blocks_held, 0);
}

#[test]
fn after_a_deep_sleep_nothing_is_served_until_every_tensor_is_back() {
    let (old, new) = pair();
    let (engine, fresh) = (old.engine(), new.engine());
    engine.sleep(SleepLevel::Discard, PauseMode::Abort).wait().unwrap();
    engine.wake_up().wait().unwrap();
    let mut most = new.update(&engine, "new");
    most.complete = false;
    let last = rollick::WeightUpdate { tensors: vec![most.tensors.pop().unwrap()], ..most.clone() };
    engine.update_weights(most).unwrap().wait().unwrap();
    let lacking = EngineError::NoWeights(last.tensors[0].name.clone());
    assert_eq!(engine.generate(probe()).unwrap_err(), lacking);
    engine.update_weights(last).unwrap().wait().unwrap();
    assert_eq!(tokens(&engine, probe()), tokens(&fresh, probe()));
    assert_eq!(engine.status().fingerprint, fresh.status().fingerprint);
}
