//! Kills, full disks, closed pipes and diverged weights.

use std::process::Stdio;
use std::time::Duration;
use std::{io, thread};

use crate::workspace::{GENERATE, PROMPTS, Workspace, parse, unparse};

#[test]
fn a_killed_run_has_written_its_finished_lines_and_resumes_to_the_same_bytes() {
    let workspace = Workspace::new();
    workspace.write("in.jsonl", PROMPTS.repeat(40));
    let flags = "-n 4 --seed 1 --max-tokens 64 --ignore-eos";
    let whole = workspace.generate(flags);

    let mut command = workspace.command(&format!("{GENERATE} {flags} --max-num-seqs 1"));
    let mut child = command.stderr(Stdio::null()).spawn().unwrap();
    while !workspace.path("out.jsonl").metadata().is_ok_and(|file| file.len() > 0) {
        assert_eq!(child.try_wait().unwrap(), None);
        thread::sleep(Duration::from_millis(1));
    }
    child.kill().unwrap();
    child.wait().unwrap();
    assert!(workspace.path("out.jsonl").metadata().unwrap().len() < whole.len() as u64);
    assert_eq!(workspace.generate(&format!("{flags} --resume")), whole);
}

#[cfg(unix)]
#[test]
fn a_run_that_fills_the_disk_says_so_and_resumes_to_the_same_bytes() {
    let workspace = Workspace::new();
    let flags = "-n 8 --seed 1 --max-tokens 8";
    let whole = workspace.generate(flags);
    // A limit on the size of files fails a write in mid-line, as a full disk does.
    workspace
        .shell(&format!("ulimit -f 8; rollick {GENERATE} {flags}"))
        .fails("cannot write out.jsonl (--resume goes on from its last whole line)");
    assert!(workspace.path("out.jsonl").metadata().unwrap().len() >= 4096);
    assert_eq!(workspace.generate(&format!("{flags} --resume")), whole);
}

#[test]
fn closed_pipes_change_no_exit_status_and_lose_no_line() {
    let workspace = Workspace::new();
    let status = |args: &str| {
        let (_, closed) = io::pipe().unwrap();
        let mut command = workspace.command(args);
        command.stdout(closed.try_clone().unwrap()).stderr(closed).status().unwrap().code()
    };
    assert_eq!(status("generate model --prompt hi --max-tokens 2"), Some(0));
    assert_eq!(status(&format!("{GENERATE} --max-tokens 2")), Some(0));
    assert_eq!(status(GENERATE), Some(2));
    let mut lines = parse(&workspace.read("out.jsonl"));
    assert_eq!(lines.len(), 3);
    lines[0]["text"] = "edited".into();
    workspace.write("out.jsonl", unparse(&lines));
    assert_eq!(status("replay model out.jsonl"), Some(1));
}

#[test]
fn logits_that_are_not_finite_name_the_row_and_keep_the_lines_before_it() {
    let workspace = Workspace::new();
    let mut model = workspace.add_model("model", 1);
    let (shape, embeddings) = model.tensors.get_mut("model.embed_tokens.weight").unwrap();
    embeddings[6 * shape[1]] = f32::NAN;
    model.save(&workspace.path("model"));
    let ran = workspace.run(&format!("{GENERATE} --max-tokens 1"));
    ran.fails("in.jsonl, line 3: the model's logits are not finite");
    assert_eq!(parse(&workspace.read("out.jsonl")).len(), 2);
}
