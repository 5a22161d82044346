"""Makes gpu-bundle/, which tests and times the CUDA back end on a machine without Rust."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

BENCH = Path(__file__).resolve().parent
ROOT = BENCH.parent
MOST_MIB = 50
PYTHONS = ["3.11", "3.12"]
TESTS = ["test_cuda.py", "python/test_gpu_*.py"]
TEST_HELPERS = ["conftest.py", "families.py", "harness.py", "reference.py", "tiny_models.py"]
# By cargo's target name, its kind, and whether it is built as a test.
EXECUTABLES = {
    ("rollick_native", "cdylib", False): "python/rollick/_native.abi3.so",
    ("engine", "test", True): "engine-tests",
    ("rollick_cuda", "lib", True): "cuda-tests",
}


def output(*command: str) -> str:
    return subprocess.check_output(command, cwd=ROOT, text=True)


def executables(cargo_messages: Iterable[str]) -> dict[str, str]:
    found = {}
    for message in map(json.loads, cargo_messages):
        if message["reason"] == "compiler-artifact":
            target = message["target"]
            key = (target["name"], target["kind"][0], message["profile"]["test"])
            if key in EXECUTABLES:
                found[EXECUTABLES[key]] = message["executable"] or message["filenames"][0]
    if missing := set(EXECUTABLES.values()) - set(found):
        sys.exit(f"cargo built nothing for {', '.join(sorted(missing))}")
    return found


def add_executables(folder: Path, profile: str) -> None:
    release = ["--release"] if profile == "release" else []
    messages = output(
        *["cargo", "build", "--locked", *release, "--workspace", "--all-targets"],
        *["--features", "rollick/cuda-emulator", "--message-format=json-render-diagnostics"],
    )
    # A development tree has a link to its own build there.
    skip = shutil.ignore_patterns("__pycache__", "*.so")
    shutil.copytree(ROOT / "python", folder / "python", ignore=skip)
    for name, path in executables(messages.splitlines()).items():
        output("strip", "-o", str(folder / name), path)


def add_wheels(folder: Path) -> None:
    def pip(*arguments: str) -> None:
        command = [sys.executable, "-m", "pip", *arguments, "--quiet", "--no-deps"]
        subprocess.check_call(command, env=os.environ | {"DS_BUILD_OPS": "0"})

    lines = (BENCH / "requirements.txt").read_text().splitlines()
    deepspeed, *others = (line for line in lines if not line.startswith("#"))
    # It is published as source only. Without its ops, the wheel is pure Python.
    pip("wheel", f"--wheel-dir={folder}", deepspeed)
    platforms = [f"--platform=manylinux{tag}_x86_64" for tag in ("2014", "_2_28")]
    for python in PYTHONS:
        pip("download", f"--dest={folder}", f"--python-version={python}", *platforms, *others)


def add_scripts(bundle: Path) -> None:
    skip = shutil.ignore_patterns("__pycache__")
    shutil.copytree(BENCH / "bundle", bundle / "bundle", ignore=skip)
    for name in ("run.py", "requirements.txt"):
        shutil.copy(BENCH / name, bundle)
    shutil.copytree(ROOT / "crates/rollick-cuda/kernels", bundle / "kernels")
    (bundle / "tests").mkdir()
    for pattern in TESTS + TEST_HELPERS:
        for path in (ROOT / "tests").glob(pattern):
            shutil.copy(path, bundle / "tests")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--profile", choices=["release", "dev"], default="release")
    profile = parser.parse_args().profile

    destination = ROOT / "gpu-bundle"
    # A failed build must leave neither half a bundle nor a stale one.
    shutil.rmtree(destination, ignore_errors=True)
    with tempfile.TemporaryDirectory() as scratch:
        bundle = Path(scratch, destination.name)
        bundle.mkdir()
        add_executables(Path(scratch, "bin"), profile)
        shutil.make_archive(str(bundle / "bin"), "gztar", Path(scratch, "bin"))
        add_wheels(bundle / "wheels")
        add_scripts(bundle)
        commit = output("git", "describe", "--always", "--dirty").strip()
        (bundle / "BUILD").write_text(f"{commit}, {profile} profile")
        mib = sum(path.stat().st_size for path in bundle.rglob("*")) / 2**20
        if mib > MOST_MIB:
            sys.exit(f"the bundle takes {mib:.1f} MiB, and may take {MOST_MIB}")
        shutil.move(bundle, destination)
    print(f"{destination}: {mib:.1f} MiB")


if __name__ == "__main__":
    try:
        main()
    except subprocess.CalledProcessError as error:
        sys.exit(str(error))
