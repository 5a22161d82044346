//! Drafts: which are kept, and that they leave no trace.

use fastrand::Rng;
use rollick::{Engine, EngineConfig, Request, SamplingParams, Speculation, Stats};
use rollick_model::testing::{TinyModel, hybrid};
use serde_json::json;

use crate::replay::{bits, models, random_request};
use crate::support::{Folder, config, on_cuda, sample, settled, up_to};

pub fn engine(folder: &Folder, speculation: Speculation) -> Engine {
    folder.load(&EngineConfig { speculation, ..config() })
}

pub fn accepted(stats: &Stats) -> u64 {
    stats.accepted_tokens.iter().sum()
}

pub fn long(seed: u64) -> Request {
    Request::new(vec![7; 20], SamplingParams { ignore_eos: true, seed: Some(seed), ..up_to(100) })
}

#[test]
fn lookup_follows_an_earlier_sample_until_they_part_and_changes_no_bit() {
    for (seed, folder) in (0..).zip(models()) {
        let [off, on] = [Speculation::Off, Speculation::Always].map(|mode| {
            let (engine, rng) = (engine(&folder, mode), &mut Rng::with_seed(seed));
            let turns = (0..5).map(|_| {
                let Request { token_ids, params, .. } = random_request(rng);
                let first = sample(&engine, &token_ids, params.clone());
                // The same seed gives the same tokens, up to a stop id or the first that a bias moves.
                let stop_token_ids = vec![first[0].tokens[first[0].tokens.len() * 2 / 3].id];
                let stopped = SamplingParams { stop_token_ids, min_tokens: 0, ..params.clone() };
                let parted = SamplingParams { logit_bias: [(3, 3.0)].into(), ..params.clone() };
                let again =
                    [params.clone(), stopped, parted].map(|p| sample(&engine, &token_ids, p));
                // It reads what the drafts left in the prefix cache.
                let history = [token_ids, again[2][0].token_ids(), vec![5]].concat();
                (first, again, sample(&engine, &history, params))
            });
            (bits(&turns.collect::<Vec<_>>()), settled(&engine))
        });
        assert!(on.0 == off.0, "model {seed}");
        let (off, on) = (off.1, on.1);
        assert_eq!((on.generated_tokens, on.kv_blocks_held), (off.generated_tokens, 0));
        if folder.1.config["model_type"] == hybrid()["model_type"] {
            assert_eq!(on.drafted_tokens, 0);
        } else {
            assert!(
                50 < accepted(&on) && accepted(&on) < on.drafted_tokens,
                "model {seed}: {on:?}"
            );
            // Drafts ride in graphs too.
            assert!(on.eager_steps <= off.eager_steps || !on_cuda(), "{on:?}, {off:?}");
        }
    }
}

#[test]
fn a_stop_string_or_id_inside_a_kept_draft_ends_the_sample_there() {
    let dir = tempfile::tempdir().unwrap();
    let sizes = json!({
        "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64,
    });
    let model = TinyModel::with_tokenizer(dir.path(), 3, sizes);
    let folder = Folder(dir, model);
    let [off, on] = [Speculation::Off, Speculation::Always].map(|mode| engine(&folder, mode));
    let mut stopped = 0;
    for seed in 0..20 {
        let Request { token_ids, params, .. } = long(seed);
        // So that lookup has a sample to follow.
        sample(&on, &token_ids, params.clone());
        let stop = ["a", "e", "i", "o", "u"].map(String::from).into();
        let params = SamplingParams { stop, stop_token_ids: vec![9, 10], ..params };
        let expected = sample(&off, &token_ids, params.clone());
        stopped += usize::from(expected[0].stop_reason.is_some());
        assert_eq!(bits(&sample(&on, &token_ids, params)), bits(&expected));
    }
    assert!(stopped > 10 && accepted(&settled(&on)) > 50);
}
