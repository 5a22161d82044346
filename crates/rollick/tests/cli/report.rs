//! `rollick report`. tests/test_report_page.py opens its page in a browser.

use std::process::Command;

use serde_json::{Value, json};

use crate::summary::row;
use crate::workspace::{Ran, Workspace, parse, unparse};

pub fn report(workspace: &Workspace, args: &str) -> Ran {
    let mut command = Command::new(env!("CARGO_BIN_EXE_rollick"));
    command.current_dir(workspace.path("")).arg("report").args(args.split_whitespace());
    command.env("HF_HUB_CACHE", workspace.path("cache")).env("HF_HUB_OFFLINE", "1");
    command.output().unwrap().into()
}

#[track_caller]
fn figures(workspace: &Workspace, args: &str) -> Value {
    serde_json::from_str(&report(workspace, &format!("{args} --json")).succeeds().stdout).unwrap()
}

/// With no more keys than a report needs.
fn line(record: usize, sample: usize, token_ids: &[u32]) -> Value {
    json!({
        "version": 1, "record": record, "sample": sample, "prompt_token_ids": [record],
        "token_ids": token_ids, "logprobs": vec![-0.5; token_ids.len()], "finish_reason": "stop",
    })
}

fn with(mut line: Value, key: &str, value: impl Into<Value>) -> Value {
    line[key] = value.into();
    line
}

fn graded(groups: &[&[f64]]) -> Vec<Value> {
    let lines = groups.iter().enumerate().flat_map(|(record, rewards)| {
        (rewards.iter().enumerate())
            .map(move |(at, &reward)| with(line(record, at, &[at as u32]), "reward", reward))
    });
    lines.collect()
}

#[test]
fn pass_at_k_equals_enumeration_whatever_the_order_of_the_lines() {
    let (workspace, mut random) = (Workspace::new(), fastrand::Rng::with_seed(0));
    let groups: Vec<Vec<f64>> = (0..60)
        .map(|_| (0..random.usize(1..=6)).map(|_| f64::from(random.u8(..3)) / 2.0).collect())
        .collect();
    let mut lines = graded(&Vec::from_iter(groups.iter().map(Vec::as_slice)));
    random.shuffle(&mut lines);
    workspace.write("a.jsonl", unparse(&lines));
    for (flag, threshold) in [("", 1.0), ("--pass-threshold 0.5", 0.5)] {
        let all = figures(&workspace, &format!("a.jsonl --reward-key reward {flag}"));
        let reward = &all["files"][0]["reward"];
        assert_eq!(reward["pass_at_k"].as_array().unwrap().len(), 4);
        for (at, k) in [1, 2, 4, 6].into_iter().enumerate() {
            let chance = |rewards: &Vec<f64>| {
                let draws = || (0u32..1 << rewards.len()).filter(|draw| draw.count_ones() == k);
                let passes = |draw: &u32| {
                    (0..rewards.len()).any(|at| (draw >> at) & 1 == 1 && rewards[at] >= threshold)
                };
                draws().filter(passes).count() as f64 / draws().count() as f64
            };
            let chances: Vec<_> =
                groups.iter().filter(|g| g.len() >= k as usize).map(chance).collect();
            let (found, mean) =
                (&reward["pass_at_k"][at], chances.iter().sum::<f64>() / chances.len() as f64);
            assert_eq!([&found["k"], &found["groups"]], [&json!(k), &json!(chances.len())]);
            assert!((found["value"].as_f64().unwrap() - mean).abs() < 1e-12, "{found}, {mean}");
        }
    }
}

#[test]
fn groups_with_no_variance_are_counted_among_those_that_could_have_some() {
    let workspace = Workspace::new();
    let mut lines = graded(&[&[0.0, 0.0], &[0.5, 0.5, 0.5], &[1.0, 1.0], &[0.0, 0.0, 0.5], &[1.0]]);
    lines.push(with(line(4, 1, &[]), "finish_reason", "abort"));
    workspace.write("a.jsonl", unparse(&lines));
    let text = report(&workspace, "a.jsonl --reward-key reward").succeeds().stdout;
    assert_eq!(row(&text, "samples"), "12 in 5 groups, 1 of them aborted");
    assert_eq!(row(&text, "length"), "mean 1.0, min 1, median 1, p95 1, max 1");
    assert_eq!(row(&text, "reward"), "mean 0.4545, min 0, max 1; none on 1 line");
    assert_eq!(row(&text, "pass"), "@1 0.400, @2 0.250 (of 4 groups), @3 0.000 (of 2 groups)");
    assert_eq!(row(&text, "no variance"), "3 groups (75.0%): all fail in 2, all pass in 1");
    assert!(text.contains("raise -n, or use easier prompts"), "{text}");
    let text = report(&workspace, "a.jsonl --reward-key reward --pass-threshold 2").stdout;
    assert!(text.contains("no reward is 2 or more; set --pass-threshold"), "{text}");
}

#[test]
fn a_reward_may_be_in_the_line_or_its_metadata_and_of_any_plain_kind() {
    let workspace = Workspace::new();
    let mean = |key: &str, value: Value, flag: &str| {
        workspace.write("a.jsonl", unparse(&[with(line(0, 0, &[1]), key, value)]));
        figures(&workspace, &format!("a.jsonl --reward-key {flag}"))["files"][0]["reward"]["mean"]
            .take()
    };
    assert_eq!(mean("ok", json!(true), "ok"), 1.0);
    assert_eq!(mean("a.b", json!(-2), "a.b"), -2.0);
    assert_eq!(mean("a", json!({"b": "0.25"}), "a.b"), 0.25);
    assert_eq!(mean("metadata", json!({"a": {"b": 3}}), "a.b"), 3.0);
    assert_eq!(mean("metadata", json!({"seed": 4}), "metadata.seed"), 4.0);
}

#[test]
fn shards_and_runs_keep_their_groups() {
    let workspace = Workspace::new();
    let flags = "-n 4 --max-tokens 2 --allowed-token-ids 65,66";
    let whole = workspace.generate(&format!("{flags} --seed 1"));
    workspace.write("whole.jsonl", &whole);
    for shard in 0..2 {
        let part = workspace.generate(&format!("{flags} --seed 1 --shard {shard}/2"));
        workspace.write(&format!("{shard}.jsonl"), part);
    }
    let one = |args| figures(&workspace, args)["files"][0].take();
    let (all, merged) = (one("whole.jsonl"), one("1.jsonl 0.jsonl --merge"));
    assert_eq!(merged["name"], "1.jsonl and 1 more file");
    assert_eq!([&merged["groups"], &merged["finished"]], [&all["groups"], &all["finished"]]);
    assert!(report(&workspace, "0.jsonl 1.jsonl").succeeds().stdout.contains("give --merge"));

    // As a Windows shell saves it.
    let saved = format!("\u{feff}{}", whole.replace('\n', "\r\n\r\n"));
    workspace.write("saved.jsonl", Vec::from_iter(saved.encode_utf16().flat_map(u16::to_le_bytes)));
    assert_eq!(one("saved.jsonl")["finished"], all["finished"]);

    let twice = one("whole.jsonl whole.jsonl --merge");
    assert_eq!(twice["groups"], 6);
    assert_eq!(twice["finished"]["duplicate_share"], all["finished"]["duplicate_share"]);
    let three = figures(&workspace, "0.jsonl 1.jsonl whole.jsonl");
    assert_eq!((&three["files"][2], &three["comparison"]), (&all, &Value::Null));
}

#[test]
fn two_files_are_matched_by_record_and_sample() {
    let workspace = Workspace::new();
    let a: Vec<_> = (0..6).map(|at| line(at / 2, at % 2, &[1, 2, 3])).collect();
    let b = [
        line(9, 0, &[1]),
        with(line(2, 0, &[1, 2, 3]), "prompt_token_ids", json!([7])),
        line(1, 1, &[1, 2]),
        line(1, 0, &[1, 9, 3]),
        with(line(0, 1, &[1, 2, 3]), "logprobs", json!([-0.5, -0.5, -0.75])),
        line(0, 0, &[1, 2, 3]),
    ];
    workspace.write("a.jsonl", unparse(&a));
    workspace.write("b.jsonl", unparse(&b));
    let expected = json!({
        "pairs": 5, "identical": 1, "other_logprobs": 1, "other_tokens": 2, "other_prompt": 1,
        "unpaired": [1, 1], "median_parting_token": 1,
        "mean_logprob_gap": 0.25 / 9.0, "max_logprob_gap": 0.25,
        "first_differences": [
            {"record": 0, "sample": 1, "in": "logprobs", "token": 2},
            {"record": 1, "sample": 0, "in": "tokens", "token": 1},
            {"record": 1, "sample": 1, "in": "tokens", "token": 2},
            {"record": 2, "sample": 0, "in": "prompt"},
        ],
        "settings": [],
    });
    assert_eq!(figures(&workspace, "a.jsonl b.jsonl")["comparison"], expected);
}

#[test]
fn two_runs_are_shown_with_the_setting_that_parts_them() {
    let workspace = Workspace::new();
    for (name, tokens) in [("a.jsonl", 4), ("b.jsonl", 6)] {
        let flags = format!("--seed 1 -n 2 --ignore-eos --max-tokens {tokens}");
        workspace.write(name, workspace.generate(&flags));
    }
    let text = report(&workspace, "a.jsonl b.jsonl").succeeds().stdout;
    assert_eq!(row(&text, "parted"), "6 (100%), half of them by token 4");
    assert_eq!(row(&text, "settings"), "max_tokens: 4 and 6");
    assert_eq!(row(&report(&workspace, "a.jsonl a.jsonl").stdout, "identical"), "6 (100%)");
}

#[test]
fn bad_input_gets_one_line_with_the_cause_and_writes_no_page() {
    let (workspace, good) = (Workspace::new(), with(line(0, 0, &[1]), "r", 1));
    let edited = |key: &str, value: Value| with(good.clone(), key, value).to_string();
    for (text, words) in [
        (good.to_string()[..40].into(), "line 2: it is cut off"),
        (r#"{"prompt": "a"}"#.into(), "line 2: it is not a rollout"),
        (r#"{"version": 2}"#.into(), "line 2: it has rollout format version 2"),
        (edited("logprobs", json!([])), "line 2: it has 1 `token_ids` and 0 `logprobs`"),
        (edited("token_ids", json!([-1])), "line 2: `token_ids[0]`"),
        (edited("r", json!("good")), "`r` must be a number, true, false or null, got \"good\""),
        (edited("r", json!("inf")), "`r` must be within"),
        (edited("r", json!({"score": 1})), "give --reward-key r.KEY"),
        (edited("r", json!("NaN")).replace("\"NaN\"", "NaN"), "JSON has no NaN"),
    ] {
        workspace.write("a.jsonl", format!("{good}\n{text}\n"));
        let ran = report(&workspace, "a.jsonl --reward-key r --html page.html").fails(words);
        assert!(ran.stdout.is_empty() && !workspace.path("page.html").exists());
    }
    workspace.write("a.jsonl", edited("metadata", json!({"score": 1})));
    workspace.write("empty.jsonl", "\n");
    for (args, words) in [
        ("a.jsonl --reward-key reward", "finish_reason, logprobs, metadata, "),
        ("a.jsonl --reward-key reward", "metadata.score"),
        ("empty.jsonl", "empty.jsonl has no rollouts"),
        ("absent.jsonl", "absent.jsonl"),
        ("- --html page.html", "--html reads its input twice"),
        ("a.jsonl a.jsonl a.jsonl --html page.html", "--merge"),
        ("--html a.jsonl a.jsonl", "--html would overwrite a.jsonl, which is not a page"),
        ("a.jsonl --html page.html --tokenizer absent", "--tokenizer: cannot find"),
        ("a.jsonl --html absent/page.html", "in a folder that exists"),
        ("a.jsonl --tokenizer model", "required arguments"),
    ] {
        report(&workspace, args).fails(words);
    }
    assert_eq!(parse(&workspace.read("a.jsonl")).len(), 1);
}

#[test]
fn the_tokenizer_comes_from_the_flag_the_lines_folder_or_the_cache() {
    let workspace = Workspace::new();
    let page = |model: &str, text: &str, flag: &str| {
        let line = with(with(line(0, 0, &[65]), "model", model), "text", text);
        workspace.write("a.jsonl", unparse(&[line]));
        let ran = report(&workspace, &format!("a.jsonl --html page.html {flag}")).succeeds();
        (workspace.read("page.html").contains(">A</i>"), ran.stderr.contains("--tokenizer"))
    };
    assert_eq!(page("model", "A", ""), (true, false));
    assert_eq!(page("model", "another text", ""), (true, true));
    assert_eq!(page("owner/name", "A", "--tokenizer model"), (true, false));
    assert_eq!(page("owner/name", "A", ""), (false, true));
    assert!(workspace.read("page.html").contains(">[65]</i>"));

    if cfg!(feature = "hub") {
        let (cached, commit) = (workspace.path("cache/models--owner--name"), "a".repeat(40));
        workspace.add_model(&format!("cache/models--owner--name/snapshots/{commit}"), 1);
        std::fs::create_dir(cached.join("refs")).unwrap();
        std::fs::write(cached.join("refs/main"), commit).unwrap();
        assert_eq!(page("owner/name", "A", ""), (true, false));
    }
}

#[cfg(target_os = "linux")]
#[test]
fn a_file_too_long_to_sort_in_memory_gives_the_same_figures() {
    let workspace = Workspace::new();
    // The two samples of a group are far apart, and every fourth pair is equal.
    let lines = (0..140_000).map(|at| {
        let (record, sample) = (at % 70_000, at / 70_000);
        let token = if record % 4 == 0 { 0 } else { sample };
        format!(
            r#"{{"version":1,"record":{record},"sample":{sample},"prompt_token_ids":[],"token_ids":[{token}],"logprobs":[0],"finish_reason":"stop"}}"#
        ) + "\n"
    });
    workspace.write("a.jsonl", lines.collect::<String>());
    let text = workspace.shell(r#"ulimit -d 32768; "$0" report - < a.jsonl"#).succeeds().stdout;
    assert_eq!(row(&text, "samples"), "140000 in 70000 groups");
    assert_eq!(row(&text, "duplicates"), "17500 (12.5%)");
}
