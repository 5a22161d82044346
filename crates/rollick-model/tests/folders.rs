//! Folders as real tools leave them: with several saves in them, or with a save under way.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use rollick_model::testing::{TinyModel, hybrid, mixture};
use rollick_model::{DType, Model, ModelConfig, Schema};
use serde_json::{Value, json};
use tempfile::TempDir;

const SINGLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

/// A model in a folder of its own, to be saved in others.
struct Saved {
    dir: TempDir,
    model: TinyModel,
    fingerprint: String,
}

impl Saved {
    fn new(seed: u64, config: Value) -> Self {
        let dir = TempDir::new().unwrap();
        let model = TinyModel::create(dir.path(), DType::Bf16, seed, config);
        let Model { schema, weights } = Model::open(dir.path()).unwrap();
        Self { fingerprint: schema.fingerprint(&weights.digests).unwrap(), dir, model }
    }

    fn schema(&self) -> Schema {
        Model::open(self.dir.path()).unwrap().schema
    }

    /// Writes the tensors that `rename` gives a name to, as a file of `dir` with that time.
    fn write(
        &self,
        dir: &Path,
        file: &str,
        time: u64,
        rename: impl Fn(usize, &str) -> Vec<String>,
    ) {
        let mut tensors = BTreeMap::new();
        for (index, (name, tensor)) in self.model.tensors.iter().enumerate() {
            tensors.extend(rename(index, name).into_iter().map(|name| (name, tensor.clone())));
        }
        let scratch = TempDir::new().unwrap();
        TinyModel { config: self.model.config.clone(), dtype: DType::Bf16, tensors }
            .save(scratch.path());
        put(dir, file, time, fs::read(scratch.path().join(SINGLE)).unwrap());
        fs::copy(scratch.path().join("config.json"), dir.join("config.json")).unwrap();
    }

    fn single(&self, dir: &Path, time: u64) {
        self.write(dir, SINGLE, time, |_, name| vec![name.into()]);
    }

    fn shards(&self, dir: &Path, count: usize, time: u64) -> Vec<String> {
        let name = |shard| format!("model-{:05}-of-{count:05}.safetensors", shard + 1);
        for shard in 0..count {
            self.write(dir, &name(shard), time, |index, name| {
                Vec::from_iter((index % count == shard).then(|| name.into()))
            });
        }
        (0..count).map(name).collect()
    }

    fn indexed(&self, dir: &Path, count: usize, time: u64) -> Vec<String> {
        let shards = self.shards(dir, count, time);
        let map = BTreeMap::from_iter(self.model.tensors.keys().zip(shards.iter().cycle()));
        put(dir, INDEX, time, json!({"weight_map": map}).to_string());
        shards
    }

    /// What `dir` gives at start-up, and as an update of this model.
    fn both(&self, dir: &Path) -> [Result<String, String>; 2] {
        let (schema, text) = (self.schema(), |error: &dyn ToString| error.to_string());
        let start = Model::open(dir).map(|model| model.weights).map_err(|error| text(&error));
        let update = (Model::read_update(&schema.config, dir, true).map_err(|error| text(&error)))
            .and_then(|all| schema.check_update(all, vec![], true).map_err(|error| text(&error)));
        [start, update].map(|weights| Ok(schema.fingerprint(&weights?.digests).unwrap()))
    }

    #[track_caller]
    fn assert_is_in(&self, dir: &Path) {
        assert_eq!(self.both(dir), [Ok(self.fingerprint.clone()), Ok(self.fingerprint.clone())]);
    }

    #[track_caller]
    fn assert_refuses(&self, dir: &Path, words: &[&str]) {
        for message in self.both(dir).map(Result::unwrap_err) {
            assert!(words.iter().all(|word| message.contains(word)), "{message}");
        }
    }
}

fn put(dir: &Path, name: &str, time: u64, bytes: impl AsRef<[u8]>) {
    fs::write(dir.join(name), bytes).unwrap();
    let time = SystemTime::UNIX_EPOCH + Duration::from_secs(time);
    File::open(dir.join(name)).unwrap().set_modified(time).unwrap();
}

fn two_models() -> (Saved, Saved, TempDir) {
    (Saved::new(0, json!({})), Saved::new(1, json!({})), TempDir::new().unwrap())
}

#[test]
fn a_single_file_beside_other_shards_loads_only_if_it_is_the_last_save() {
    let (old, new, dir) = two_models();
    let dir = dir.path();
    let shards = new.indexed(dir, 2, 5);
    for time in [4, 5] {
        old.single(dir, time);
        old.assert_refuses(dir, &[SINGLE, &shards[0]]);
    }
    old.single(dir, 6);
    old.assert_is_in(dir);
    new.single(dir, 4);
    new.assert_is_in(dir);

    // A sharded save that has only begun, and then the index that a single save leaves behind.
    old.single(dir, 4);
    fs::rename(dir.join(INDEX), dir.join("aside")).unwrap();
    fs::remove_file(dir.join(&shards[1])).unwrap();
    old.assert_refuses(dir, &[SINGLE, &shards[0]]);
    fs::rename(dir.join("aside"), dir.join(INDEX)).unwrap();
    fs::remove_file(dir.join(&shards[0])).unwrap();
    old.assert_is_in(dir);
}

#[test]
fn shards_outside_the_index_count_only_if_they_are_a_whole_later_save() {
    let (indexed, other, dir) = two_models();
    let dir = dir.path();
    indexed.indexed(dir, 2, 5);
    other.shards(dir, 3, 4);
    indexed.assert_is_in(dir);
    let shards = other.shards(dir, 3, 6);
    indexed.assert_refuses(dir, &[INDEX, &shards[0]]);
    fs::remove_file(dir.join(&shards[2])).unwrap();
    indexed.assert_is_in(dir);
}

#[test]
fn a_later_adapter_or_torch_file_is_refused_and_an_earlier_one_is_left_over() {
    for name in [
        "adapter_model.safetensors",
        "adapter_model.bin",
        "pytorch_model.bin",
        "pytorch_model-00002-of-00002.bin",
    ] {
        let (model, _, dir) = two_models();
        model.single(dir.path(), 5);
        put(dir.path(), name, 6, "other weights");
        model.assert_refuses(dir.path(), &[SINGLE, name]);
        let partial = Model::read_update(&model.schema().config, dir.path(), false);
        assert!(partial.err().unwrap().problem.contains(name));
        put(dir.path(), name, 4, "other weights");
        model.assert_is_in(dir.path());
    }
}

#[test]
fn later_files_that_are_not_the_models_weights_change_nothing() {
    let (model, _, dir) = two_models();
    model.single(dir.path(), 5);
    put(dir.path(), "pytorch_model.bin", 6, "version https://git-lfs.github.com/spec/v1\n");
    for name in [
        "pytorch_model.bin.index.json",
        "training_args.bin",
        "optimizer.pt",
        "consolidated.safetensors",
        "adapter_config.json",
        INDEX,
    ] {
        put(dir.path(), name, 6, "{}");
    }
    model.assert_is_in(dir.path());
}

#[test]
fn config_json_may_name_the_weights() {
    let (usual, mut named, dir) = two_models();
    usual.single(dir.path(), 6);
    let mut save_as = |name: &str| {
        named.model.config["transformers_weights"] = name.into();
        named.write(dir.path(), "ema.safetensors", 5, |_, name| vec![name.into()]);
    };
    save_as("../ema.safetensors");
    usual.assert_refuses(dir.path(), &["transformers_weights", "outside the folder"]);
    save_as("ema.safetensors");
    named.assert_is_in(dir.path());
}

#[test]
fn what_wrappers_add_to_names_is_dropped() {
    for config in [json!({"tie_word_embeddings": true}), mixture(), hybrid()] {
        let (model, dir) = (Saved::new(0, config), TempDir::new().unwrap());
        for prefix in ["_orig_mod.", "module.", "base_model.model.", "module._orig_mod.module."] {
            model.write(dir.path(), SINGLE, 1, |_, name| vec![format!("{prefix}{name}")]);
            model.assert_is_in(dir.path());
        }
        for infix in ["_orig_mod", "_fsdp_wrapped_module._checkpoint_wrapped_module"] {
            let wrapped = format!("layers.1.{infix}.");
            model.write(dir.path(), SINGLE, 1, |_, name| vec![name.replace("layers.1.", &wrapped)]);
            model.assert_is_in(dir.path());
        }
    }
}

#[test]
fn other_wrappers_are_named_and_a_second_model_is_passed_over() {
    let (model, other, dir) = two_models();
    let dir = dir.path();
    model.write(dir, SINGLE, 1, |_, name| vec![format!("pretrained_model.{name}")]);
    model.assert_refuses(dir, &["start with \"pretrained_model.\""]);
    model.write(dir, SINGLE, 1, |_, name| {
        vec![format!("base_model.model.{}", name.replace("q_proj.", "q_proj.base_layer."))]
    });
    model.assert_refuses(dir, &["q_proj.base_layer.weight", "merge_and_unload"]);

    fs::remove_file(dir.join(SINGLE)).unwrap();
    model.write(dir, "a", 1, |_, name| vec![name.into()]);
    other.write(dir, "b", 1, |_, name| vec![format!("module.{name}")]);
    put(dir, INDEX, 1, json!({"weight_map": {"a": "a", "b": "b"}}).to_string());
    model.assert_is_in(dir);
}

#[test]
fn a_checkpoint_that_is_written_during_a_load_is_refused() {
    fn open(path: &Path) -> File {
        File::options().read(true).write(true).open(path).unwrap()
    }
    let writes: [fn(&Path, &Path); 5] = [
        // Reading on would raise SIGBUS.
        |path, _| open(path).set_len(0).unwrap(),
        |path, other| _ = fs::copy(other, path).unwrap(),
        |path, other| open(path).write_all_at(&fs::read(other).unwrap(), 0).unwrap(),
        |path, other| fs::rename(other, path).unwrap(),
        |path, _| fs::write(path.with_file_name("config.json"), "{}").unwrap(),
    ];
    for write in writes {
        let (old, new, dir) = two_models();
        let shard = dir.path().join(&old.indexed(dir.path(), 2, 1)[1]);
        let other = new.dir.path().join(&new.shards(new.dir.path(), 2, 2)[1]);
        let model = Model::open(dir.path()).unwrap();
        model.check_unchanged().unwrap();
        write(&shard, &other);
        let error = model.check_unchanged().unwrap_err();
        assert!(error.problem.contains("changed while it was being read"), "{error}");
    }
}

#[test]
fn a_write_that_leaves_the_files_times_alone_is_noticed() {
    let saved = Saved::new(0, json!({}));
    let file = File::options().read(true).write(true).open(saved.dir.path().join(SINGLE)).unwrap();
    // SAFETY: only this test has the file.
    let mut map = unsafe { memmap2::MmapMut::map_mut(&file) }.unwrap();
    // Only the first write to a page sets the times.
    *map.last_mut().unwrap() ^= 1;
    let model = Model::open(saved.dir.path()).unwrap();
    *map.last_mut().unwrap() ^= 1;
    assert!(model.check_unchanged().unwrap_err().problem.contains("changed while"));
}

/// A pipe in a shard's place lets the test act in the middle of the read.
#[test]
fn a_checkpoint_that_is_written_during_an_update_is_refused() {
    let (old, new, dir) = two_models();
    let shards = old.indexed(dir.path(), 2, 1);
    let [first, pipe]: [PathBuf; 2] = [0, 1].map(|shard| dir.path().join(&shards[shard]));
    let (config, second) = (ModelConfig::load(dir.path()).unwrap(), fs::read(&pipe).unwrap());
    fs::rename(&pipe, dir.path().join("second")).unwrap();
    assert!(std::process::Command::new("mkfifo").arg(&pipe).status().unwrap().success());
    std::thread::scope(|scope| {
        let update = scope.spawn(|| Model::read_update(&config, dir.path(), true));
        // This returns once the first shard has been read.
        let mut writer = File::options().write(true).open(&pipe).unwrap();
        fs::rename(dir.path().join("second"), &pipe).unwrap();
        fs::copy(new.dir.path().join(&new.shards(new.dir.path(), 2, 2)[0]), &first).unwrap();
        std::io::Write::write_all(&mut writer, &second).unwrap();
        drop(writer);
        let error = update.join().unwrap().err().unwrap();
        assert!(error.path == first && error.problem.contains("changed while"), "{error}");
    });
}
