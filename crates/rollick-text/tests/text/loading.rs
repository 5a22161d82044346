use rollick_text::{ChatOptions, Tokenizer};
use serde_json::json;

use crate::folder::*;

const CONFIG: &str = "tokenizer_config.json";

fn render(tokenizer: &Tokenizer, with_tools: bool) -> String {
    let options = ChatOptions { tools: with_tools.then(|| vec![json!({})]), ..Default::default() };
    tokenizer.render_chat(&[json!({"role": "user"})], &options).unwrap()
}

#[test]
fn a_folder_without_tokenizer_json_has_no_tokenizer() {
    assert!(try_load(&[(CONFIG, json!({}))]).unwrap().is_none());
}

#[test]
fn a_damaged_file_is_named() {
    for name in ["tokenizer.json", CONFIG, "special_tokens_map.json"] {
        assert_fails(try_load(&[("tokenizer.json", byte_level()), (name, json!("{"))]), name);
    }
    let config = (CONFIG, json!({"chat_template": 3}));
    assert_fails(try_load(&[("tokenizer.json", byte_level()), config]), "`chat_template` must");
}

#[test]
fn a_decoder_that_looks_ahead_is_refused() {
    let mut file = byte_level();
    file["decoder"] = json!({"type": "BPEDecoder", "suffix": "</w>"});
    assert_fails(try_load(&[("tokenizer.json", file)]), "token by token");
}

#[test]
fn stored_truncation_and_padding_are_off() {
    let mut file = byte_level();
    file["truncation"] = json!({"max_length": 2, "strategy": "LongestFirst", "stride": 0});
    file["padding"] = json!({"strategy": {"Fixed": 9}, "direction": "Right", "pad_id": 0,
                             "pad_type_id": 0, "pad_token": "x"});
    assert_eq!(load(file, &[]).encode("wxyz", false).unwrap(), ids("wxyz"));
}

#[test]
fn special_tokens_may_be_strings_or_objects_in_either_file() {
    let config = json!({"bos_token": {"content": "<s>"}, "pad_token": null, "add_bos_token": true,
        "chat_template": "{{ bos_token }}{{ eos_token }}{{ pad_token }}{{ add_bos_token }}"});
    let files = [(CONFIG, config), ("special_tokens_map.json", json!({"eos_token": "</s>"}))];
    assert_eq!(render(&load(byte_level(), &files), false), "<s></s>");
}

#[test]
fn tokens_that_only_the_config_declares_are_added() {
    let config = json!({"eos_token": "ab", "added_tokens_decoder": {"261": {"content": "<t>"}}});
    let tokenizer = load(byte_level(), &[(CONFIG, config)]);
    assert_eq!(tokenizer.encode("<t>ab", false).unwrap(), [261, AB]);
    assert_eq!(tokenizer.decode(&[261, AB], true).unwrap(), "<t>");
}

#[test]
fn tools_select_the_tool_use_template() {
    let config = json!({"chat_template": [
        {"name": "tool_use", "template": "{{ tools }}"}, {"name": "default", "template": "plain"},
    ]});
    let files = [
        ("chat_template.jinja", json!("plain")),
        ("additional_chat_templates/tool_use.jinja", json!("{{ tools }}")),
    ];
    for tokenizer in [load(byte_level(), &[(CONFIG, config)]), load(byte_level(), &files)] {
        assert_eq!([render(&tokenizer, false), render(&tokenizer, true)], ["plain", "[{}]"]);
    }
}

#[test]
fn the_template_file_wins_over_the_config() {
    let files = [(CONFIG, json!({"chat_template": "old"})), ("chat_template.jinja", json!("new"))];
    assert_eq!(render(&load(byte_level(), &files), false), "new");
}

#[test]
fn a_missing_or_broken_template_fails_only_chat() {
    let rag = json!({"chat_template": [{"name": "rag", "template": ""}]});
    for (files, words) in [
        (vec![], "no chat template"),
        (vec![(CONFIG, rag)], "(rag) is named `default`"),
        (vec![("chat_template.jinja", json!("{% if %}"))], "jinja failed: syntax error"),
    ] {
        let tokenizer = load(byte_level(), &files);
        assert_eq!(tokenizer.encode("x", false).unwrap(), ids("x"));
        assert_fails(tokenizer.render_chat(&[json!({"role": "user"})], &Default::default()), words);
    }
}
