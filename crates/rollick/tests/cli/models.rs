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
        let (workspace, listener) = (Workspace::new(), TcpListener::bind("127.0.0.1:0").unwrap());
        let mut command = workspace.command("generate owner/name --prompt hi");
        command.env_clear().env("HF_HOME", workspace.path("cache"));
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
    fn no_network_and_no_cached_copy_says_so() {
        assert_one_line(
            fetch(None),
            "\"owner/name\": it is not a folder, and it cannot be downloaded",
        );
    }
}
