//! `generate --resume`.

use std::fs::File;

use crate::workspace::{GENERATE, PROMPTS, Ran, TEMPLATE, Workspace, parse, unparse};

const FLAGS: &str = "-n 3 --max-tokens 4";

/// A workspace, and the file of an unbroken run with seed 12345.
fn unbroken() -> (Workspace, String) {
    let workspace = Workspace::new();
    let whole = workspace.generate(&format!("{FLAGS} --seed 12345"));
    (workspace, whole)
}

fn resume(workspace: &Workspace, flags: &str) -> Ran {
    workspace.run(&format!("{GENERATE} --resume {flags}"))
}

/// The offset after `lines` lines.
fn end_of(file: &str, lines: usize) -> usize {
    file.split_inclusive('\n').take(lines).map(str::len).sum()
}

#[track_caller]
pub fn assert_refused(workspace: &Workspace, file: &str, flags: &str, words: &str) {
    workspace.write("out.jsonl", file);
    resume(workspace, flags).fails(words);
    assert_eq!(workspace.read("out.jsonl"), file);
}

#[test]
fn a_run_resumes_in_the_precision_of_its_file() {
    let workspace = Workspace::new();
    let whole = workspace.generate(&format!("{FLAGS} --seed 12345 --precision fast"));
    for cut in [end_of(&whole, 1) - 1, end_of(&whole, 4)] {
        workspace.write("out.jsonl", &whole[..cut]);
        resume(&workspace, FLAGS).succeeds();
        assert_eq!(workspace.read("out.jsonl"), whole);
    }
    let flags = format!("{FLAGS} --precision exact");
    assert_refused(&workspace, &whole[..end_of(&whole, 4)], &flags, "from cpu-fast-1 to cpu-1");
}

#[test]
fn a_run_cut_at_any_byte_resumes_to_the_same_bytes() {
    let (workspace, whole) = unbroken();
    let around_newlines = (1..=9).map(|lines| end_of(&whole, lines)).flat_map(|at| [at - 1, at]);
    let in_a_character = whole.char_indices().find(|(_, c)| !c.is_ascii()).unwrap().0 + 1;
    let cuts = (0..40).step_by(3).chain((0..whole.len()).step_by(211)).chain(around_newlines);
    for cut in cuts.chain([in_a_character]) {
        workspace.write("out.jsonl", &whole.as_bytes()[..cut]);
        resume(&workspace, &format!("{FLAGS} --seed 12345")).succeeds();
        assert_eq!(workspace.read("out.jsonl"), whole, "cut at {cut}");
    }
}

#[test]
fn the_seed_comes_from_the_file_even_if_its_first_line_is_cut() {
    let (workspace, whole) = unbroken();
    let after_seed = whole.find("12345\"").unwrap() + 6;
    for cut in [after_seed, end_of(&whole, 1) - 1, end_of(&whole, 4) + 9] {
        workspace.write("out.jsonl", &whole[..cut]);
        resume(&workspace, FLAGS).succeeds();
        assert_eq!(workspace.read("out.jsonl"), whole, "cut at {cut}");
    }
    workspace.write("out.jsonl", &whole[..after_seed - 2]);
    let ran = resume(&workspace, FLAGS).succeeds();
    assert!(ran.stderr.contains("drew a seed"));
    assert_eq!(parse(&workspace.read("out.jsonl")).len(), 9);
}

#[test]
fn zeros_left_by_a_power_cut_are_dropped() {
    let (workspace, whole) = unbroken();
    workspace.write("out.jsonl", format!("{}\0\0\0\0", &whole[..end_of(&whole, 2) + 50]));
    resume(&workspace, FLAGS).succeeds();
    assert_eq!(workspace.read("out.jsonl"), whole);
}

#[test]
fn a_hole_left_by_a_power_cut_is_sampled_again() {
    let (workspace, whole) = unbroken();
    for start in [end_of(&whole, 2), end_of(&whole, 2) + 50] {
        let mut holed = whole.clone().into_bytes();
        holed[start..start + 1024].fill(0);
        workspace.write("out.jsonl", holed);
        assert!(resume(&workspace, FLAGS).succeeds().stderr.contains("line 3: zeros"));
        assert_eq!(workspace.read("out.jsonl"), whole);
    }
    assert_refused(&workspace, "\0\0another program's\n", FLAGS, "line 1: it is not a rollout");
}

#[test]
fn an_output_named_as_another_format_is_refused_unless_it_is_being_resumed() {
    let (workspace, whole) = unbroken();
    let run = |name| {
        workspace.run(&format!("generate model --input in.jsonl --resume {FLAGS} --output {name}"))
    };
    for name in ["out.parquet", "out.CSV", "out.jsonl.gz"] {
        run(name).fails("for Parquet run `rollick export`");
        assert!(!workspace.path(name).exists());
    }
    workspace.write("out.parquet", &whole[..end_of(&whole, 4)]);
    run("out.parquet").succeeds();
    assert_eq!(workspace.read("out.parquet"), whole);
}

#[test]
fn with_no_file_it_starts_the_run() {
    let (workspace, whole) = unbroken();
    assert_eq!(workspace.generate(&format!("{FLAGS} --seed 12345 --resume")), whole);
}

#[test]
fn what_changes_no_result_may_change() {
    let (workspace, whole) = unbroken();
    workspace.write("out.jsonl", &whole[..end_of(&whole, 4)]);
    workspace.add_model("moved", 1);
    workspace.write("crlf.jsonl", PROMPTS.replace('\n', "\r\n"));
    let engine = "--threads 2 --max-num-seqs 2 --max-model-len 64 --device cpu:portable";
    let command = format!("generate moved --input crlf.jsonl --output out.jsonl --resume {FLAGS}");
    let ran = workspace.run(&format!("{command} {engine}")).succeeds();
    assert!(ran.stderr.contains("has 4 of 9 samples") && ran.stderr.contains("wrote 5 samples"));
    assert_eq!(workspace.read("out.jsonl"), whole);
}

#[test]
fn a_template_variable_that_has_drifted_can_be_pinned_again() {
    let (workspace, whole) = unbroken();
    workspace.write("model/chat_template.jinja", TEMPLATE.replace("'bot'", "'tomorrow'"));
    assert_refused(&workspace, &whole[..end_of(&whole, 4)], FLAGS, "writes today's date");
    let pinned = format!(r#"{FLAGS} --chat-template-kwargs {{"speaker":"bot"}}"#);
    resume(&workspace, &pinned).succeeds();
    assert_eq!(workspace.read("out.jsonl"), whole);
}

#[test]
fn a_changed_flag_is_named_and_the_file_is_left_alone() {
    let (workspace, whole) = unbroken();
    let cut = &whole[..end_of(&whole, 4) + 9];
    for (flags, words) in [
        ("--seed 6", "--seed was 12345 and is now 6"),
        ("--temperature 0.7", "--temperature was 1.0 and is now 0.7"),
        ("--logprobs 1", "--logprobs was unset and is now 1"),
        ("--raw", "--raw, --chat-template-kwargs"),
        (r#"--chat-template-kwargs {"speaker":"ai"}"#, "--raw, --chat-template-kwargs"),
        ("--shard 0/2", "--shard was unset and is now 0/2"),
        ("--max-model-len 24", "the context changed"),
    ] {
        assert_refused(&workspace, cut, &format!("{FLAGS} {flags}"), words);
    }
    assert_refused(&workspace, cut, "-n 2 --max-tokens 4", "-n was 3 and is now 2");
}

#[test]
fn a_changed_input_or_model_is_named_and_the_file_is_left_alone() {
    let (workspace, whole) = unbroken();
    let cut = &whole[..end_of(&whole, 1) + 9];

    workspace.write("model/chat_template.jinja", format!("{TEMPLATE}!"));
    assert_refused(&workspace, cut, FLAGS, "the chat template changed");
    workspace.write("in.jsonl", PROMPTS.replace(r#""id": 2"#, r#""id": 3"#));
    assert_refused(&workspace, cut, FLAGS, "the input changed");
    workspace.write("model/generation_config.json", r#"{"eos_token_id": [257, 9]}"#);
    assert_refused(&workspace, cut, FLAGS, "EOS ids changed from [257] to [257, 9]");
    let mut older = parse(&whole);
    older[0]["numerics"] = "older".into();
    assert_refused(&workspace, &unparse(&older), FLAGS, "the numerics changed from older");
    workspace.add_model("model", 2);
    assert_refused(&workspace, cut, FLAGS, "the weights changed");
}

#[test]
fn a_file_that_is_not_this_run_s_is_left_alone() {
    let (workspace, whole) = unbroken();
    let other = workspace.generate(&format!("{FLAGS} --seed 6"));
    let (one, two) = (end_of(&whole, 1), end_of(&whole, 2));
    for (file, words) in [
        ("my notes".into(), "line 1: it is unfinished, and not the start of a line of this run"),
        ("my notes\n".into(), "line 1: it is not a rollout"),
        (format!("{}{}", &whole[..one], &other[..50]), "line 2: it is unfinished"),
        (format!("{}{other}", &whole[..one]), "line 2: the flags changed: --seed was 6"),
        (format!("{}{}", &whole[..one], &whole[two..]), "line 2: it is sample 2 of record 0"),
        (whole.repeat(2), "line 10: it is past the end"),
    ] {
        assert_refused(&workspace, &file, FLAGS, words);
    }
}

#[test]
fn without_resume_even_an_empty_file_is_kept() {
    let workspace = Workspace::new();
    workspace.write("out.jsonl", "");
    workspace.run(GENERATE).fails("out.jsonl exists and is never overwritten; pass --resume");
    assert_eq!(workspace.read("out.jsonl"), "");
}

#[test]
fn a_file_that_another_run_holds_is_refused() {
    let workspace = Workspace::new();
    let held = File::create(workspace.path("out.jsonl")).unwrap();
    held.lock().unwrap();
    resume(&workspace, FLAGS).fails("another run is writing out.jsonl");
}
