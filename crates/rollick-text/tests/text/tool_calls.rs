//! Replies with thinking and calls, whole and cut into pieces.

use fastrand::Rng;
use rollick_text::ToolFormat::{Hermes, Llama3, MistralArgs, MistralList, QwenXml};
use rollick_text::{ReasoningStream, ToolCallStream, ToolFormat};
use serde_json::{Map, Value, json};

/// Thinking, content, and each call's name and arguments.
type Reply = (String, String, Vec<(String, String)>);

fn tool(name: &str, parameters: Value) -> Value {
    json!({"function": {"name": name, "parameters": parameters}})
}

fn read(format: ToolFormat, tools: &[Value], begun: &str, pieces: &[String]) -> Reply {
    let mut reasoning = ReasoningStream::new(begun, false);
    let (mut calls, mut reply) = (ToolCallStream::new(format, tools.into()), Reply::default());
    for (index, piece) in pieces.iter().enumerate() {
        let last = index + 1 == pieces.len();
        let (thinking, answer) = reasoning.push(piece, last);
        let (content, found) = calls.push(&answer, last);
        reply.0 += &thinking;
        reply.1 += &content;
        reply.2.extend(found.into_iter().map(|call| (call.name, call.arguments)));
    }
    reply
}

fn cut(text: &str, rng: &mut Rng) -> Vec<String> {
    let (mut chars, longest) = (text.chars().peekable(), 1 << rng.u32(..5));
    let mut pieces = vec![String::new()];
    while chars.peek().is_some() {
        pieces.push(chars.by_ref().take(rng.usize(..=longest)).collect());
    }
    pieces
}

/// Reads the text whole, and checks that pieces give the same.
#[track_caller]
fn read_all_ways(format: ToolFormat, tools: &[Value], begun: &str, text: &str) -> Reply {
    let (whole, mut rng) = (read(format, tools, begun, &[text.into()]), Rng::with_seed(0));
    for _ in 0..8 {
        let pieces = cut(text, &mut rng);
        assert_eq!(read(format, tools, begun, &pieces), whole, "{pieces:?}");
    }
    whole
}

#[track_caller]
fn check(format: ToolFormat, text: &str, content: &str, calls: &[(&str, &str)]) {
    let (_, got, found) = read_all_ways(format, &[tool("a", json!({}))], "", text);
    let found: Vec<_> = found.iter().map(|(name, json)| (name.as_str(), json.as_str())).collect();
    assert_eq!((got.as_str(), found.as_slice()), (content, calls));
}

const TRICKY: &str = "a|é|😀| |\n|\"|\\|{|}|[|]|;|12|None|<|>|<tool_call>|</tool_call>|<think>|\
    </function>|</parameter>.|<parameter=x>|<function=a>|[TOOL_CALLS]|[ARGS]|<|python_tag";

fn text_of(words: &str, rng: &mut Rng) -> String {
    let words: Vec<_> = words.split('|').collect();
    (0..rng.usize(..7)).map(|_| words[rng.usize(..words.len())]).collect()
}

fn random_value(rng: &mut Rng, depth: u32) -> Value {
    let (len, inner) = (rng.usize(..3), depth + 1);
    match rng.u32(..if depth < 3 { 9 } else { 7 }) {
        0 => Value::Null,
        1 => rng.bool().into(),
        2 => rng.i64(..).into(),
        3 => (rng.f64() * 10f64.powi(rng.i32(-30..30))).into(),
        4..=6 => text_of(TRICKY, rng).into(),
        7 => (0..len).map(|_| random_value(rng, inner)).collect(),
        _ => (0..len).map(|_| (text_of(TRICKY, rng), random_value(rng, inner))).collect(),
    }
}

/// One of the many ways to say a value's type. `$defs` has a schema under each type's name.
fn random_schema(value: &Value, rng: &mut Rng) -> Value {
    let kind = match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    };
    let reference = json!({"$ref": format!("#/$defs/{kind}")});
    match rng.u32(..7) {
        0 => json!({"type": kind}),
        1 => json!({"type": [kind, "string"]}),
        2 => json!({"enum": [value]}),
        3 => json!({"const": value}),
        4 => json!({"oneOf": [{"type": "string"}, {"anyOf": [reference]}]}),
        5 => json!({"allOf": [reference]}),
        _ => reference,
    }
}

fn write_calls(format: ToolFormat, calls: &[(String, Value)], rng: &mut Rng) -> String {
    let pretty = rng.bool();
    let dump = |json: &Value| if pretty { format!("{json:#}") } else { json.to_string() };
    let parameter = |(key, value): (&String, &Value)| match value {
        Value::String(text) => format!("<parameter={key}>\n{text}\n</parameter>\n"),
        Value::Null if pretty => format!("<parameter={key}>\nNone\n</parameter>\n"),
        _ => format!("<parameter={key}>\n{}\n</parameter>\n", dump(value)),
    };
    let each = calls.iter().map(|(name, arguments)| match format {
        Hermes => {
            let call = dump(&json!({"name": name, "arguments": arguments}));
            format!("<tool_call>\n{call}\n</tool_call>")
        }
        QwenXml => {
            let all: String = arguments.as_object().unwrap().iter().map(parameter).collect();
            format!("<tool_call>\n<function={name}>\n{all}</function>\n</tool_call>")
        }
        Llama3 => dump(&json!({"name": name, "parameters": arguments})),
        MistralList => dump(&json!({"arguments": arguments, "name": name, "id": "abcdefghi"})),
        _ => format!("[TOOL_CALLS]{name}[ARGS]{}", dump(arguments)),
    });
    let each: Vec<_> = each.collect();
    match format {
        Llama3 => each.join("; "),
        MistralList => format!("[TOOL_CALLS] [{}]", each.join(", ")),
        _ => each.join("\n"),
    }
}

#[test]
fn random_calls_after_thinking_come_back_whole_or_streamed() {
    let kinds = ["null", "boolean", "number", "string", "array", "object"];
    let defs: Map<_, _> = kinds.map(|k| (k.into(), json!({"type": k}))).into_iter().collect();
    for seed in 0..1000 {
        let rng = &mut Rng::with_seed(seed);
        let format = [Hermes, QwenXml, Llama3, MistralList, MistralArgs][seed as usize % 5];
        let (mut tools, mut calls) = (Vec::new(), Vec::new());
        for name in ["get_é", "b.c-d", "e"].into_iter().take(rng.usize(1..=3)) {
            let fields = (0..rng.u32(..4)).map(|key| (format!("key {key}"), random_value(rng, 0)));
            let arguments: Map<_, _> = fields.collect();
            let schemas = arguments.iter().map(|(key, value)| (key, random_schema(value, rng)));
            tools.push(tool(name, json!({"properties": Value::from_iter(schemas), "$defs": defs})));
            calls.push((name.to_owned(), Value::Object(arguments)));
        }
        let draft = write_calls(format, &calls[..1], rng);
        let thinking = [text_of(TRICKY, rng), draft, text_of(TRICKY, rng)].join(".");
        let (begun, opening, thinking) = match rng.u32(..3) {
            0 => ("", String::new(), String::new()),
            1 => ("", format!("\n<think>.{thinking}</think>"), format!(".{thinking}")),
            _ => ("<think>\n", format!(".{thinking}</think>"), format!(".{thinking}")),
        };
        let mut content = text_of("I say |<tool_call> now |[TOOL_CALLS] or\n|é.|</tool_call>", rng);
        let mut text = write_calls(format, &calls, rng);
        if format == Llama3 && !content.is_empty() {
            text.insert_str(0, "<|python_tag|>");
        }
        text.insert_str(0, &(opening + &content));
        match rng.u32(..3) {
            0 => text = text.strip_suffix("</tool_call>").unwrap_or(&text).into(),
            1 => (text, content) = (text + " Done.", content + " Done."),
            _ => text += "\n",
        }

        let (thought, said, found) = read_all_ways(format, &tools, begun, &text);
        let parse = |(name, json): (_, String)| (name, serde_json::from_str(&json).unwrap());
        let found: Vec<(String, Value)> = found.into_iter().map(parse).collect();
        assert_eq!((thought, said, found), (thinking, content, calls), "{text}");
    }
}

#[test]
fn any_text_reads_the_same_in_pieces_and_without_a_call_loses_nothing() {
    let words = format!("{TRICKY}|</think>|</parameter>|{{\"name\":\"a\"}}|{{}}");
    for seed in 0..2000 {
        let rng = &mut Rng::with_seed(seed);
        let format = [Hermes, QwenXml, Llama3, MistralList, MistralArgs][seed as usize % 5];
        let text = text_of(&words, rng) + &text_of(&words, rng);
        let (_, content, calls) = read_all_ways(format, &[tool("a", json!({}))], "Well", &text);
        assert!(content == text || !calls.is_empty(), "{text:?} became {content:?}");

        let mut reasoning = ReasoningStream::new(["", "<think>"][seed as usize % 2], true);
        let mut parts = Vec::from_iter(cut(&text, rng).iter().map(|p| reasoning.push(p, false)));
        parts.push(reasoning.push("", true));
        assert_eq!(String::from_iter(parts.into_iter().map(|(a, b)| a + &b)), text);
    }
}

#[test]
fn json_calls_leave_the_text_around_them() {
    let text = "Olá <b>\n<tool_call>\n{\"name\": \"a\", \"arguments\": {\"x\": \"é\"}}\n</tool_call>\n\
                <tool_call>{\"name\": \"b\", \"arguments\": \"{\\\"y\\\": 1}\"}</tool_call>\n\
                <tool_call>{\"name\": \"c\"}</tool_call> done";
    let calls = [("a", r#"{"x": "é"}"#), ("b", r#"{"y": 1}"#), ("c", "{}")];
    check(Hermes, text, "Olá <b>\n done", &calls);
}

#[test]
fn numbers_keep_their_digits() {
    let arguments = r#"{"x":123456789012345678901234567890,"y":[1e999, -0, 0.10]}"#;
    let text = format!(r#"<tool_call>{{"name": "a", "arguments": {arguments}}}"#);
    check(Hermes, &text, "", &[("a", arguments)]);
    let text = "<tool_call><function=a><parameter=x>123456789012345678901234567890</parameter>\
                <parameter=y>[1e999, -0, 0.10]</parameter></function>";
    let tools = [tool("a", json!({"additionalProperties": true}))];
    assert_eq!(read_all_ways(QwenXml, &tools, "", text).2[0].1, arguments);
}

#[test]
fn what_is_not_a_whole_call_stays_content() {
    for (format, text) in [
        (Hermes, "<tool_call>{\"name\": 1}</tool_call>"),
        (Hermes, "<tool_call>[\"a\", {}]</tool_call>"),
        (Hermes, "a <tool_call>{\"name\": \"é"),
        (Hermes, "a <tool"),
        (QwenXml, "<tool_call><function=a><parameter=x>1</function></tool_call>"),
        (Llama3, " {\"name\": \"Ada\", \"parameters\": {}}"),
        (Llama3, "Like this: {\"name\": \"a\", \"parameters\": {}}"),
        (Llama3, " \n"),
        (MistralList, "[TOOL_CALLS] []"),
        (MistralArgs, "[TOOL_CALLS]a[ARGS][1]"),
    ] {
        check(format, text, text, &[]);
    }
}

#[test]
fn an_xml_value_is_text_unless_its_schema_allows_more() {
    let nullable = json!({"anyOf": [{"type": "string"}, {"type": "null"}]});
    for (schema, text, expected) in [
        (json!({"properties": {"x": nullable}}), "100", json!("100")),
        (json!({"properties": {"x": nullable}}), "None", json!(null)),
        (json!({"properties": {"x": {"type": "boolean"}}}), "True", json!(true)),
        (json!({"properties": {"x": {"type": "integer"}}}), "many", json!("many")),
        (json!({"properties": {"x": {"$ref": "#/properties/x"}}}), "2", json!(2)),
        (json!({"properties": {"x": {}}}), "\"a\"", json!("\"a\"")),
        (json!({"$ref": "#/A", "A": {"properties": {"x": {"type": "integer"}}}}), "2", json!(2)),
        (json!({"properties": {"x": {"$ref": "#/S"}}, "S": {"type": "string"}}), "2", json!("2")),
        (json!({}), "2", json!("2")),
    ] {
        let call = format!("<tool_call><function=a><parameter=x>\n{text}\n</parameter></function>");
        let (_, _, calls) = read_all_ways(QwenXml, &[tool("a", schema)], "", &call);
        assert_eq!(calls[0].1, json!({"x": expected}).to_string());
    }
}

#[test]
fn thinking_starts_with_the_reply_or_in_the_prompt() {
    for (begun, text, thinking, content) in [
        ("", "<think>a</thi", "a</thi", ""),
        ("", " a<think>b</think>", "", " a<think>b</think>"),
        ("<think>\n", "<think>a</think>b</think>", "a", "b</think>"),
        ("<think>So", " a</think>b", " a", "b"),
        ("<think>So</think>", "<think>a", "", "<think>a"),
    ] {
        let expected = (thinking.into(), content.into(), Vec::new());
        assert_eq!(read_all_ways(Hermes, &[], begun, text), expected);
    }
}

#[test]
fn a_tag_or_a_draft_in_the_thinking_leaves_the_real_call_alone() {
    for thought in ["I will use <tool_call> now", r#"<tool_call>{"name": "b"}</tool_call>"#] {
        for end in ["</tool_call>", ""] {
            let text = format!(r#"<think>{thought}</think><tool_call>{{"name": "a"}}{end}"#);
            let expected = (thought.into(), String::new(), vec![("a".into(), "{}".into())]);
            assert_eq!(read_all_ways(Hermes, &[], "", &text), expected);
        }
    }
}
