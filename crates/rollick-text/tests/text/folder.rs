//! Small model folders. In both vocabularies ids 0 to 255 are the bytes.

use std::sync::Arc;

use rollick_text::{TextError, Tokenizer};
use serde_json::{Map, Value, json};

pub const BOS: u32 = 256;
pub const EOS: u32 = 257;
/// " hi"
pub const HI: u32 = 258;
/// "ab"
pub const AB: u32 = 259;
/// Byte-level: "." and the first byte of "é". SentencePiece: a real U+FFFD.
pub const ODD: u32 = 260;
pub const UNKNOWN: u32 = 261;

pub fn byte_level() -> Value {
    let mut spare = '\u{100}'..;
    let bytes = (0..=255u8).map(char::from).map(|c| {
        let printable = !c.is_control() && !c.is_whitespace() && c != '\u{AD}';
        if printable { c } else { spare.next().unwrap() }.to_string()
    });
    let stage = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false});
    let mut file = file(bytes, ["Ġhi", "ab", ".Ã"]);
    file["pre_tokenizer"] = stage.clone();
    file["decoder"] = stage;
    file
}

pub fn sentencepiece() -> Value {
    let mut file = file((0..=255).map(|byte| format!("<0x{byte:02X}>")), ["▁hi", "ab", "\u{FFFD}"]);
    file["model"]["byte_fallback"] = true.into();
    file["decoder"] = json!({"type": "Sequence", "decoders": [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]});
    file
}

fn file(bytes: impl Iterator<Item = String>, words: [&str; 3]) -> Value {
    let tokens = bytes.chain(["<s>", "</s>"].into_iter().chain(words).map(String::from));
    let vocab: Map<_, _> = tokens.zip(0..).map(|(token, id)| (token, json!(id))).collect();
    let special = |id: u32, content: &str| {
        json!({"id": id, "content": content, "special": true, "normalized": false,
               "single_word": false, "lstrip": false, "rstrip": false})
    };
    let sequence = json!({"Sequence": {"id": "A", "type_id": 0}});
    json!({
        "version": "1.0",
        "added_tokens": [special(BOS, "<s>"), special(EOS, "</s>")],
        "model": {"type": "BPE", "vocab": vocab, "merges": []},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [{"SpecialToken": {"id": "<s>", "type_id": 0}}, sequence],
            "pair": [sequence],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [BOS], "tokens": ["<s>"]}},
        },
    })
}

/// A JSON string is written as plain text.
pub fn try_load(files: &[(&str, Value)]) -> Result<Option<Tokenizer>, TextError> {
    let dir = tempfile::tempdir().unwrap();
    for (name, value) in files {
        let path = dir.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, value.as_str().map_or(value.to_string(), String::from)).unwrap();
    }
    Tokenizer::load(dir.path())
}

pub fn load(tokenizer: Value, others: &[(&str, Value)]) -> Arc<Tokenizer> {
    let files = [&[("tokenizer.json", tokenizer)], others].concat();
    Arc::new(try_load(&files).unwrap().unwrap())
}

pub fn ids(bytes: impl AsRef<[u8]>) -> Vec<u32> {
    bytes.as_ref().iter().map(|&byte| byte.into()).collect()
}

#[track_caller]
pub fn assert_fails<T: std::fmt::Debug>(result: Result<T, TextError>, words: &str) {
    let message = result.unwrap_err().to_string();
    assert!(message.contains(words), "no {words:?} in {message:?}");
}
