//! Prompt files as people and their tools write them.

use serde_json::json;

use crate::workspace::{GENERATE, PROMPTS, Workspace, column, parse, tokens};

fn utf16(text: &str, to_bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.encode_utf16().flat_map(to_bytes).collect()
}

#[test]
fn however_a_file_was_saved_it_gives_the_same_rollouts() {
    let workspace = Workspace::new();
    let flags = "--seed 1 --max-tokens 3";
    let clean = workspace.generate(flags);
    let windows = format!("\u{feff}{}", PROMPTS.replace('\n', "\r\n"));
    for bytes in [
        windows.clone().into_bytes(),
        utf16(&windows, u16::to_le_bytes),
        utf16(&windows, u16::to_be_bytes),
        format!("\n{}", PROMPTS.replace('\n', " \n\t\n\n")).into_bytes(),
        PROMPTS.replace("\n{", "\n\u{feff}{").into_bytes(),
        PROMPTS.trim_end().into(),
    ] {
        workspace.write("in.jsonl", bytes);
        assert_eq!(workspace.generate(flags), clean);
    }
}

#[cfg(unix)]
#[test]
fn a_pipe_gives_the_same_rollouts() {
    let workspace = Workspace::new();
    let flags = "--seed 1 --max-tokens 3";
    let command = format!("cat in.jsonl | rollick generate model --input - --output piped {flags}");
    workspace.shell(&command).succeeds();
    assert_eq!(workspace.read("piped"), workspace.generate(flags));
}

#[test]
fn the_row_forms_of_training_libraries_are_read() {
    let workspace = Workspace::new();
    let rows = r#"{"prompt": [{"role": "user", "content": "a"}]}
        {"prompt": "a", "messages": null, "token_ids": null, "tools": null}
        {"prompt": "a", "tools": [{"name": "f"}]}
        {"prompt": "a", "tools": "[{\"name\": \"f\"}]"}"#;
    workspace.write("in.jsonl", rows);
    let lines = parse(&workspace.generate("--max-tokens 1"));
    let (plain, with_tool) = (tokens("[user]a[bot]"), tokens("[tool]f[user]a[bot]"));
    assert_eq!(column(&lines, "prompt_token_ids"), json!([plain, plain, with_tool, with_tool]));
    assert_eq!(column(&lines, "metadata"), json!([{}, {}, {}, {}]));
}

#[test]
fn a_file_of_another_kind_gets_one_line_that_says_what_to_do() {
    let workspace = Workspace::new();
    let mut lone_surrogate = utf16("\u{feff}{\"prompt\": \"#\"}", u16::to_le_bytes);
    lone_surrogate[27] = 0xd8;
    for (bytes, words) in [
        (&b""[..], "in.jsonl has no rows"),
        (b"PK\x03\x04", "is a workbook or a zip archive"),
        (b"version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"),
        (br#"{"prompt": {"0": "a", "1": "b"}}"#, r#"save with orient="records""#),
        (b"{\"prompt\": \"a\"}\r{\"prompt\": \"b\"}\r", "not with CR"),
        (b"prompt,answer\nhi,4\n", "end its name in .csv"),
        (
            b"{\"question\": \"a\", \"id\": 1}",
            "name the prompt's column with --prompt-key (it has `question`, `id`)",
        ),
        (b"\xef\xbb\xbf{\"prompt\": \"caf\xe9\"}", "is not UTF-8"),
        (&utf16("{\"prompt\": \"a\"}\n", u16::to_le_bytes), "UTF-16 without a BOM"),
        (&lone_surrogate, "invalid UTF-16"),
    ] {
        workspace.write("in.jsonl", bytes);
        let ran = workspace.run(&format!("{GENERATE} --skip-bad-rows")).fails(words);
        assert_eq!(ran.stderr.lines().count(), 1, "{ran:?}");
    }
}

#[test]
fn bad_rows_are_named_by_line_before_any_work_or_skipped_on_request() {
    let too_many_tokens = format!(r#"{{"prompt": "{}"}}"#, "a".repeat(200));
    let too_many_bytes = format!(r#"{{"prompt": "a", "pad": "{}"}}"#, "a".repeat(16 << 20));
    let bad = [
        (r#"{"prompt": "a""#, "invalid JSON at column 14"),
        (r#"{"prompt": "a", "x": NaN}"#, "column 22: JSON has no NaN"),
        (r#"{"prompt": "a", "x": -Infinity}"#, "column 23: JSON has no NaN or Infinity"),
        (r#"{"prompt": "a", "prompt": "b"}"#, "it has the key `prompt` twice"),
        (r#"{"prompt": "a", "token_ids": [1]}"#, "it has both `prompt` and `token_ids`"),
        (r#"{"token_ids": [1], "prompt_token_ids": [2]}"#, "it has both `token_ids` and `prompt_"),
        (r#"{"prompt": null}"#, "it has no `prompt`"),
        (r#"{"prompt": " "}"#, "the prompt is empty"),
        (r#"{"prompt": [1, 2]}"#, "`prompt` must be a string or a list of messages"),
        (r#"{"messages": [{"from": "human"}]}"#, "messages[0]: `role` must be a string"),
        (r#"{"token_ids": [-1]}"#, "`token_ids`: expected u32"),
        (r#"{"token_ids": []}"#, "the prompt is empty"),
        (r#"{"token_ids": [258]}"#, "the prompt has id 258, outside the vocabulary"),
        (r#"{"token_ids": [1], "tools": [{}]}"#, "`tools` needs the chat template"),
        (&too_many_tokens, "the prompt has 212 tokens"),
        (&too_many_bytes, "it is over the limit of 16 MiB"),
    ];
    let workspace = Workspace::new();
    let rows = bad.map(|(row, _)| row).join("\n");
    workspace.write("in.jsonl", format!("{{\"prompt\": \"a\"}}\n\n{rows}\n{{\"prompt\": \"b\"}}"));

    let ran =
        workspace.run(GENERATE).fails("has 16 bad rows; mend the file, or pass --skip-bad-rows");
    for ((_, words), line) in bad.iter().zip(3..) {
        assert!(
            ran.stderr.contains(&format!("in.jsonl, line {line}: {words}")),
            "{words}: {ran:?}"
        );
    }
    assert!(!workspace.path("out.jsonl").exists());

    let lines = parse(&workspace.generate("--skip-bad-rows --max-tokens 1"));
    assert_eq!(column(&lines, "record"), json!([0, 17]));
}

#[test]
fn the_report_of_bad_rows_is_bounded() {
    let workspace = Workspace::new();
    workspace.write("in.jsonl", format!("{PROMPTS}{}", "{}\n".repeat(5000)));
    let ran = workspace.run(GENERATE).fails("5000 bad rows (the first 20 are above)");
    assert_eq!(ran.stderr.lines().count(), 21);
}

#[test]
fn a_row_that_likely_means_something_else_gets_one_warning() {
    let workspace = Workspace::new();
    let rows = r#"{"prompt": "a", "temperature": 0, "seed": 1}
        {"messages": [{"role": "user", "content": "2+2"}, {"role": "assistant", "content": "4"}]}
        {"messages": [{"role": "User", "content": "2+2"}]}
        "#;
    workspace.write("in.jsonl", rows.repeat(3));
    let stderr = workspace.run(&format!("{GENERATE} --max-tokens 1")).succeeds().stderr;
    assert!(stderr.contains("line 1 and any like it: `temperature` is only kept as metadata"));
    assert!(stderr.contains("line 2 and any like it: its last message is the assistant's"));
    assert!(stderr.contains("line 3 and any like it: a role is none of system, "));
    assert_eq!(stderr.matches("WARN").count(), 4);
    assert!(!stderr.contains('\u{1b}'), "logs have no colour codes");
}
