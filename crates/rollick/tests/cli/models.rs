//! A model that cannot be loaded gets one line that says why.

use std::fs;

use serde_json::json;

use crate::workspace::{Ran, Workspace};

#[track_caller]
fn assert_one_line(ran: Ran, words: &str) {
    let ran = ran.fails(words);
    assert_eq!(ran.stderr.lines().count(), 1, "{ran:?}");
}

#[test]
fn a_broken_or_unsupported_folder_is_named_for_what_it_is() {
    const WEIGHTS: &str = "model/model.safetensors";
    fn configure(workspace: &Workspace, key: &str, value: serde_json::Value) {
        let mut model = workspace.add_model("model", 1);
        model.config[key] = value;
        model.save(&workspace.path("model"));
    }
    fn rename(workspace: &Workspace, from: &str, to: &str) {
        fs::rename(workspace.path(from), workspace.path(to)).unwrap();
    }
    type Fault = fn(&Workspace);
    let faults: [(Fault, _); 7] = [
        (|w| w.write(WEIGHTS, "version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
        (|w| w.write(WEIGHTS, &fs::read(w.path(WEIGHTS)).unwrap()[..9000]), "truncated, in tensor"),
        (
            |w| {
                rename(w, WEIGHTS, "model/part-1.safetensors");
                let shards = json!({"a": "part-1.safetensors", "b": "part-2.safetensors"});
                w.write(
                    "model/model.safetensors.index.json",
                    json!({"weight_map": shards}).to_string(),
                );
            },
            "part-2.safetensors: No such file",
        ),
        (
            |w| rename(w, WEIGHTS, "model/pytorch_model.bin"),
            "other weight formats are not supported",
        ),
        (|w| rename(w, "model/config.json", "model/adapter_config.json"), "PEFT adapter"),
        (|w| configure(w, "quantization_config", json!({"quant_method": "gptq"})), "gptq"),
        (|w| configure(w, "model_type", json!("gemma3")), "gemma3"),
    ];
    for (fault, words) in faults {
        let workspace = Workspace::new();
        fault(&workspace);
        assert_one_line(workspace.run("generate model --prompt hi"), words);
    }
}

#[cfg(target_os = "linux")]
#[test]
fn too_little_memory_names_the_setting_to_lower() {
    let command = "ulimit -v 2000000; rollick generate model --prompt hi --device cpu";
    let ran = Workspace::new().shell(&format!("{command} --kv-cache-tokens 4000000"));
    assert_one_line(ran, "too little memory for the KV cache; lower --kv-cache-tokens");
}

#[cfg(feature = "hub")]
mod hub {
    use std::io::{BufRead, BufReader, Write};
    use std::net::TcpListener;

    use super::*;

    /// Asks for a model from a hub of our own that answers with `head`, or with none hangs up.
    fn fetch(head: Option<&'static str>) -> Ran {
        fetch_in(&Workspace::new(), head, "0")
    }

    fn fetch_in(workspace: &Workspace, head: Option<&'static str>, offline: &str) -> Ran {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mut command = workspace.command("generate owner/name --prompt hi --max-tokens 1");
        command.env_clear().env("HF_HOME", workspace.path("cache")).env("HF_HUB_OFFLINE", offline);
        command.env("HF_ENDPOINT", format!("http://{}", listener.local_addr().unwrap()));
        std::thread::spawn(move || {
            for (mut stream, head) in listener.incoming().flatten().filter_map(|s| Some((s, head?)))
            {
                BufReader::new(&stream).lines().find(|line| line.as_ref().unwrap().is_empty());
                _ = write!(
                    stream,
                    "HTTP/1.1 {head}\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"
                );
            }
        });
        command.output().unwrap().into()
    }

    #[test]
    fn a_gated_or_misspelt_name_says_what_to_check() {
        for head in [
            "401 Unauthorized\r\nX-Error-Code: GatedRepo",
            "403 Forbidden\r\nX-Error-Code: GatedRepo",
            "404 Not Found\r\nX-Error-Code: RepoNotFound",
        ] {
            assert_one_line(fetch(Some(head)), "check the name, and set HF_TOKEN if it is gated");
        }
    }

    #[test]
    fn offline_or_in_an_outage_the_cached_copy_is_used() {
        let (workspace, commit) = (Workspace::new(), "a".repeat(40));
        assert_one_line(fetch_in(&workspace, None, "1"), "HF_HUB_OFFLINE is set");
        let cached = workspace.path("cache/hub/models--owner--name");
        for part in ["refs", "snapshots"] {
            fs::create_dir_all(cached.join(part)).unwrap();
        }
        fs::write(cached.join("refs/main"), &commit).unwrap();
        for file in ["generation_config.json", "tokenizer_config.json"] {
            workspace.write(&format!("model/{file}"), "{}");
        }
        fs::rename(workspace.path("model"), cached.join("snapshots").join(commit)).unwrap();
        for head in [None, Some("503 Service Unavailable"), Some("429 Too Many Requests")] {
            assert!(fetch_in(&workspace, head, "0").succeeds().stderr.contains("the cached copy"));
        }
        assert!(!fetch_in(&workspace, None, "1").succeeds().stderr.contains("the cached copy"));
    }

    #[test]
    fn no_network_and_no_cached_copy_says_so() {
        assert_one_line(
            fetch(None),
            "\"owner/name\": it is not a folder, and it cannot be downloaded",
        );
    }
}
