//! What a file run says on stderr: its progress, its figures and its hints.

use std::collections::HashSet;
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Stdio};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use crate::workspace::{GENERATE, PROMPTS, Workspace, parse};

/// What follows `label` on its line.
#[track_caller]
pub fn row<'a>(text: &'a str, label: &str) -> &'a str {
    let found = text.lines().find_map(|line| line.split_once(&format!("  {label}  ")));
    found.unwrap_or_else(|| panic!("no {label} in {text}")).1.trim()
}

fn run(workspace: &Workspace, flags: &str) -> String {
    let stderr = workspace.run(&format!("{GENERATE} --seed 1 {flags}")).succeeds().stderr;
    workspace.remove("out.jsonl");
    stderr
}

fn hints(stderr: &str) -> Vec<&str> {
    stderr.lines().filter_map(|line| Some(line.split_once("hint: ")?.1)).collect()
}

#[test]
fn the_figures_are_those_of_the_whole_file_even_after_a_resume() {
    let workspace = Workspace::new();
    // A group spans several requests.
    let flags = "--seed 1 -n 12 --max-num-seqs 5 --max-tokens 3 --allowed-token-ids 65,66,257";
    let stderr = workspace.run(&format!("{GENERATE} {flags}")).succeeds().stderr;
    let whole = workspace.read("out.jsonl");
    let lines = parse(&whole);
    let logprobs = || lines.iter().map(|line| line["logprobs"].as_array().unwrap());
    let mut lengths: Vec<_> = logprobs().map(Vec::len).collect();
    lengths.sort();
    let tokens = lengths.iter().sum::<usize>() as f64;
    let cut = lines.iter().filter(|line| line["finish_reason"] == "length").count();
    let distinct: HashSet<_> = lines.iter().map(|l| (&l["record"], &l["token_ids"])).collect();
    let sum: f64 = logprobs().flatten().map(|logprob| logprob.as_f64().unwrap()).sum();
    assert!((1..36).contains(&cut) && distinct.len() < 36);

    workspace.write("out.jsonl", &whole[..whole.len() / 2]);
    let resumed = workspace.run(&format!("{GENERATE} {flags} --resume")).succeeds().stderr;
    let report = crate::report::report(&workspace, "out.jsonl").succeeds().stdout;
    let part = |count: usize| format!("{count} ({:.1}%)", count as f64 / 0.36);
    let [min, median, p95, max] = [0, 17, 34, 35].map(|rank| lengths[rank]);
    let mean = tokens / 36.0;
    for text in [&stderr, &resumed, &report] {
        assert_eq!(row(text, "samples"), "36 in 3 groups");
        assert_eq!(
            row(text, "length"),
            format!("mean {mean:.1}, min {min}, median {median}, p95 {p95}, max {max}")
        );
        assert_eq!(row(text, "cut off"), part(cut));
        assert_eq!(row(text, "duplicates"), part(36 - distinct.len()));
        assert_eq!(row(text, "mean logprob"), format!("{:.3}", sum / tokens));
    }
    assert_eq!(row(&stderr, "preemption"), "0.00 s (0%), 0 times");
    for part in ["prefill", "decode"] {
        assert!(!row(&stderr, part).ends_with("(0%)"), "{stderr}");
    }
}

#[test]
fn each_thing_that_is_wrong_gets_one_line_with_its_flag() {
    let workspace = Workspace::new();
    for (flags, words) in [
        ("--max-tokens 2 --min-tokens 2", "100% of the samples were cut off; raise --max-tokens"),
        ("--max-tokens 99 --max-model-len 32 --allowed-token-ids 65", "raise --max-model-len"),
        ("--max-tokens 4 --ignore-eos -n 4 --temperature 0", "75.0% of the samples repeat"),
        ("--max-tokens 4 --ignore-eos -n 4 --top-k 1", "raise --top-k"),
        ("--max-tokens 4 --ignore-eos -n 4 --top-p 0.0001", "raise --top-p"),
        ("--max-tokens 16 --ignore-eos --temperature 9", "lower --temperature"),
    ] {
        let stderr = run(&workspace, flags);
        assert!(matches!(hints(&stderr)[..], [hint] if hint.contains(words)), "{flags}: {stderr}");
    }
    // These cut every sample on purpose.
    for flags in ["--max-tokens 4 --ignore-eos -n 4", "--max-tokens 0 --prompt-logprobs 0"] {
        assert_eq!(hints(&run(&workspace, flags)), [""; 0], "{flags}");
    }
}

#[test]
fn a_small_cache_shows_as_time_for_preemption() {
    let stderr = run(&Workspace::new(), "-n 8 --max-tokens 90 --ignore-eos --kv-cache-tokens 256");
    assert!(!row(&stderr, "preemption").contains("(0%)"), "{stderr}");
}

/// Ends the process at the first line of its stderr with these words.
fn first_line_with(mut child: Child, words: &'static str) -> Option<String> {
    let (stderr, (sender, found)) = (BufReader::new(child.stderr.take()?), mpsc::channel());
    let mut lines = stderr.lines().map_while(Result::ok);
    thread::spawn(move || sender.send(lines.find(|line| line.contains(words))));
    // Only a hang takes this long.
    let found = found.recv_timeout(Duration::from_secs(120));
    child.kill().unwrap();
    child.wait().unwrap();
    found.ok()?
}

#[test]
fn progress_reaches_a_pipe_even_while_the_count_stands_still() {
    let workspace = Workspace::new();
    let start = |args: &str| {
        workspace.command(args).stdin(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
    };
    // Hours of work, and an input that never ends.
    workspace.write("in.jsonl", PROMPTS.repeat(100));
    let sampling = start(&format!("{GENERATE} -n 16384 --ignore-eos"));
    let mut waiting = start("generate model --input - --output waiting.jsonl");
    waiting.stdin.as_mut().unwrap().write_all(PROMPTS.repeat(100).as_bytes()).unwrap();

    let lines = [
        first_line_with(sampling, "/4915200 samples; "),
        first_line_with(waiting, " rows checked"),
    ];
    let [sampling, _] = lines.map(Option::unwrap);
    assert!(sampling.contains(" running, ") && sampling.ends_with("tokens/s)"), "{sampling}");
}
