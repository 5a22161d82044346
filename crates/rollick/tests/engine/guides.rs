//! Grammars, bad words and thinking budgets, on a model whose tokens are bytes.

use std::collections::BTreeSet;

use rollick::{
    Completion, Engine, EngineConfig, EngineError, FinishReason, LogprobsMode, Request,
    SamplingParams, Speculation,
};
use rollick_model::testing::TinyModel;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{Folder, cache_for, config, model, on_cuda, sample, size, up_to};

const EOS: u32 = 257;

fn folder() -> Folder {
    let (dir, mut overrides) = (TempDir::new().unwrap(), model(json!({})));
    (overrides["eos_token_id"], overrides["head_dim"]) = (EOS.into(), 64.into());
    let model = TinyModel::with_tokenizer(dir.path(), 3, overrides);
    Folder(dir, model)
}

fn ids(text: &str) -> Vec<u32> {
    text.bytes().map(u32::from).collect()
}

fn text(sample: &Completion) -> String {
    let bytes = sample.token_ids().into_iter().filter(|&id| id != EOS).flat_map(|id| match id {
        256 => b"<s>".to_vec(),
        byte => vec![byte as u8],
    });
    String::from_utf8_lossy(&Vec::from_iter(bytes)).into()
}

fn held_to(structure: Value, n: u32) -> SamplingParams {
    let structured_outputs = Some(serde_json::from_value(structure).unwrap());
    SamplingParams { n, structured_outputs, ..up_to(60) }
}

/// The texts of samples that must all end by themselves.
fn texts(engine: &Engine, params: SamplingParams) -> BTreeSet<String> {
    let samples = sample(engine, &ids("Go"), SamplingParams { temperature: 30.0, ..params });
    assert!(samples.iter().all(|own| own.finish_reason == FinishReason::Stop));
    samples.iter().map(text).collect()
}

#[test]
fn each_kind_of_grammar_gives_its_whole_language_and_nothing_else() {
    let engine = folder().engine();
    let flag =
        json!({"properties": {"é": {"enum": [1, null]}}, "required": ["é"], "type": "object"});
    let closed = json!({"json": flag, "disable_any_whitespace": true, "disable_additional_properties": true});
    let gbnf = "# a comment\nroot ::= my-word\n  | \"\\\"/\\x41\" [b-c]\nmy-word ::= \"x\"{1,2}";
    let cases: [(Value, &[&str]); 5] = [
        (json!({"choice": ["a", "ab", "\"\n/"]}), &["a", "ab", "\"\n/"]),
        (json!({"regex": "[0-1]/?"}), &["0", "0/", "1", "1/"]),
        (closed, &[r#"{"é":1}"#, r#"{"é":null}"#]),
        (json!({"grammar": "start: \"(\" one \")\"\none: \"a\" | \"b\""}), &["(a)", "(b)"]),
        (json!({"grammar": gbnf}), &["x", "xx", "\"/Ab", "\"/Ac"]),
    ];
    for (structure, language) in cases {
        let expected = language.iter().map(|&own| own.into()).collect();
        assert_eq!(texts(&engine, held_to(structure, 48)), expected);
    }
    let nested = json!({"grammar": "root ::= \"(\" root \")\" | leaf\nleaf ::= [xy]"});
    let found = texts(&engine, held_to(nested, 24));
    assert!(found.iter().all(|own| own.matches('(').count() == own.matches(')').count()));
    assert!(found.iter().any(|own| own.starts_with("((")), "{found:?}");
}

#[test]
fn a_recursive_grammar_takes_just_its_own_texts() {
    let engine = folder().engine();
    let gbnf = |text: &str| json!({"grammar": text});
    let sums = "root ::= e \"\\n\"\ne ::= n | \"(\" e \")\" ws\nn ::= [0-9] ws\nws ::= [ \\n]*";
    let names = "root ::= name \"_id\" | \"(\" root \")\"\nname ::= [a-z_]+";
    let tags = "root ::= \"<a>\" 1st \"</a>\" root?\n1st ::= .* \"c\"{0} \"d\"+?";
    let chain = json!({"type": "object", "properties": {"a": {"anyOf": [{"$ref": "#"}, {"type": "null"}]}}});
    for (structure, text, is_whole) in [
        (gbnf(sums), "1\n", true),
        (gbnf(sums), "(1 )\n\n", true),
        (gbnf(sums), "(1\n", false),
        (gbnf(names), "(user_id)", true),
        (gbnf(names), "user_i", false),
        (gbnf(tags), "<a>é\n</a><a></a>", true),
        (json!({"json": chain}), r#"{"a": {"a": null}}"#, true),
        (json!({"json": chain}), r#"{"a": {"a": null}"#, false),
    ] {
        let mut params = SamplingParams { return_sampling_mask: true, ..held_to(structure, 1) };
        params.structured_outputs.as_mut().unwrap().begun_tokens = text.len() as u32;
        params.max_tokens = Some(1);
        let mask = &sample(&engine, &ids(text), params)[0].tokens[0].mask;
        assert_eq!(mask.contains(&EOS), is_whole, "{text}");
    }
}

#[test]
fn processed_logprobs_and_masks_describe_the_grammar_and_raw_ones_do_not() {
    let engine = folder().engine();
    let params = SamplingParams {
        return_sampling_mask: true,
        logprob_token_ids: ids("abcd"),
        ..held_to(json!({"regex": "[a-c]x?"}), 1)
    };
    let in_mode = |logprobs_mode| {
        sample(&engine, &ids("Go"), SamplingParams { logprobs_mode, ..params.clone() }).remove(0)
    };
    let (raw, processed) = (in_mode(LogprobsMode::Raw), in_mode(LogprobsMode::Processed));
    assert_eq!(raw.token_ids(), processed.token_ids());
    assert_eq!(raw.tokens[0].mask, ids("abc"));
    assert_eq!(raw.tokens[1].mask, [b'x'.into(), EOS]);
    let (raw, processed) =
        (&raw.details[0].token_id_logprobs, &processed.details[0].token_id_logprobs);
    let total = raw[..3].iter().map(|own| own.exp()).sum::<f32>().ln();
    assert!((0..3).all(|id| (raw[id] - total - processed[id]).abs() < 1e-5));
    assert!(raw[3].is_finite() && processed[3] == f32::NEG_INFINITY);
}

/// Repetitive enough that drafts are found, and often forbidden.
fn mixed_requests() -> Vec<Request> {
    let list = json!({"regex": "(ab[cd],){4}(ab[de];){4}"});
    let thinking = json!({"regex": "(ab){6,}", "after_thinking": true});
    let all = [
        held_to(list, 3),
        SamplingParams { n: 2, ignore_eos: true, ..up_to(30) },
        SamplingParams { thinking_token_budget: Some(5), top_k: 9, ..held_to(thinking, 2) },
        SamplingParams {
            allowed_token_ids: Some(ids("ab")),
            bad_words: vec!["aba".into()],
            ..up_to(30)
        },
    ];
    let request = |params| {
        let params = SamplingParams { return_entropy: true, ..params };
        Request::new(ids("abc,abc,abd;abab <think>"), params)
    };
    all.map(request).into()
}

#[test]
fn guided_samples_have_the_same_bits_under_any_schedule() {
    let folder = folder();
    let plain = EngineConfig { speculation: Speculation::Off, decode_steps: size(1), ..config() };
    let alone = folder.load(&EngineConfig { max_num_seqs: size(1), ..plain });
    let run = |engine: &Engine| -> Vec<_> {
        let pending =
            Vec::from_iter(mixed_requests().into_iter().map(|own| engine.submit(own).unwrap()));
        pending.into_iter().map(|own| own.wait().unwrap().completions).collect()
    };
    let expected = run(&alone);
    let with = |speculation| folder.load(&EngineConfig { speculation, ..config() });
    assert_eq!(run(&with(Speculation::Off)), expected);
    for mode in ["always", "always-wrong"].into_iter().take(if on_cuda() { 1 } else { 2 }) {
        let engine = with(mode.parse().unwrap());
        assert_eq!(run(&engine), expected);
        let drafts = engine.stats().drafted_tokens > 0;
        assert_eq!(drafts, alone.info().state_cache_tokens == 0, "{mode}");
    }
    let kv_cache_tokens = cache_for(&alone, 128);
    let tight = folder.load(&EngineConfig {
        kv_cache_tokens,
        max_num_batched_tokens: size(8),
        max_num_seqs: size(8),
        ..config()
    });
    assert_eq!(run(&tight), expected);
    // A hybrid's states leave room for only one sample at a time.
    assert!(tight.stats().preemptions > 0 || alone.info().state_cache_tokens > 0);
}

#[test]
fn a_sample_goes_on_from_any_of_its_tokens() {
    let engine = folder().engine();
    let structure = |begun: usize| json!({"regex": "[a-z]{3}-[0-9]{3}", "begun_tokens": begun});
    let go_on = |begun: &[u32]| {
        let params =
            SamplingParams { thinking_token_budget: Some(3), ..held_to(structure(begun.len()), 1) };
        engine.generate(Request::new([&ids("<think>"), begun].concat(), params))
    };
    let whole = go_on(&[]).unwrap().completions.remove(0);
    for cut in 1..whole.tokens.len() {
        let rest = go_on(&whole.token_ids()[..cut]).unwrap().completions.remove(0);
        assert_eq!(
            (&rest.tokens[..], &rest.details[..]),
            (&whole.tokens[cut..], &whole.details[cut..])
        );
    }
    assert!(go_on(&ids("</think>7")).unwrap_err().to_string().contains("begun_tokens"));
}

#[test]
fn a_budget_forces_the_closing_tag_and_marks_it() {
    let engine = folder().engine();
    // The thinking in the prompt counts, and so does the start of a tag that the model wrote itself.
    for (prompt, budget, free, tag) in [
        ("<think>", 4, 4, "</think>"),
        ("Say </think>. AI: <think>\nab", 4, 1, "</think>"),
        ("Use <think> tags.", 0, 14, ""),
        ("<think>a</th", 0, 0, "ink>"),
        ("<think></think>", 0, 14, ""),
    ] {
        let params =
            SamplingParams { thinking_token_budget: Some(budget), ignore_eos: true, ..up_to(14) };
        let own = sample(&engine, &ids(prompt), params).remove(0);
        let forced = Vec::from_iter((0..14).filter(|&at| own.details[at].forced));
        assert_eq!(forced, Vec::from_iter(free..free + tag.len()), "{prompt}");
        assert_eq!(own.token_ids()[free..free + tag.len()], ids(tag));
    }
}

#[test]
fn a_grammar_starts_after_the_thinking_that_the_model_opens() {
    let engine = folder().engine();
    let params = held_to(json!({"choice": ["<ta>", "b"]}), 1);
    let found = texts(&engine, SamplingParams { thinking_token_budget: Some(0), n: 128, ..params });
    let expected = ["<ta>", "b", "<think></think><ta>", "<think></think>b"];
    assert_eq!(found, expected.map(String::from).into());
}

#[test]
fn a_bad_word_is_never_completed() {
    let engine = folder().engine();
    let free =
        SamplingParams { n: 8, allowed_token_ids: Some(ids("abc")), temperature: 3.0, ..up_to(24) };
    let all = |params| {
        sample(&engine, &ids("a"), params).iter().map(|own| format!("a{} ", text(own))).collect()
    };
    let (without, with): (String, String) = (
        all(free.clone()),
        all(SamplingParams { bad_words: vec!["ab".into(), "cca".into()], ..free }),
    );
    assert!(without.contains("ab") && without.contains("cca"));
    assert!(
        !with.contains("ab") && !with.contains("cca") && with.contains("cb") && with.contains("ca")
    );
}

#[test]
fn min_tokens_holds_until_the_grammar_has_nothing_else() {
    let engine = folder().engine();
    let at_least =
        |min_tokens| SamplingParams { min_tokens, ..held_to(json!({"regex": "a{1,4}"}), 24) };
    assert_eq!(texts(&engine, at_least(3)), ["aaa".into(), "aaaa".into()].into());
    assert_eq!(texts(&engine, at_least(9)), ["aaaa".into()].into());
    let endless = SamplingParams { ignore_eos: true, max_tokens: Some(7), ..at_least(4) };
    assert_eq!(sample(&engine, &[1], endless)[0].token_ids()[3..], [b'a'.into(), EOS, EOS, EOS]);
}

#[test]
fn masks_that_leave_no_token_fail_their_own_request() {
    let engine = folder().engine();
    let stuck =
        SamplingParams { bad_words: vec!["bc".into()], ..held_to(json!({"regex": "abc"}), 2) };
    let [stuck, other] = [stuck, held_to(json!({"regex": "abcd"}), 1)]
        .map(|params| engine.submit(Request::new(vec![1], params)).unwrap());
    assert!(matches!(stuck.wait(), Err(EngineError::DeadEnd(_))));
    assert_eq!(text(&other.wait().unwrap().completions[0]), "abcd");
}

#[test]
fn a_bad_grammar_is_refused_with_its_cause() {
    let engine = folder().engine();
    let chain = (0..990).map(|rule| format!("a{rule} ::= a{}\n", rule + 1)).collect::<String>();
    let refs =
        (0..5000).map(|own| (format!("a{own}"), json!({"$ref": format!("#/$defs/a{}", own + 1)})));
    for (structure, words) in [
        (json!({}), "exactly one"),
        (json!({"regex": "a", "choice": ["a"]}), "exactly one"),
        (json!({"choice": []}), "empty choice"),
        (json!({"regex": "(a"}), "unclosed group"),
        (json!({"regex": "a", "disable_any_whitespace": true}), "no JSON"),
        (json!({"regex": "a".repeat(300_000)}), "the limit is 262144"),
        (json!({"regex": "(".repeat(8000)}), "cannot be compiled"),
        (json!({"regex": "a?".repeat(20_000)}), "over 8192 bytes"),
        (json!({"json": {"enum": [9007199254740993u64]}}), "2^53"),
        (json!({"json": {"$ref": "#"}}), "no token can go on"),
        (json!({"grammar": format!("root ::= {}", "(".repeat(99_000))}), "nests over"),
        (json!({"json": "{"}), "not JSON"),
        (json!({"json": "[".repeat(100_000)}), "recursion limit"),
        (json!({"json": {"type": "array", "uniqueItems": true}}), "uniqueItems"),
        (json!({"json": {"type": "integer", "minimum": 2, "maximum": 1}}), "minimum"),
        (json!({"json": {"$ref": "file:///schema.json"}}), "$ref"),
        (
            json!({"json": {"$ref": "#/$defs/a0", "$defs": Value::from_iter(refs)}}),
            "cannot be compiled",
        ),
        (json!({"grammar": "start: nothing"}), "nothing"),
        (json!({"grammar": "root ::= nothing"}), "no rule \"nothing\""),
        (json!({"grammar": "root ::= \"a\"\nb ::= \"b"}), "line 2"),
        (json!({"grammar": format!("root ::= a0\n{chain}a990 ::= )")}), "stray `)` in line 992"),
    ] {
        let error = engine.check(Request::new(vec![1], held_to(structure, 1))).unwrap_err();
        assert_eq!(error.param, "structured_outputs");
        assert!(error.problem.contains(words) && error.problem.len() < 600, "{words}: {error}");
    }
    // Whether or not so long a chain is taken, it must not overflow a stack.
    let chain = (0..12_000).map(|rule| format!("A{rule}: A{}\n", rule + 1)).collect::<String>();
    let long = json!({"grammar": format!("start: A0\n{chain}A12000: \"a\"")});
    _ = engine.check(Request::new(vec![1], held_to(long, 1)));
    assert_eq!(texts(&engine, held_to(json!({"regex": "a"}), 1)), ["a".into()].into());
}
