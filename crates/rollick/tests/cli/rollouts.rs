//! What a file run writes.

use rollick::{LogprobsMode, Request, SamplingParams, Token, derive_seed};
use serde_json::{Value, from_value, json};

use crate::workspace::{
    BOS, CONTEXT, EOS, GENERATE, PROMPTS, Workspace, column, parse, sample, tokens,
};

fn floats(list: &Value) -> Vec<f32> {
    from_value(list.clone()).unwrap()
}

#[test]
fn each_line_is_the_library_s_sample_for_its_derived_seed_in_input_order() {
    for workspace in Workspace::of_each_kind() {
        let engine = workspace.engine();
        let lines = parse(&workspace.generate("-n 2 --seed 5"));
        let prompts =
            [tokens("[user]café ☕[bot]"), tokens("[system]s[user]u[bot]"), vec![5, 6, 7]];
        assert_eq!(column(&lines, "record"), json!([0, 0, 1, 1, 2, 2]));
        assert_eq!(column(&lines, "sample"), json!([0, 1, 0, 1, 0, 1]));
        for (line, index) in lines.iter().zip(0..) {
            let (prompt, seed) =
                (&prompts[index as usize / 2], derive_seed(5, index / 2) + index % 2);
            let params = SamplingParams { seed: Some(seed), ..Default::default() };
            let (completion, text) = sample(&engine, prompt.clone(), params);
            assert_eq!(line["seed"], seed);
            assert_eq!(line["prompt_token_ids"], json!(prompt));
            assert_eq!(line["token_ids"], json!(completion.token_ids()));
            assert_eq!(floats(&line["logprobs"]), completion.logprobs());
            assert_eq!(line["text"], text);
            assert_eq!(line["finish_reason"], json!(completion.finish_reason));
            assert_eq!(line["metadata"], json!({"id": index / 2}));
            assert_eq!(line["token_limit"], CONTEXT - prompt.len());
            assert_eq!(line["eos_token_ids"], json!([EOS]));
            assert_eq!(line["model"], "model");
            assert_eq!(line["fingerprint"], engine.info().initial_fingerprint);
            assert_eq!(line["numerics"], engine.info().numerics);
        }
    }
}

#[test]
fn every_sampling_flag_reaches_the_engine_and_what_it_asks_for_is_written() {
    let workspace = Workspace::new();
    let allowed: Vec<u32> = (40..80).collect();
    let allowed_flag = json!(allowed).to_string().replace(['[', ']'], "");
    let line = &parse(&workspace.generate(&format!(
        "--seed 1 --max-tokens 20 --min-tokens 12 --temperature 0.9 --top-k 25 --top-p 0.9 \
         --min-p 0.03 --repetition-penalty 1.2 --presence-penalty 0.3 --frequency-penalty -0.4 \
         --stop-token-ids 41,42 --logit-bias 41=3,50=-1.5 --allowed-token-ids {allowed_flag} \
         --logprobs 2 --prompt-logprobs 1 --logprobs-mode processed --return-sampling-mask"
    )))[2];
    let params = SamplingParams {
        seed: Some(derive_seed(1, 2)),
        max_tokens: Some(20),
        min_tokens: 12,
        temperature: 0.9,
        top_k: 25,
        top_p: 0.9,
        min_p: 0.03,
        repetition_penalty: 1.2,
        presence_penalty: 0.3,
        frequency_penalty: -0.4,
        stop_token_ids: vec![41, 42],
        logit_bias: [(41, 3.0), (50, -1.5)].into(),
        allowed_token_ids: Some(allowed),
        logprobs: Some(2),
        prompt_logprobs: Some(1),
        logprobs_mode: LogprobsMode::Processed,
        return_sampling_mask: true,
        ..Default::default()
    };
    let output = workspace.engine().generate(Request::new(vec![5, 6, 7], params)).unwrap();
    let (completion, scored) = (&output.completions[0], output.prompt_logprobs.as_ref().unwrap());
    let assert_top = |written: &Value, token: &Token| {
        let written = written.as_array().unwrap();
        let (ids, logprobs): (Vec<_>, Vec<_>) = token.top.iter().map(|t| (t.id, t.logprob)).unzip();
        assert_eq!(
            (column(written, "id"), floats(&column(written, "logprob"))),
            (json!(ids), logprobs)
        );
    };
    assert_eq!(line["token_ids"], json!(completion.token_ids()));
    assert_eq!(floats(&line["logprobs"]), completion.logprobs());
    for (at, token) in completion.tokens.iter().enumerate() {
        assert_top(&line["top_logprobs"][at], token);
        assert_eq!(line["sampling_mask"][at], json!(token.mask));
    }
    let prompt_logprobs: Vec<Option<f32>> = from_value(line["prompt_logprobs"].clone()).unwrap();
    assert_eq!(prompt_logprobs, [None, Some(scored[0].logprob), Some(scored[1].logprob)]);
    assert_top(&line["prompt_top_logprobs"][2], &scored[1]);
}

#[test]
fn a_line_says_what_stopped_it() {
    let workspace = Workspace::new();
    for (flags, expected) in [
        ("--allowed-token-ids 257", json!([[EOS], "", "stop", null])),
        ("--allowed-token-ids 257 --ignore-eos", json!([[EOS, EOS, EOS], "", "length", null])),
        ("--allowed-token-ids 97 --stop-token-ids 97", json!([[97], "", "stop", 97])),
        ("--allowed-token-ids 257 --ignore-eos --stop </s>", json!([[EOS], "", "stop", EOS])),
        ("--allowed-token-ids 97 --stop b --stop aa", json!([[97, 97], "", "stop", "aa"])),
    ] {
        let line = &parse(&workspace.generate(&format!("--max-tokens 3 {flags}")))[0];
        let keys = ["token_ids", "text", "finish_reason", "stop_reason"];
        assert_eq!(json!(keys.map(|key| &line[key])), expected);
    }
}

#[test]
fn metadata_keeps_its_order_and_spelling() {
    let workspace = Workspace::new();
    let row =
        r#"{"z":123456789012345678901234567890,"prompt":"p","a":{"y":1.10,"x":1e400},"m":null}"#;
    workspace.write("in.jsonl", row);
    let metadata = format!(r#""metadata":{}"#, row.replace(r#""prompt":"p","#, ""));
    assert!(workspace.generate("--max-tokens 1").contains(&metadata));
}

#[test]
fn shards_together_are_the_whole_run() {
    let workspace = Workspace::new();
    workspace.write("in.jsonl", format!("{PROMPTS}\nbad\n{PROMPTS}"));
    let flags = "-n 2 --seed 3 --max-tokens 4 --skip-bad-rows";
    let shards = [0, 1, 2].map(|index| workspace.generate(&format!("{flags} --shard {index}/3")));
    assert_eq!(column(&parse(&shards[0]), "record"), json!([0, 0, 6, 6]));
    let unmarked = [0, 1, 2].map(|i| shards[i].replace(&format!(r#""shard":"{i}/3","#), ""));
    assert_ne!(unmarked, shards);
    let mut merged: Vec<_> =
        unmarked.iter().flat_map(|shard| shard.split_inclusive('\n')).collect();
    merged.sort_by_key(|line| parse(line)[0]["record"].as_u64());
    assert_eq!(merged.concat(), workspace.generate(flags));
}

#[test]
fn engine_flags_change_no_byte_even_when_a_group_outgrows_the_window() {
    for workspace in Workspace::of_each_kind() {
        let flags = "-n 19 --seed 3 --max-tokens 5 --prompt-logprobs 0";
        // A sample of a hybrid needs room for its states too.
        let cache = 64 + 4 * workspace.engine().info().state_cache_tokens;
        let engine = format!(
            "--max-num-seqs 2 --max-num-batched-tokens 7 --kv-cache-tokens {cache} --threads 2"
        );
        assert_eq!(workspace.generate(&format!("{flags} {engine}")), workspace.generate(flags));
    }
}

#[test]
fn a_drawn_seed_is_stored_and_gives_the_file_again() {
    let workspace = Workspace::new();
    let first = workspace.generate("--max-tokens 4");
    assert_ne!(first, workspace.generate("--max-tokens 4"));
    let seed = parse(&first)[0]["run"]["seed"].as_str().unwrap().to_owned();
    assert_eq!(first, workspace.generate(&format!("--max-tokens 4 --seed {seed}")));
}

#[test]
fn raw_text_gets_one_bos_whether_or_not_it_has_one() {
    let workspace = Workspace::new();
    workspace.write("in.jsonl", "{\"prompt\":\"ab\"}\n{\"prompt\":\"<s>ab\"}\n{\"prompt\":\"\"}");
    let lines = parse(&workspace.generate("--raw --max-tokens 1"));
    assert_eq!(column(&lines, "prompt_token_ids"), json!([[BOS, 97, 98], [BOS, 97, 98], [BOS]]));
}

#[test]
fn token_ids_need_no_tokenizer() {
    let workspace = Workspace::new();
    workspace.remove("model/tokenizer.json");
    workspace.run(GENERATE).fails("prompts must be rows of `token_ids`");
    workspace.write("in.jsonl", r#"{"token_ids": [5]}"#);
    let line = &parse(&workspace.generate("--max-tokens 2 --allowed-token-ids 9"))[0];
    assert_eq!((&line["token_ids"], &line["text"]), (&json!([9, 9]), &Value::Null));
}

#[test]
fn a_byte_order_mark_in_a_models_files_changes_nothing() {
    let workspace = Workspace::new();
    let clean = workspace.generate("--seed 1 --max-tokens 3");
    for name in ["config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"] {
        let path = format!("model/{name}");
        workspace.write(&path, format!("\u{feff}{}", workspace.read(&path)));
    }
    assert_eq!(workspace.generate("--seed 1 --max-tokens 3"), clean);
}
