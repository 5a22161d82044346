//! Flags that are wrong, or would do nothing.

use crate::workspace::{GENERATE, Workspace, parse};

#[test]
fn a_bad_flag_is_reported_once_and_no_row_is_blamed() {
    let workspace = Workspace::new();
    for (flags, words) in [
        ("-n 0", "-n must be 1 to"),
        ("--top-p 1.5", "--top-p must be in (0, 1], got 1.5"),
        ("--top-k -2", "0 or -1 for off"),
        ("--temperature nan", "--temperature must be finite"),
        ("--max-tokens 0", "--max-tokens must be at least 1"),
        ("--min-tokens 5 --max-tokens 4", "--min-tokens must be at most"),
        ("--stop-token-ids 258", "--stop-token-ids has id 258, outside the vocabulary"),
        ("--logit-bias 5", "expected ID=BIAS"),
        ("--logit-bias 5=1,5=2", "--logit-bias has id 5 twice"),
        ("--allowed-token-ids 257 --min-tokens 1", "--min-tokens masks the EOS"),
        ("--return-sampling-mask", "--return-sampling-mask needs"),
        ("--chat-template-kwargs []", "expected a JSON object"),
        (r#"--chat-template-kwargs {"speakr":1}"#, "never reads `speakr`"),
        ("--shard 4/4", "0/4 to 3/4"),
        ("--shard 0/0", "0/4 to 3/4"),
    ] {
        let ran = workspace.run(&format!("{GENERATE} --skip-bad-rows {flags}")).fails(words);
        assert!(!ran.stderr.contains("line "), "{ran:?}");
        assert!(!workspace.path("out.jsonl").exists());
    }
}

#[test]
fn mistakes_that_need_no_model_are_found_before_it_loads() {
    let workspace = Workspace::new();
    for (args, words) in [
        ("--prompt hi --top-p 2", "--top-p"),
        ("--input absent.jsonl --output out.jsonl", "cannot read absent.jsonl"),
        ("--input model --output out.jsonl", "cannot read model"),
        ("--input in.jsonl --output absent/out.jsonl", "there is no folder absent"),
        ("--input in.jsonl --output model", "--output must be a file"),
        ("--input in.jsonl --output -", "--output must be a file"),
        ("--input in.jsonl --output in.jsonl", "never overwritten"),
        ("--input in.jsonl --output in.jsonl --resume", "it is not a rollout"),
    ] {
        workspace.run(&format!("generate ./no-model {args}")).fails(words);
    }
}

#[test]
fn flags_of_a_file_run_are_refused_with_one_prompt() {
    let workspace = Workspace::new();
    for flag in [
        "--input in.jsonl",
        "--output out.jsonl",
        "--resume",
        "--skip-bad-rows",
        "--shard 0/2",
        "--logprobs 2",
        "--prompt-logprobs 0",
        "--logprobs-mode raw",
        "--return-sampling-mask",
    ] {
        let name = flag.split(' ').next().unwrap();
        workspace.run(&format!("generate model --prompt hi {flag}")).fails(name);
    }
}

#[test]
fn template_flags_that_touch_no_prompt_are_refused() {
    let workspace = Workspace::new();
    let kwargs = r#"--chat-template-kwargs {"speaker":"ai"}"#;
    workspace.write("in.jsonl", r#"{"token_ids": [1]}"#);
    workspace.run(&format!("{GENERATE} --raw")).fails("--raw has no effect");
    workspace.run(&format!("{GENERATE} {kwargs}")).fails("kwargs has no effect");
    workspace.run(&format!("generate model --prompt hi --raw {kwargs}")).fails("has no effect");
}

#[test]
fn negative_numbers_and_dashes_are_values() {
    let flags = "--max-tokens 2 --top-k -1 --temperature -1 --presence-penalty -0.5 --stop ---";
    let params = &parse(&Workspace::new().generate(flags))[0]["params"];
    assert_eq!(params["top_k"], 0);
    assert_eq!(params["temperature"], -1.0);
    assert_eq!(params["presence_penalty"], -0.5);
    assert_eq!(params["stop"][0], "---");
}
