//! A temporary folder with a tiny model in it, where the binary runs.

use std::fs;
use std::path::PathBuf;
use std::process::{Command, Output};

use rollick::{Completion, Engine, EngineConfig, Request, SamplingParams};
use rollick_model::testing::{TinyModel, hybrid, mixture};
use serde_json::{Value, json};
use tempfile::TempDir;

/// Ids 0 to 255 are the bytes.
pub const BOS: u32 = 256;
pub const EOS: u32 = 257;
pub const CONTEXT: usize = 128;

pub const TEMPLATE: &str = "{{ bos_token }}\
    {% for tool in tools or [] %}[tool]{{ tool.name }}{% endfor %}\
    {% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}\
    {% if add_generation_prompt %}[{{ speaker | default('bot') }}]{% endif %}";

/// One row of each kind.
pub const PROMPTS: &str = r#"{"prompt": "café ☕", "id": 0}
{"messages": [{"role": "system", "content": "s"}, {"role": "user", "content": "u"}], "id": 1}
{"token_ids": [5, 6, 7], "id": 2}
"#;

pub const GENERATE: &str = "generate model --input in.jsonl --output out.jsonl";

pub struct Workspace(TempDir);

impl Workspace {
    /// With `model/`, and [`PROMPTS`] in `in.jsonl`.
    pub fn new() -> Self {
        Self::with_model(json!({}))
    }

    /// One with a dense model, one with a mixture of experts, and one with a hybrid.
    pub fn of_each_kind() -> [Self; 3] {
        [json!({}), mixture(), hybrid()].map(Self::with_model)
    }

    pub fn with_model(overrides: Value) -> Self {
        let workspace = Self(tempfile::tempdir().unwrap());
        workspace.save_model("model", 1, overrides);
        workspace.write("in.jsonl", PROMPTS);
        workspace
    }

    pub fn add_model(&self, name: &str, seed: u64) -> TinyModel {
        self.save_model(name, seed, json!({}))
    }

    fn save_model(&self, name: &str, seed: u64, mut overrides: Value) -> TinyModel {
        fs::create_dir_all(self.path(name)).unwrap();
        let config = json!({"bos_token": "<s>", "eos_token": "</s>"});
        self.write(&format!("{name}/tokenizer_config.json"), config.to_string());
        self.write(&format!("{name}/chat_template.jinja"), TEMPLATE);
        overrides["eos_token_id"] = EOS.into();
        overrides["max_position_embeddings"] = CONTEXT.into();
        TinyModel::with_tokenizer(&self.path(name), seed, overrides)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        fs::write(self.path(name), bytes).unwrap();
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    pub fn remove(&self, name: &str) {
        fs::remove_file(self.path(name)).unwrap();
    }

    /// Arguments are split at spaces.
    pub fn command(&self, args: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_rollick"));
        command.current_dir(self.0.path()).args(args.split_whitespace());
        // Tests run side by side.
        if !args.contains("--threads") {
            command.args(["--threads", "1"]);
        }
        command
    }

    pub fn run(&self, args: &str) -> Ran {
        self.command(args).output().unwrap().into()
    }

    /// Runs a script in which `rollick` is the binary.
    #[cfg(unix)]
    pub fn shell(&self, script: &str) -> Ran {
        let script = format!(r#"rollick() {{ "$0" "$@" --threads 1; }}; {script}"#);
        let mut shell = Command::new("sh");
        shell.current_dir(self.0.path()).args(["-c", &script, env!("CARGO_BIN_EXE_rollick")]);
        shell.output().unwrap().into()
    }

    /// The rollouts of `in.jsonl`. It leaves no file behind.
    #[track_caller]
    pub fn generate(&self, flags: &str) -> String {
        self.run(&format!("{GENERATE} {flags}")).succeeds();
        let rollouts = self.read("out.jsonl");
        self.remove("out.jsonl");
        rollouts
    }

    /// The library on the same model, to say what the binary must give.
    pub fn engine(&self) -> Engine {
        let config = EngineConfig { threads: 1.try_into().ok(), ..EngineConfig::default() };
        rollick::load(self.path("model").to_str().unwrap(), &config).unwrap()
    }
}

/// One sample, with its text.
pub fn sample(engine: &Engine, prompt: Vec<u32>, params: SamplingParams) -> (Completion, String) {
    let mut output = engine.generate(Request::new(prompt, params)).unwrap();
    let completion = output.completions.remove(0);
    let text = output.text(&completion).unwrap().unwrap();
    (completion, text)
}

#[derive(Debug)]
pub struct Ran {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl From<Output> for Ran {
    fn from(output: Output) -> Self {
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Self {
            status: output.status.code(),
            stdout: text(output.stdout),
            stderr: text(output.stderr),
        }
    }
}

impl Ran {
    #[track_caller]
    pub fn succeeds(self) -> Self {
        assert_eq!(self.status, Some(0), "{self:?}");
        self
    }

    /// Status 2, and one error line with these words.
    #[track_caller]
    pub fn fails(self, words: &str) -> Self {
        assert_eq!(self.status, Some(2), "{self:?}");
        let errors: Vec<_> = self.stderr.lines().filter(|l| l.starts_with("error: ")).collect();
        assert!(matches!(errors[..], [error] if error.contains(words)), "no {words:?} in {self:?}");
        self
    }
}

pub fn parse(rollouts: &str) -> Vec<Value> {
    rollouts.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

pub fn unparse(lines: &[Value]) -> String {
    lines.iter().map(|line| format!("{line}\n")).collect()
}

/// One key of each line, as a JSON list.
pub fn column(lines: &[Value], key: &str) -> Value {
    lines.iter().map(|line| line[key].clone()).collect()
}

/// BOS, then the text.
pub fn tokens(text: &str) -> Vec<u32> {
    [BOS].into_iter().chain(text.bytes().map(u32::from)).collect()
}
