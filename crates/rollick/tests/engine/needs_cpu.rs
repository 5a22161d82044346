//! Drafts from the low-bit copy, which a GPU lacks, and what the CPU refuses.

use fastrand::Rng;
use rollick::{Speculation, WeightUpdate};
use rollick_model::DType;
use rollick_model::testing::hybrid;
use serde_json::json;

use crate::replay::{bits, models, random_request};
use crate::speculation::{accepted, engine, long};
use crate::support::{Folder, lend, sample, settled, tokens, use_cpu};

#[test]
fn right_and_wrong_drafts_change_no_bit_of_a_sample_or_of_the_next_turn() {
    use_cpu();
    for (seed, folder) in (0..).zip(models()) {
        let modes = [Speculation::Off, Speculation::Always, Speculation::AlwaysWrong];
        let [off, right, wrong] = modes.map(|mode| {
            let (engine, rng) = (engine(&folder, mode), &mut Rng::with_seed(seed));
            let turns = (0..6).map(|_| {
                let request = random_request(rng);
                let first = engine.generate(request.clone()).unwrap().completions;
                // It reads what the first turn left in the prefix cache.
                let history = [request.token_ids, first[0].token_ids(), vec![5]].concat();
                (first, sample(&engine, &history, request.params))
            });
            (bits(&turns.collect::<Vec<_>>()), settled(&engine))
        });
        assert!(right.0 == off.0 && wrong.0 == off.0, "model {seed}");
        let [off, right, wrong] = [off.1, right.1, wrong.1];
        for stats in [&right, &wrong] {
            assert_eq!((stats.generated_tokens, stats.kv_blocks_held), (off.generated_tokens, 0));
            assert!(stats.prefix_cache_hits > 0);
        }
        assert_eq!((off.drafted_tokens, accepted(&wrong)), (0, 0));
        if folder.1.config["model_type"] == hybrid()["model_type"] {
            assert_eq!((right.drafted_tokens, wrong.drafted_tokens), (0, 0));
        } else {
            assert!(accepted(&right) > 50 && wrong.drafted_tokens > 50, "{right:?}, {wrong:?}");
        }
    }
}

#[test]
fn the_copy_follows_an_update() {
    use_cpu();
    let old = Folder::random(DType::Bf16, json!({}));
    let new = old.sibling(DType::Bf16, 1);
    let (updated, fresh) = (engine(&old, Speculation::Always), engine(&new, Speculation::Always));
    tokens(&updated, long(1));
    let before = accepted(&settled(&updated));
    updated.update_weights(new.update(&updated, "new")).unwrap().wait().unwrap();
    assert_eq!(tokens(&updated, long(2)), tokens(&fresh, long(2)));
    let (after, expected) = (accepted(&settled(&updated)) - before, accepted(&settled(&fresh)));
    // A copy of the old weights would be right by chance alone.
    assert!(expected > 15 && 2 * after > expected, "{after} against {expected}");
}

#[test]
fn weights_in_a_gpus_memory_are_refused() {
    use_cpu();
    let folder = Folder::random(DType::Bf16, json!({}));
    let engine = folder.engine();
    let tensor = lend(&folder.update(&engine, "").tensors[0], 0, 0);
    let refusal =
        engine.update_device_weights(WeightUpdate::default(), vec![tensor]).err().unwrap();
    assert!(engine.intake().is_none());
    assert!(refusal.to_string().contains("is on cuda:0, and the engine on the CPU"), "{refusal}");
}
