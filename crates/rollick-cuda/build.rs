//! Joins the kernels into one source, and builds the emulator if it is asked for.

#[path = "src/gpu/joined.rs"]
mod joined;

use std::path::{Path, PathBuf};
use std::{env, fs, io};

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=kernels");
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    let kernels = out.join("kernels.cu");
    fs::write(&kernels, joined::after_prelude(Path::new("kernels"))?)?;
    #[cfg(feature = "emulator")]
    build_emulator(&kernels);
    Ok(())
}

#[cfg(feature = "emulator")]
fn build_emulator(kernels: &Path) {
    println!("cargo::rerun-if-changed=emulator");
    let target = env::var("TARGET").expect("cargo sets TARGET");
    if !(target.starts_with("x86_64") && target.contains("linux")) {
        println!("cargo::error=the CUDA emulator needs x86-64 Linux, and the target is {target}");
        return;
    }
    let mut base = cc::Build::new();
    base.cpp(true).std("c++17").opt_level(2).debug(false);
    base.flags(["-mavx2", "-mfma", "-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing"]);
    // Shadow stacks and the checked `longjmp` both object to a change of stack.
    base.flags(["-fcf-protection=none", "-U_FORTIFY_SOURCE"]);
    // A large frame must not reach past its stack's guard into the next stack.
    base.flag("-fstack-clash-protection");

    // Only tests refer to the probes, so the linker leaves them out of everything else.
    for (list, source) in
        [("rollick_emulator_kernels", kernels), ("rollick_emulator_probes", Path::new("probes.cu"))]
    {
        base.clone()
            .file("emulator/kernels.cpp")
            .define("LIST", list)
            .define("SOURCE", format!("{source:?}").as_str())
            // A GPU faults on any misaligned access, and x86 on almost none.
            .flags(["-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"])
            .compile(list);
    }
    base.files(["emulator/instructions.cpp", "emulator/machine.cpp", "emulator/memory.cpp"])
        .compile("rollick_emulator");
}
