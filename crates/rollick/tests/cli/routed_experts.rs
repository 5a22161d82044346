//! Routed experts in rollout files.

use rollick::{EngineConfig, Request, SamplingParams};
use rollick_model::testing::{hybrid, mixture};
use serde_json::{Value, from_value, json};

use crate::replay::{assert_differs, replay};
use crate::resume::assert_refused;
use crate::workspace::{GENERATE, Workspace, column, parse, unparse};

const PLAIN: &str = "-n 2 --seed 1 --max-tokens 5 --ignore-eos";
const RECORD: &str = "--enable-return-routed-experts";
const START: &str = "--routed-experts-prompt-start";

#[test]
fn a_line_has_the_library_s_experts_and_replays_with_no_flag() {
    for workspace in [mixture(), hybrid()].map(Workspace::with_model) {
        let config = EngineConfig {
            threads: 1.try_into().ok(),
            enable_return_routed_experts: true,
            ..Default::default()
        };
        let engine = rollick::load(workspace.path("model").to_str().unwrap(), &config).unwrap();
        let file = workspace.generate(&format!("{PLAIN} {RECORD} {START} 2"));
        for line in parse(&file) {
            let params = SamplingParams {
                seed: line["seed"].as_u64(),
                max_tokens: Some(5),
                ignore_eos: true,
                ..Default::default()
            };
            let prompt = from_value(line["prompt_token_ids"].clone()).unwrap();
            let output = engine.generate(Request::new(prompt, params)).unwrap();
            let expected = output.completions[0].routed_experts.as_ref().unwrap();
            let [tokens, layers, top_k] = expected.shape();
            let rows: Vec<Vec<Vec<u16>>> = from_value(line["routed_experts"].clone()).unwrap();
            assert_eq!([rows.len(), rows[0].len(), rows[0][0].len()], [tokens - 2, layers, top_k]);
            assert_eq!(rows.concat().concat(), expected.ids[2 * layers * top_k..]);
        }
        let ran = replay(&workspace, &file, "--max-num-batched-tokens 3").succeeds();
        assert_eq!(ran.stdout, "ok: the same bits in 6 lines (30 tokens)\n");
    }
}

#[test]
fn recording_adds_only_its_own_keys() {
    let workspace = Workspace::with_model(mixture());
    let mut lines = parse(&workspace.generate(&format!("{PLAIN} {RECORD}")));
    let remove = |from: &mut Value, key| from.as_object_mut().unwrap().remove(key).unwrap();
    for line in &mut lines {
        remove(line, "routed_experts");
        remove(&mut line["params"], "enable_return_routed_experts");
    }
    let plain = workspace.generate(PLAIN);
    assert!(!plain.contains("routed"));
    assert_eq!(lines, parse(&plain));
}

#[test]
fn an_edited_expert_is_found_even_after_lines_that_have_none() {
    let workspace = Workspace::with_model(mixture());
    let plain = workspace.generate(PLAIN);
    let lines = parse(&workspace.generate(&format!("{PLAIN} {RECORD} {START} 1")));
    let ran = replay(&workspace, &format!("{plain}{}{plain}", unparse(&lines)), "").succeeds();
    assert!(ran.stdout.contains(" 18 lines "), "{ran:?}");
    // The last line's prompt has 3 tokens.
    for (pointer, value, place) in [
        ("/1/2/0", json!(99), "prompt token 2, layer 2: `routed_experts` has [99,"),
        ("/5/0/0", json!(99), "token 3, layer 0: `routed_experts` has [99,"),
        ("/2", json!([]), "token 0, layer 0: `routed_experts` has null"),
        ("", json!([]), "`routed_experts` has []"),
        ("", json!(null), "`routed_experts` has null"),
    ] {
        let mut edited = lines.clone();
        *edited[5]["routed_experts"].pointer_mut(pointer).unwrap() = value;
        let ran = replay(&workspace, &format!("{plain}{}", unparse(&edited)), "");
        assert_differs(&ran, &format!("line 12: {place}"), "an edited line");
    }
}

#[test]
fn a_scored_prompt_has_a_row_for_each_token_but_its_last() {
    let workspace = Workspace::with_model(mixture());
    workspace.write("in.jsonl", "{\"token_ids\": [5, 6, 7]}\n{\"token_ids\": [5, 6, 7, 8, 9]}");
    let flags = format!("--max-tokens 0 --prompt-logprobs 0 {RECORD} {START} 3");
    let file = workspace.generate(&flags);
    let rows: Vec<Vec<Value>> = from_value(column(&parse(&file), "routed_experts")).unwrap();
    assert_eq!([rows[0].len(), rows[1].len()], [0, 1]);
    replay(&workspace, &file, "").succeeds();
}

#[test]
fn a_run_resumes_only_with_the_same_flags() {
    let workspace = Workspace::with_model(hybrid());
    let flags = format!("{PLAIN} {RECORD} {START} 2");
    let (plain, whole) = (workspace.generate(PLAIN), workspace.generate(&flags));
    let cut = &whole[..whole.rfind("\"routed_experts\"").unwrap() + 30];
    assert_refused(&workspace, &plain, &flags, &format!("{RECORD} was unset and is now true"));
    assert_refused(&workspace, cut, PLAIN, &format!("{RECORD} was true and is now unset"));
    let words = format!("{START} was 2 and is now unset");
    assert_refused(&workspace, cut, &format!("{PLAIN} {RECORD}"), &words);
    assert_eq!(workspace.generate(&format!("{flags} --resume")), whole);
}

#[test]
fn flags_that_could_not_be_honoured_are_refused() {
    let workspace = Workspace::with_model(mixture());
    workspace.run(&format!("{GENERATE} {START} 1")).fails(&format!("{START} needs {RECORD}"));
    let printing = format!("generate model --prompt hi {RECORD}");
    workspace.run(&printing).fails(&format!("{RECORD} needs --input and --output"));
    let ran = workspace.run(&format!("{GENERATE} {RECORD} {START} 4")).fails("bad row");
    let problem = format!("line 3: {START} must be at most the prompt's 3 tokens");
    assert!(ran.stderr.contains(&problem), "{ran:?}");
    Workspace::new().run(&format!("{GENERATE} {RECORD}")).fails("needs a mixture of experts");
}
