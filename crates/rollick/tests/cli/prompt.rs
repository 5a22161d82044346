//! `generate --prompt`.

use rollick::SamplingParams;

use crate::workspace::{Workspace, sample, tokens};

#[test]
fn the_samples_of_the_rendered_prompt_are_printed_with_their_seeds() {
    let workspace = Workspace::new();
    let engine = workspace.engine();
    for (flags, prompt) in [
        ("", "[user]hi[bot]"),
        ("--raw", "hi"),
        (r#"--chat-template-kwargs {"speaker":"ai"}"#, "[user]hi[ai]"),
    ] {
        let expected = [7, 8].map(|seed| {
            let params = SamplingParams {
                seed: Some(seed),
                max_tokens: Some(6),
                ignore_eos: true,
                ..Default::default()
            };
            let (_, text) = sample(&engine, tokens(prompt), params);
            format!("--- sample {} (seed {seed}, 6 tokens, cut at the limit)\n{text}\n\n", seed - 7)
        });
        let command = "generate model --prompt hi -n 2 --seed 7 --max-tokens 6 --ignore-eos";
        let ran = workspace.run(&format!("{command} {flags}")).succeeds();
        assert_eq!(ran.stdout, expected.concat());
        assert!(ran.stderr.contains("12 tokens in ") && ran.stderr.contains("tokens/s"), "{ran:?}");
    }
}

#[test]
fn a_drawn_seed_is_printed_and_gives_the_samples_again() {
    let workspace = Workspace::new();
    let command = "generate model --prompt hi --max-tokens 6";
    let [first, second] = [(); 2].map(|()| workspace.run(command).succeeds());
    assert_ne!(first.stdout, second.stdout);
    let seed = first.stderr.split_once("--seed ").unwrap().1.split(' ').next().unwrap();
    assert_eq!(workspace.run(&format!("{command} --seed {seed}")).stdout, first.stdout);
}

#[test]
fn a_model_without_a_chat_template_needs_raw() {
    let workspace = Workspace::new();
    workspace.remove("model/chat_template.jinja");
    workspace.run("generate model --prompt hi").fails("with --raw");
    workspace.run("generate model --prompt hi --raw --max-tokens 2").succeeds();
}

#[test]
fn a_prompt_that_fills_the_context_is_refused() {
    Workspace::new().run("generate model --prompt hello --raw --max-model-len 6").fails(
        "the prompt has 6 tokens, which leaves no room: the maximum context length is 6 tokens",
    );
}
