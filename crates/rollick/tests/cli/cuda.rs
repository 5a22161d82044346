//! What the environment does to the choice of a GPU.

use std::process::Command;

use crate::workspace::{Ran, Workspace};

fn generate(workspace: &Workspace, device: &str, variable: &str, path: &str) -> Ran {
    let args = format!("generate model --prompt hi --max-tokens 1 --device {device}");
    workspace.command(&args).env(variable, workspace.path(path)).output().unwrap().into()
}

#[test]
fn a_stub_in_the_drivers_place_is_named() {
    let workspace = Workspace::new();
    // Like the toolkit's, it answers CUDA_ERROR_STUB_LIBRARY.
    workspace.write("stub.c", "int cuInit(unsigned flags) { return 34; }");
    let mut compile = Command::new("cc");
    compile.current_dir(workspace.path("")).args([
        "-shared",
        "-fPIC",
        "-o",
        "libcuda.so",
        "stub.c",
    ]);
    assert!(compile.status().expect("the build needs a C compiler too").success());
    let ran = generate(&workspace, "auto", "LD_LIBRARY_PATH", "").succeeds();
    let warns = |line: &str| line.contains("running on the CPU") && line.contains("stub");
    assert!(ran.stderr.lines().any(warns), "{ran:?}");
    generate(&workspace, "cuda", "LD_LIBRARY_PATH", "").fails("the CUDA toolkit's stub");
}

#[test]
fn kernels_that_cannot_be_swapped_in_are_an_error() {
    let workspace = Workspace::new();
    for (device, path) in [("auto", "nowhere"), ("cuda", "model"), ("cuda", "in.jsonl")] {
        generate(&workspace, device, "ROLLICK_KERNELS", path)
            .fails("ROLLICK_KERNELS must name a folder");
    }
    if cfg!(feature = "cuda-emulator") {
        generate(&workspace, "cuda-emulator", "ROLLICK_KERNELS", "model")
            .fails("ROLLICK_KERNELS swaps kernels only on a GPU");
    }
}
