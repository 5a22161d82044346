//! Each stated limit of the commands, just past its bound, with little memory to spare.

use crate::workspace::{GENERATE, PROMPTS, Ran, Workspace, parse};

const MIB: usize = 1 << 20;
/// Enough for a run of the tiny model.
const CAP: usize = 384 * MIB;

fn capped(workspace: &Workspace, bytes: usize, args: &str) -> Ran {
    workspace.shell(&format!("ulimit -c 0; ulimit -d {}; rollick {args}", bytes >> 10))
}

#[test]
fn flags_work_up_to_their_limits_and_are_refused_past_them() {
    let workspace = Workspace::new();
    let stops = |count: usize, bytes| format!(" --stop {}", "a".repeat(bytes)).repeat(count);
    let run = |flags: &str| {
        capped(&workspace, CAP, &format!("{GENERATE} --device cpu --max-tokens 1 {flags}"))
    };
    workspace.write("in.jsonl", r#"{"token_ids": [1]}"#);
    for (most, past, words) in [
        ("-n 16384", "-n 16385", "-n must be 1 to 16384"),
        ("--logprobs 1024", "--logprobs 1025", "--logprobs must be at most 1024"),
        ("--prompt-logprobs 1024", "--prompt-logprobs 1025", "--prompt-logprobs must be at most"),
        (&stops(64, 1), &stops(65, 1), "--stop"),
        (&stops(1, 1024), &stops(1, 1025), "--stop"),
    ] {
        run(past).fails(words);
        run(most).succeeds();
        workspace.remove("out.jsonl");
    }
}

#[test]
fn engine_settings_past_their_limits_are_refused_before_memory_is_taken() {
    let workspace = Workspace::new();
    for (flag, most) in [
        ("--max-num-seqs", 65_536),
        ("--max-num-batched-tokens", 262_144),
        ("--kv-cache-tokens", 1 << 30),
        ("--max-model-len", 128),
    ] {
        let ran = capped(&workspace, 32 * MIB, &format!("{GENERATE} {flag} {}", most + 1));
        ran.fails(&format!(" to {most}, got {}", most + 1));
    }
}

#[test]
fn a_huge_row_is_refused_and_the_rows_after_it_run() {
    let workspace = Workspace::new();
    let text = "a ".repeat(7 * MIB);
    let long_prompt = format!(r#"{{"prompt": "{text}"}}"#);
    let long_message = format!(r#"{{"messages": [{{"role": "user", "content": "{text}"}}]}}"#);
    for (row, flag, words) in [
        (&long_prompt, "", "far past the maximum context length; the limit is 1048576"),
        (&long_prompt, "--raw", "far past the maximum context length; the limit is 1048576"),
        (&long_message, "", "far past the maximum context length; the limit is 1048576"),
        (&"a".repeat(CAP), "", "it is over the limit of 16 MiB"),
    ] {
        workspace.write("in.jsonl", format!("{row}\n{PROMPTS}"));
        let args = format!("{GENERATE} --device cpu --max-tokens 1 --skip-bad-rows {flag}");
        let ran = capped(&workspace, CAP, &args).succeeds();
        assert!(ran.stderr.contains(words), "{ran:?}");
        assert_eq!(parse(&workspace.read("out.jsonl")).len(), 3);
        workspace.remove("out.jsonl");
    }
}

#[test]
fn a_rollout_line_is_refused_at_its_limit_however_long_it_is() {
    let workspace = Workspace::new();
    // Sparse, so it takes no disk.
    std::fs::File::create(workspace.path("out.jsonl")).unwrap().set_len(1 << 40).unwrap();
    for args in ["replay model out.jsonl", &format!("{GENERATE} --resume")] {
        capped(&workspace, 2048 * MIB + CAP, args).fails("over the limit of 1024 MiB");
    }
}
