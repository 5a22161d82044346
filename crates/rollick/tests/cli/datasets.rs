//! Prompts as JSON, CSV, TSV and gzip, and the flags that choose among rows and columns.
//! tests/test_parquet.py has Parquet.

use std::io::Write;

use flate2::write::GzEncoder;
use serde_json::{Value, json};

use crate::workspace::{GENERATE, PROMPTS, Ran, Workspace, column, parse, tokens};

const FLAGS: &str = "--seed 1 -n 2 --max-tokens 3";

const LINES: &str = r#"{"prompt": "a, b; c", "id": "007"}
{"prompt": "say \"café\"\nnow", "id": ""}
{"prompt": "[1] \\", "id": "1,5"}
"#;

const CSV: &str = "prompt,id\n\"a, b; c\",007\n\"say \"\"café\"\"\nnow\",\n[1] \\,\"1,5\"\n";
const TSV: &str = "prompt\tid\na, b; c\t007\n\"say \"\"café\"\"\nnow\"\t\n[1] \\\t1,5\n";
const SEMICOLONS: &str = "prompt;id\n\"a, b; c\";007\n\"say \"\"café\"\"\nnow\";\n[1] \\;1,5\n";

fn gzip(bytes: impl AsRef<[u8]>) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), flate2::Compression::default());
    encoder.write_all(bytes.as_ref()).unwrap();
    encoder.finish().unwrap()
}

fn run(workspace: &Workspace, name: &str, bytes: impl AsRef<[u8]>, flags: &str) -> Ran {
    workspace.write(name, bytes);
    workspace.run(&format!("generate model --input {name} --output out.jsonl {FLAGS} {flags}"))
}

/// The lines of a run, without `run`, whose digest is of the rows as they are spelt.
#[track_caller]
fn samples(workspace: &Workspace, name: &str, bytes: impl AsRef<[u8]>, flags: &str) -> Vec<Value> {
    run(workspace, name, bytes, flags).succeeds();
    let mut lines = parse(&workspace.read("out.jsonl"));
    workspace.remove("out.jsonl");
    lines.iter_mut().for_each(|line| line["run"] = Value::Null);
    lines
}

#[track_caller]
fn assert_refused(workspace: &Workspace, name: &str, bytes: &[u8], flags: &str, words: &str) {
    let ran = run(workspace, name, bytes, flags).fails(words);
    assert_eq!(ran.stderr.lines().count(), 1, "{ran:?}");
    assert!(!workspace.path("out.jsonl").exists());
}

fn array() -> String {
    format!("{:#}", Value::from(parse(LINES)))
}

#[test]
fn the_same_rows_give_the_same_samples_however_they_are_saved() {
    let workspace = Workspace::new();
    let clean = samples(&workspace, "in.jsonl", LINES, "");
    let windows = |text: &str| format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let utf16 = |text: &str| windows(text).encode_utf16().flat_map(u16::to_le_bytes).collect();
    let (start, last) = CSV.split_at(CSV.find("[1]").unwrap());
    let files: [(_, Vec<u8>); _] = [
        ("in.jsonl.gz", gzip(LINES)),
        ("parts.gz", [gzip(&LINES[..9]), gzip(&LINES[9..])].concat()),
        ("in.json", Value::from(parse(LINES)).to_string().into()),
        ("in.jsonl", windows(&array()).into()),
        ("in.json", utf16(&array())),
        ("in.json", parse(LINES).iter().map(|row| format!("{row:#}\n")).collect::<String>().into()),
        ("in.csv", CSV.into()),
        ("in.csv", LINES.into()),
        ("in", CSV.trim_end().into()),
        ("in.CSV.gz", gzip(format!("[draft]\n{CSV}"))),
        ("in.csv", windows(CSV).into()),
        ("in.csv", CSV.replace('\n', "\r").into()),
        ("in.csv", format!("sep=;\n{SEMICOLONS};\n;\n").into()),
        ("in.csv", format!("Prompt,\n,\n\n{start} \n,\n{last}").into()),
        ("in.csv", format!("{start}\u{feff}prompt,id\n{last}").into()),
        ("in.csv", CSV.replace("prompt,id", "Prompt ,id ").into()),
        (
            "in.csv",
            "prompt,id,\n\"a, b; c\",007,\n\"say \"\"café\"\"\nnow\",,\n[1] \\,\"1,5\",".into(),
        ),
        ("in.tsv", TSV.into()),
        ("in.txt", utf16(TSV)),
    ];
    for (name, bytes) in files {
        let text = String::from_utf8_lossy(&bytes);
        assert_eq!(samples(&workspace, name, &bytes, ""), clean, "{name}: {text}");
    }
}

#[test]
fn cells_may_hold_messages_ids_and_tools_as_json() {
    let workspace = Workspace::new();
    let table = r#"	prompt	messages	token_ids	tools
0	[{"role": "user", "content": "a"}]			
1		[{"role": "user", "content": "b"}]		[{"name": "f"}]
2			[5, 6]	
"#;
    let lines = samples(&workspace, "in.tsv", table, "");
    let lines: Vec<_> = lines.into_iter().step_by(2).collect();
    let prompts = json!([tokens("[user]a[bot]"), tokens("[tool]f[user]b[bot]"), [5, 6]]);
    assert_eq!(column(&lines, "prompt_token_ids"), prompts);
    assert_eq!(lines[2]["metadata"], json!({"column 1": "2"}));
}

#[test]
fn a_table_of_one_column_has_no_separator() {
    let lines = samples(&Workspace::new(), "in.csv", "sep=,\nprompt\na, b; c\n\"d, e\"\n", "");
    assert_eq!(lines[0]["prompt_token_ids"], json!(tokens("[user]a, b; c[bot]")));
    assert_eq!(lines[2]["prompt_token_ids"], json!(tokens("[user]d, e[bot]")));
}

#[test]
fn a_prompt_that_names_its_column_is_not_the_header() {
    let workspace = Workspace::new();
    let text = "Read the text, question, and options";
    for table in [format!("question\tid\n{text}\t1\nb\t2"), format!("question\n{text}\nb")] {
        let lines = samples(&workspace, "in.tsv", table, "--prompt-key question");
        assert_eq!(lines[0]["prompt_token_ids"], json!(tokens(&format!("[user]{text}[bot]"))));
    }
}

#[test]
fn an_array_s_values_reach_metadata_as_spelt_and_on_one_line() {
    let workspace = Workspace::new();
    let array = "[{\"prompt\": \"a\", \"x\": {\n \"a b\": [1.50,\n 18446744073709551616]\n}}]";
    run(&workspace, "in.json", array, "").succeeds();
    let metadata = r#""metadata":{"x":{"a b":[1.50,18446744073709551616]}}"#;
    assert_eq!(workspace.read("out.jsonl").matches(metadata).count(), 2);
}

#[test]
fn a_file_that_cannot_be_read_as_meant_gets_one_line_with_the_cause() {
    let workspace = Workspace::new();
    let mut flipped = gzip(LINES);
    let checksum = flipped.len() - 6;
    flipped[checksum] ^= 1;
    let endless = format!("prompt\n\"{}", "a\n".repeat(9 << 20));
    let huge = format!(r#"[{{"prompt": "{}"}}]"#, "a".repeat(16 << 20));
    let files: [(_, &[u8], _); _] = [
        ("in.gz", &flipped, "its gzip data is cut off or corrupt"),
        ("in.json", b"```json\n[]\n```", r#"line 1: it starts with "```json""#),
        ("in.json", b"[]", "has no rows"),
        ("in.json", br#"["a", "b"]"#, "line 1: each row must be an object"),
        ("in.json", b"[{\"prompt\": \"a\"},\n]", "line 2: JSON allows no comma before `]`"),
        ("in.json", br#"[{"prompt": "a"} {"prompt": "b"}]"#, "expected `,` or `]`"),
        ("in.json", b"[{\"prompt\": \"a\"}]\n[]", "line 2: there is more after the array's end"),
        ("in.json", b"[\n{\"prompt\": \"a\",\n \"x\": NaN}]", "line 3: column 7: JSON has no NaN"),
        ("in.json", br#"[{"prompt": "a"}, {"prompt": ""}]"#, "in.json, row 2: the prompt is empty"),
        ("in.json", huge.as_bytes(), "over the limit of 16 MiB"),
        ("in.csv", endless.as_bytes(), "over the limit of 16 MiB"),
        ("in.csv", b"prompt,id\n", "has no rows"),
        ("in.csv", b"Title\nq;id\na, b;1\nc;2\n", "with --prompt-key (it has `q`, `id`)"),
        ("in.csv", b"q,kind\na,prompt\nb,prompt\n", "either of two rows may be its header"),
        ("in.csv", b"prompt,id,id\na,1,2\n", "it has the key `id` twice"),
        ("in.csv", b"prompt,id\r\n\r\n\"a\nb\",1\r\nc,d,2\r\n", "line 5: it has 3 cells"),
        ("in.csv", b"prompt,id\ra,1\rb", "line 3: it has 1 cell and the header has 2"),
        ("in.csv", b"id,prompt\n1,a\n2,\"b\n3,c\n", "line 3: a cell starts with a quote"),
        ("in.tsv", b"prompt\tid\n\"Hi\" she said\t1\n", "line 2: a cell starts with a quote"),
        ("in.csv", b"id, prompt\n1, \"a\"\n", "a space comes before a cell's opening quote"),
        ("in.csv", b"prompt,id\na,1\ncaf\xe9,2\n", "line 3: `prompt`: byte 4 is not UTF-8"),
        ("in.csv", b"p\0r\0o\0m\0p\0t\0", "UTF-16 without a BOM"),
        ("in.csv", b"prompt,id\na,1\n,2\n", "line 3: it has no `prompt`: the value is empty"),
        ("in.csv", b"prompt\n\"[{'role': 'user', 'content': 'a'}]\"\n", "as Python prints them"),
    ];
    for (name, bytes, words) in files {
        assert_refused(&workspace, name, bytes, "", words);
    }
}

#[test]
fn a_cut_file_gets_one_line_that_says_so_and_nothing_is_written() {
    let workspace = Workspace::new();
    for (name, bytes) in [("in.json", array().into_bytes()), ("in.jsonl.gz", gzip(LINES))] {
        for cut in (2..bytes.len()).rev().step_by(7) {
            assert_refused(&workspace, name, &bytes[..cut], "--skip-bad-rows", "cut off");
        }
    }
    assert_refused(&workspace, "in.jsonl", &LINES.as_bytes()[..50], "", "cut off");
    assert_refused(&workspace, "in.csv", &CSV.as_bytes()[..32], "", "cut off");
}

#[test]
fn each_format_resumes_and_shards() {
    let workspace = Workspace::new();
    let clean = samples(&workspace, "in.jsonl", LINES, "");
    for (name, bytes) in
        [("in.json", array().into()), ("in.csv", CSV.into()), ("in.gz", gzip(LINES))]
    {
        assert_eq!(samples(&workspace, name, &bytes, "--shard 1/2"), clean[2..4]);
        run(&workspace, name, &bytes, "").succeeds();
        let whole = workspace.read("out.jsonl");
        workspace.write("out.jsonl", &whole.as_bytes()[..whole.len() / 2]);
        run(&workspace, name, &bytes, "--resume --limit 2").fails("--limit changed");
        run(&workspace, name, &bytes, "--resume").succeeds();
        assert_eq!(workspace.read("out.jsonl"), whole);
        workspace.remove("out.jsonl");
    }
}

#[test]
fn a_limit_gives_the_run_of_the_first_rows_and_reads_no_further() {
    let workspace = Workspace::new();
    let whole = workspace.generate(FLAGS);
    assert_eq!(workspace.generate(&format!("{FLAGS} --limit 9")), whole);
    workspace.write("in.jsonl", format!("{PROMPTS}no row\n"));
    assert_eq!(workspace.generate(&format!("{FLAGS} --limit 3")), whole);
    let shard = parse(&workspace.generate("--max-tokens 1 --limit 2 --shard 0/2"));
    assert_eq!(column(&shard, "record"), json!([0]));
    workspace.run(&format!("{GENERATE} --limit 0")).fails("at least 1");
}

#[test]
fn a_prompt_key_makes_the_usual_keys_metadata() {
    let workspace = Workspace::new();
    let rows = r#"{"q": "a", "prompt": "x"}
        {"q": [{"role": "user", "content": "b"}], "messages": []}
        {"q": [5, 6], "token_ids": [7]}"#;
    workspace.write("in.jsonl", rows);
    let lines = parse(&workspace.generate("--max-tokens 1 --prompt-key q"));
    let prompts = json!([tokens("[user]a[bot]"), tokens("[user]b[bot]"), [5, 6]]);
    assert_eq!(column(&lines, "prompt_token_ids"), prompts);
    let metadata = json!([{"prompt": "x"}, {"messages": []}, {"token_ids": [7]}]);
    assert_eq!(column(&lines, "metadata"), metadata);
    let words = "it has no `z`; name the prompt's column with --prompt-key (it has `q`, `prompt`)";
    workspace.run(&format!("{GENERATE} --prompt-key z")).fails(words);

    let renamed = CSV.replace("prompt", "Question");
    assert_eq!(
        samples(&workspace, "in.csv", renamed, "--prompt-key question"),
        samples(&workspace, "in.csv", CSV, "")
    );
}

#[test]
fn a_system_message_goes_first_or_the_row_is_refused() {
    let workspace = Workspace::new();
    let more = r#"{"messages": [{"role": "user", "content": "b"}]}
        {"messages": [{"content": "b"}]}"#;
    workspace.write("in.jsonl", format!("{PROMPTS}{more}"));
    let ran = workspace.run(&format!("{GENERATE} --system S")).fails("3 bad rows");
    assert!(ran.stderr.contains("line 2: it has a system message, and --system gives another"));
    assert!(ran.stderr.contains("line 3: --system needs the chat template"));
    assert!(ran.stderr.contains("line 5: messages[0]: `role` must be a string"));

    let lines = parse(&workspace.generate("--system S --skip-bad-rows --max-tokens 1"));
    let prompts = [tokens("[system]S[user]café ☕[bot]"), tokens("[system]S[user]b[bot]")];
    assert_eq!(column(&lines, "prompt_token_ids"), json!(prompts));

    let print = |flags| workspace.run(&format!("generate model --seed 1 --max-tokens 8 {flags}"));
    assert_eq!(
        print("--system S --prompt a").succeeds().stdout,
        print("--raw --prompt [system]S[user]a[bot]").succeeds().stdout
    );
    print("--system S --raw --prompt a").fails("cannot be used with");
}

#[test]
fn a_gzipped_rollout_file_replays() {
    let workspace = Workspace::new();
    workspace.write("out.jsonl.gz", gzip(workspace.generate(FLAGS)));
    assert!(workspace.run("replay model out.jsonl.gz").succeeds().stdout.contains("6 lines"));
}
