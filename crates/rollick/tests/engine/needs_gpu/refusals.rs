//! Settings that only the CPU follows.

use rollick::{EngineConfig, Precision, Speculation};
use rollick_model::DType;
use serde_json::json;

use crate::support::{Folder, config, size, use_gpu};

#[test]
#[cfg_attr(not(feature = "cuda-emulator"), ignore = "the build has no emulator")]
fn a_gpu_refuses_settings_that_it_cannot_follow_by_name() {
    use_gpu();
    let folder = Folder::random(DType::Bf16, json!({}));
    for (name, config) in [
        ("precision", EngineConfig { precision: Some(Precision::Fast), ..config() }),
        (
            "--decode-steps",
            EngineConfig { speculation: Speculation::Lookup, decode_steps: size(1), ..config() },
        ),
    ] {
        let error = rollick::load(folder.0.path().to_str().unwrap(), &config).err().unwrap();
        assert!(error.to_string().contains(name), "{error}");
    }
}
