//! `replay`.

use serde_json::{Value, json};

use crate::workspace::{PROMPTS, Ran, Workspace, parse, unparse};

const EVERYTHING: &str = "-n 2 --seed 18446744073709551615 --max-tokens 8 --min-tokens 8 \
    --temperature 0.7 --top-p 0.9 --repetition-penalty 1.1 --logit-bias 7=0.1 --stop é \
    --logprobs 2 --prompt-logprobs 1 --logprobs-mode processed --return-sampling-mask";

pub fn replay(workspace: &Workspace, file: &str, flags: &str) -> Ran {
    workspace.write("rollouts.jsonl", file);
    workspace.run(&format!("replay model rollouts.jsonl {flags}"))
}

#[track_caller]
pub fn assert_differs(ran: &Ran, place: &str, cause: &str) {
    assert_eq!(ran.status, Some(1), "{ran:?}");
    let first = ran.stdout.lines().next().unwrap();
    assert!(
        first.starts_with(place) && first.contains(&format!("Likely cause: {cause}")),
        "{first}"
    );
}

/// As a tool would that holds numbers as doubles, sorts keys and escapes all but ASCII.
fn through_a_json_tool(line: &Value) -> String {
    let join = |parts: Vec<String>| parts.join(", ");
    match line {
        Value::Number(number) => number.as_f64().unwrap().to_string(),
        Value::String(text) => {
            let escaped: String =
                text.encode_utf16().map(|unit| format!("\\u{unit:04x}")).collect();
            format!("\"{escaped}\"")
        }
        Value::Array(list) => format!("[{}]", join(list.iter().map(through_a_json_tool).collect())),
        Value::Object(map) => {
            let entry = |(key, value)| format!("\"{key}\": {}", through_a_json_tool(value));
            let mut entries: Vec<_> = map.iter().map(entry).collect();
            entries.sort();
            format!("{{{}}}", join(entries))
        }
        other => other.to_string(),
    }
}

#[test]
fn a_file_matches_under_other_engine_flags() {
    for workspace in Workspace::of_each_kind() {
        let file = workspace.generate(EVERYTHING);
        for flags in ["", "--max-num-seqs 1 --max-num-batched-tokens 3 --device cpu:portable"] {
            let ran = replay(&workspace, &file, flags).succeeds();
            assert_eq!(ran.stdout, "ok: the same bits in 6 lines (48 tokens)\n");
        }
    }
}

#[test]
fn each_line_is_replayed_in_its_own_precision_unless_the_flag_names_one() {
    for workspace in Workspace::of_each_kind() {
        let [exact, fast] = ["exact", "fast"]
            .map(|name| workspace.generate(&format!("{EVERYTHING} --precision {name}")));
        assert_eq!(parse(&fast)[0]["numerics"], "cpu-fast-1");
        let ran =
            replay(&workspace, &[&*fast, &exact, &fast].concat(), "--speculation off").succeeds();
        assert_eq!(ran.stdout, "ok: the same bits in 18 lines (144 tokens)\n");
        assert_differs(&replay(&workspace, &fast, "--precision exact"), "line 1", "other numerics");
    }
}

#[test]
fn lines_match_after_being_mixed_annotated_and_written_again() {
    for workspace in Workspace::of_each_kind() {
        let scored_only = "--max-tokens 0 --prompt-logprobs 0";
        let stopped = "--allowed-token-ids 97,98,257 --stop ab -n 4";
        let file =
            [EVERYTHING, scored_only, stopped].map(|flags| workspace.generate(flags)).concat();
        let rewrite = |mut line: Value| {
            line["reward"] = 0.5.into();
            through_a_json_tool(&line) + "\r\n"
        };
        let file: String = parse(&file).into_iter().rev().step_by(2).map(rewrite).collect();
        assert!(replay(&workspace, &file, "").succeeds().stdout.contains(" 11 lines "));
    }
}

#[test]
fn a_sample_that_the_context_cut_matches_in_a_larger_context() {
    let workspace = Workspace::new();
    let file = workspace.generate("--max-model-len 30 --min-tokens 50");
    replay(&workspace, &file, "").succeeds();
}

#[test]
fn an_edit_is_found_by_line_token_and_field() {
    let workspace = Workspace::new();
    let lines = parse(&workspace.generate(EVERYTHING));
    let next_float = (lines[3]["logprobs"][5].as_f64().unwrap() as f32).next_down();
    for (pointer, value, place) in [
        ("/token_ids/2", json!(999), "token 2: `token_ids` has 999"),
        ("/logprobs/5", json!(next_float), "token 5: `logprobs` has"),
        ("/top_logprobs/1/0/id", json!(999), "token 1: `top_logprobs`"),
        ("/sampling_mask/7", json!([]), "token 7: `sampling_mask` has []"),
        ("/sampling_mask", json!(null), "token 0: `sampling_mask` has null"),
        ("/prompt_logprobs/4", json!(-1), "prompt token 4: `prompt_logprobs` has -1.0"),
        ("/prompt_logprobs/0", json!(-1), "prompt token 0: `prompt_logprobs` has -1.0"),
        ("/prompt_top_logprobs/2", json!([]), "prompt token 2: `prompt_top_logprobs`"),
        ("/params/temperature", json!(0.8), "token 0: "),
        ("/params/logprobs", json!(null), "token 0: `top_logprobs`"),
        ("/params/prompt_logprobs", json!(null), "`prompt_logprobs` has [null,"),
        ("/token_ids", json!([]), "token 0: the file ends before it"),
        ("/finish_reason", json!("stop"), "token 7: `finish_reason` has \"stop\""),
        ("/stop_reason", json!(3), "token 7: `stop_reason` has 3"),
        ("/text", json!("edited"), "`text` has \"edited\""),
        ("/prompt_token_ids/0", json!(999), "it cannot be sampled again"),
    ] {
        let mut edited = lines.clone();
        *edited[3].pointer_mut(pointer).unwrap() = value;
        let ran = replay(&workspace, &format!("\n{}", unparse(&edited)), "");
        assert_differs(&ran, &format!("line 5: {place}"), "");
        assert!(ran.stdout.contains("an edited line"), "{ran:?}");
        assert!(ran.stdout.ends_with("mismatch in 1 of 6 lines\n"), "{ran:?}");
    }
}

#[test]
fn other_weights_are_named_and_the_report_is_bounded() {
    let workspace = Workspace::new();
    let file = workspace.generate("-n 10 --max-tokens 2");
    workspace.add_model("model", 2);
    let ran = replay(&workspace, &file, "");
    assert_differs(&ran, "line 1: token 0: ", "other weights");
    assert_eq!(
        ran.stdout.lines().last(),
        Some("mismatch in 20 of the first 20 lines; stopped there")
    );
}

#[test]
fn other_numerics_are_named_only_if_the_bits_differ() {
    let workspace = Workspace::new();
    let mut lines = parse(&workspace.generate("--max-tokens 2"));
    lines[0]["numerics"] = "older".into();
    replay(&workspace, &unparse(&lines), "").succeeds();
    lines[0]["logprobs"][0] = json!(-99);
    let ran = replay(&workspace, &unparse(&lines), "");
    assert_differs(&ran, "line 1: token 0: ", "other numerics (the line has older");
}

#[test]
fn a_context_that_is_too_small_is_named() {
    let workspace = Workspace::new();
    let file = workspace.generate("--max-tokens 8 --ignore-eos");
    replay(&workspace, &file, "--max-model-len 30").succeeds();
    let ran = replay(&workspace, &file, "--max-model-len 25");
    assert_differs(
        &ran,
        "line 1: token 4: the replay ends",
        "a smaller context (the line needs 29",
    );
    let ran = replay(&workspace, &file, "--kv-cache-tokens 16");
    assert_differs(&ran, "line 1: it cannot be sampled again", "a smaller context");
}

#[test]
fn other_eos_ids_are_named() {
    let workspace = Workspace::new();
    let file = workspace.generate("--max-tokens 3 --allowed-token-ids 9");
    workspace.write("model/generation_config.json", r#"{"eos_token_id": [257, 9]}"#);
    let cause = "other EOS ids (the line has [257] and this model has [257, 9])";
    assert_differs(&replay(&workspace, &file, ""), "line 1: token 1: the replay ends", cause);
}

#[test]
fn what_cannot_be_compared_is_an_error_and_no_pass() {
    let workspace = Workspace::new();
    let file = workspace.generate("--max-tokens 2 --allowed-token-ids 97");
    for (file, words) in [
        ("", "has no rollouts"),
        ("\n\n", "has no rollouts"),
        (PROMPTS, "line 1: it is not a rollout"),
        (&file[..file.len() - 9], "line 3: it is cut off; `rollick generate --resume`"),
        (r#"{"version": 2}"#, "format version 2, and this release reads version 1"),
        (&file.replace("\"top_k\"", "\"top_a\""), "unknown field `top_a`"),
        (&file.replace("\"logprobs\":[", "\"lp\":["), "line 1: missing field `logprobs`"),
        (&file.replace("\"token_ids\":[", "\"token_ids\":[-"), "line 1: `token_ids[0]`: "),
    ] {
        replay(&workspace, file, "").fails(words);
    }
}

#[test]
fn a_line_that_took_the_stop_string_which_starts_first_replays_and_resumes() {
    let workspace = Workspace::new();
    let tokenizer = workspace.read("model/tokenizer.json");
    workspace.write("model/tokenizer.json", tokenizer.replace(r#""a":"#, r#""information":"#));
    let flags = "--seed 1 --allowed-token-ids 97 --stop information --stop form";
    let mut lines = parse(&workspace.generate(flags));
    assert_eq!((&lines[0]["text"], &lines[0]["stop_reason"]), (&json!("in"), &json!("form")));

    for (text, stop, matches) in [
        ("", "form", false),
        ("in", "information", false),
        ("x", "information", false),
        ("", "information", true),
    ] {
        (lines[0]["text"], lines[0]["stop_reason"]) = (text.into(), stop.into());
        let ran = replay(&workspace, &unparse(&lines), "");
        assert_eq!(ran.status, Some(i32::from(!matches)), "{ran:?}");
    }

    let begun = unparse(&lines[..1]);
    workspace.write("out.jsonl", &begun);
    let resumed = workspace.generate(&format!("{flags} --resume"));
    assert!(resumed.starts_with(&begun));
    assert_eq!(parse(&resumed), lines);
}
