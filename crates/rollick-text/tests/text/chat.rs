use rollick_text::{ChatOptions, Messages, TextError};
use serde_json::{Value, json};

use crate::folder::*;

fn run(template: &str, messages: &[Value], options: &ChatOptions) -> Result<String, TextError> {
    load(byte_level(), &[("chat_template.jinja", json!(template))]).render_chat(messages, options)
}

fn with_kwargs(template: &str, kwargs: Value) -> Result<String, TextError> {
    let options = ChatOptions { kwargs: kwargs.as_object().unwrap().clone(), ..Default::default() };
    run(template, &[json!({"role": "user", "content": "hi"})], &options)
}

fn render(template: &str) -> String {
    with_kwargs(template, json!({})).unwrap()
}

/// The second message, as the template sees it.
fn seen(message: Value) -> Result<Value, TextError> {
    let messages = [json!({"role": "system"}), message];
    let text = run("{{ messages[1] | tojson }}", &messages, &Default::default())?;
    Ok(serde_json::from_str(&text).unwrap())
}

#[test]
fn a_template_that_writes_bos_gives_one_bos() {
    let config = json!({"bos_token": "<s>", "chat_template": "{{ bos_token }}x"});
    let tokenizer = load(byte_level(), &[("tokenizer_config.json", config)]);
    let chat = tokenizer.encode_chat(&[json!({"role": "user"})], &Default::default()).unwrap();
    assert_eq!(chat, [BOS, b'x'.into()]);
    assert_eq!(chat, tokenizer.encode("x", true).unwrap());
}

#[test]
fn templates_behave_as_in_python() {
    for (template, expected) in [
        ("  {% if add_generation_prompt %}\r\na\r\n  {% endif %}\nb\n", "a\nb"),
        ("{% for i in range(9) %}{% if i == 2 %}{% break %}{% endif %}{{ i }}{% endfor %}", "01"),
        ("{{ 'a<b'.split('<')[-1].upper() }}{{ messages[0].get('x', '<') }}", "B<"),
        (
            "{{ [true, none, 'a', {'k': 1.0}] }} {{ 0.00001 }}",
            "[True, None, 'a', {'k': 1.0}] 1e-05",
        ),
        ("{{ tools is iterable }} {{ 'a' is sequence }} {{ documents }}", "False True None"),
        ("{{ ' a\x1f' | trim }}{{ '\x1cb '.strip() }}", "ab"),
        ("{{ strftime_now('%Y-%m-%d') | length }}", "10"),
        ("a {%- generation %}\nb\n  {% endgeneration -%} c", "ab\nc"),
        ("{{ '{% generation %}' }}", "{% generation %}"),
        ("{% raw %}{% generation %}{% endraw %}", "{% generation %}"),
    ] {
        assert_eq!(render(template), expected, "{template}");
    }
}

#[test]
fn tojson_writes_what_python_writes() {
    let value = json!({"z": ["<é😀>'\n", 1e-7, 1e16], "a": {}});
    for (arguments, expected) in [
        ("", r#"{"z": ["<é😀>'\n", 1e-07, 1e+16], "a": {}}"#),
        ("indent=1", "{\n \"z\": [\n  \"<é😀>'\\n\",\n  1e-07,\n  1e+16\n ],\n \"a\": {}\n}"),
        (
            "ensure_ascii=true, sort_keys=true, separators=(',', ':')",
            r#"{"a":{},"z":["<\u00e9\ud83d\ude00>'\n",1e-07,1e+16]}"#,
        ),
    ] {
        let template = format!("{{{{ v | tojson({arguments}) }}}}");
        assert_eq!(with_kwargs(&template, json!({"v": value})).unwrap(), expected);
    }
}

#[test]
fn raise_exception_reaches_the_caller() {
    let template = "{% macro m() %}{{ raise_exception('take turns') }}{% endmacro %}{{ m() }}";
    assert_fails(with_kwargs(template, json!({})), "refused the conversation: take turns");
}

#[test]
fn a_runaway_template_is_stopped() {
    let loops = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}";
    assert_fails(with_kwargs(loops, json!({})), "work limit");
    assert_fails(
        with_kwargs("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", json!({})),
        "recursion",
    );
}

#[test]
fn message_text_is_never_evaluated() {
    let message = json!({"role": "user", "content": "{{ 1 + 1 }}{% generation %}\r\n"});
    assert_eq!(seen(message.clone()).unwrap(), message);
}

#[test]
fn text_parts_are_joined_by_newlines() {
    let parts = json!([{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]);
    assert_eq!(seen(json!({"role": "user", "content": parts})).unwrap()["content"], "a\nb");
}

#[test]
fn tool_arguments_in_a_string_arrive_as_an_object() {
    let malformed = ["", "{\"x\": ", "[1]", "null"].map(|arguments| (arguments, json!({})));
    for (arguments, expected) in [(r#"{"x": 1}"#, json!({"x": 1}))].into_iter().chain(malformed) {
        let calls = json!([{"function": {"arguments": arguments}}, {"arguments": arguments}]);
        let message = seen(json!({"role": "assistant", "tool_calls": calls})).unwrap();
        let calls = json!([{"function": {"arguments": expected}}, {"arguments": expected}]);
        assert_eq!(message["tool_calls"], calls);
    }
}

#[test]
fn tool_arguments_keep_their_order_and_digits() {
    let digits = "-123456789012345678901234567890123456789012";
    let object = format!(r#"{{"z": [{digits}, 1.0, 1e999, "\ud83d"], "a": {{"k": null}}}}"#);
    let template = "{% set a = messages[0].tool_calls[0].arguments %}{{ a | tojson }} {{ a.z[0] }}";
    for arguments in [object.clone(), json!(object).to_string()] {
        let json = format!(r#"[{{"role": "a", "tool_calls": [{{"arguments": {arguments}}}]}}]"#);
        let messages: Messages = serde_json::from_str(&json).unwrap();
        let text = run(template, &messages, &Default::default()).unwrap();
        assert_eq!(text, format!("{object} {digits}"));
    }
}

#[test]
fn an_object_of_arguments_that_is_too_deep_is_refused_and_not_emptied() {
    let deep = format!("{}1{}", r#"{"x": "#.repeat(200), "}".repeat(200));
    let json = format!(r#"[{{"role": "a", "tool_calls": [{{"arguments": {deep}}}]}}]"#);
    let error = serde_json::from_str::<Messages>(&json).unwrap_err();
    assert!(error.to_string().contains("recursion limit"), "{error}");
}

#[test]
fn a_developer_is_the_system_to_a_template_without_that_role() {
    let messages = [json!({"role": "developer"})];
    for (template, role) in [("", "system"), ("{% if x == 'developer' %}{% endif %}", "developer")]
    {
        let template = format!("{template}{{{{ messages[0].role }}}}");
        assert_eq!(run(&template, &messages, &Default::default()).unwrap(), role);
    }
}

#[test]
fn null_fields_are_dropped_and_reasoning_gets_its_usual_names() {
    assert_eq!(
        seen(
            json!({"role": "a", "content": null, "name": null, "tool_calls": [], "reasoning": "r"})
        )
        .unwrap(),
        json!({"role": "a", "content": "", "reasoning": "r", "thinking": "r", "reasoning_content": "r"}),
    );
}

#[test]
fn a_bad_message_is_named_by_its_index() {
    for (message, words) in [
        (json!("hi"), "a message must be an object"),
        (json!({"role": 1}), "`role`"),
        (json!({"role": "user", "content": 1}), "`content`"),
        (json!({"role": "user", "content": [1]}), "content[0]: a part must"),
        (
            json!({"role": "user", "content": [{"type": "image_url"}]}),
            "content[0]: parts of type `image_url`",
        ),
        (json!({"role": "a", "tool_calls": [1]}), "tool_calls[0]: a tool call must be"),
    ] {
        assert_fails(seen(message), &format!("messages[1]: {words}"));
    }
    assert_fails(run("", &[], &Default::default()), "`messages` is empty");
}

#[test]
fn a_kwarg_that_the_template_can_read_is_accepted() {
    for (template, expected) in [
        ("{% set mode = mode | default('off') %}{{ mode }}", "on"),
        ("{{ mode[1:] }}", "n"),
        ("{% if tools %}{{ mode }}{% endif %}", ""),
    ] {
        assert_eq!(with_kwargs(template, json!({"mode": "on"})).unwrap(), expected);
    }
}

#[test]
fn a_kwarg_that_is_unread_or_reserved_is_refused() {
    let template = "{% for m in messages %}{{ m.content }}{% endfor %}";
    assert_fails(with_kwargs(template, json!({"think": true})), "never reads `think`");
    assert_fails(with_kwargs(template, json!({"m": 1})), "never reads `m`");
    for name in ["messages", "tools", "add_generation_prompt", "raise_exception"] {
        assert_fails(with_kwargs(template, json!({name: []})), &format!("`{name}` cannot be"));
    }
}

#[test]
fn tools_that_are_unread_or_malformed_are_refused() {
    let with_tools = |tools| {
        let options = ChatOptions { tools: Some(tools), ..Default::default() };
        run("x", &[json!({"role": "user"})], &options)
    };
    assert_fails(with_tools(vec![json!({})]), "never reads `tools`");
    assert_fails(with_tools(vec![json!({}), json!(1)]), "tools[1]");
    assert_eq!(with_tools(vec![]).unwrap(), "x");
}

#[test]
fn no_expression_overflows_the_stack() {
    for (start, step, end) in [
        ("{{ 1", " + 1", " }}"),
        ("{{ x", " ~ x", " }}"),
        ("{{ x", " or x", " }}"),
        ("{{ 1", " | string", " }}"),
        ("{{ 'a'", "[0]", " }}"),
        ("{{ 1", " if 1", " }}"),
        ("{{ ", "1 if x else ", "1 }}"),
        ("{{ ", "-", "1 }}"),
        ("{{ ", "not ", "x }}"),
        ("{% if x %}", "{% elif x %}", "{% endif %}"),
        (
            "{% set x = 1 %}",
            "{% set x = [[[[[[[[[[[[[[[[x]]]]]]]]]]]]]]]] %}",
            "{{ x }}{{ x.y.z }}",
        ),
    ] {
        let run = |steps| with_kwargs(&format!("{start}{}{end}", step.repeat(steps)), json!({}));
        assert_fails(run(20_000), "over 16384 operators");
        let too_long = |result: &Result<_, TextError>| {
            result.as_ref().is_err_and(|error| error.to_string().contains("over 16384"))
        };
        // The longest that passes the limit may give a text or an error, if only it returns.
        let longest = [16_000, 4_000, 800].into_iter().map(run).find(|result| !too_long(result));
        assert!(longest.is_some(), "{step}");
    }
    assert_eq!(render(&format!("{{{{ 1{} }}}}", " + 1".repeat(999))), "1000");
}

#[test]
fn no_value_that_a_loop_nests_overflows_the_stack() {
    let repeat = |body: &str| {
        let start = "{% set ns = namespace(x=[1], y=1) %}{% for _ in range(90000) %}";
        with_kwargs(&format!("{start}{{%- set {body} -%}}{{% endfor %}}{{{{ ns.x }}}}"), json!({}))
    };
    for body in [
        "ns.x = [ns.x]",
        "ns.x = {'a': ns.x}",
        "ns.x = namespace(a=ns.x)",
        "ns.y, ns.x = 1, (ns.x, 1)",
        "ns.x = ns",
    ] {
        assert_fails(repeat(body), "nested over 256 deep");
    }
    assert_eq!(repeat("ns.x = ns.x[:]").unwrap(), "[1]");
    let spaces = "{% set ns = namespace() %} a {%- set ns.x = '%}' -%} b\n {% set ns.y = 1 %}\nc";
    assert_eq!(render(&format!("{spaces}{{{{ ns.x }}}}")), " ab\nc%}");
}
