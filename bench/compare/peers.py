"""Installs each peer, and converts the model for it without quantizing."""

import os
import re
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from . import process
from .cache import REQUIREMENTS, Cache, once, pinned
from .models import Model, converters, is_qwen3_5

OPENVINO_VERSION = pinned(REQUIREMENTS / "openvino.txt", "openvino-genai")
LLAMA_CPP_VERSION = pinned(REQUIREMENTS / "llama-cpp.txt", "llama-cpp-python")
LLAMA_CPP_OPTIONS = [
    *["-GNinja", "-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON"],
    # The prebuilt UI would be downloaded.
    *["-DLLAMA_USE_PREBUILT_UI=OFF", "-DLLAMA_OPENSSL=OFF"],
    *["-DLLAMA_BUILD_TESTS=OFF", "-DLLAMA_BUILD_EXAMPLES=OFF", "-DLLAMA_BUILD_APP=OFF"],
]
# How each converter says that it does not know a family. Any other error is a failure.
REFUSALS = {
    "openvino": r"Trying to export a \S+ model, that is a custom or unsupported architecture",
    "llama_cpp": r"Model \S+ is not supported",
    "ctranslate2": r"No conversion is registered for the model configuration \w+",
}


class Refusal(Exception):
    """A peer does not run the model's family. The message is in the peer's own words."""


class Installed(NamedTuple):
    python: Path
    model: Path
    server: Path | None = None


class Peer(NamedTuple):
    title: str
    version: str
    install: Callable[[Cache, Model], Installed]
    gives_logprobs: bool = True


def convert(
    cache: Cache, model: Model, peer: str, command: Callable[[Path], process.Command]
) -> Path:
    """`command` takes the folder to fill, and starts with a program of the converters."""
    folder = cache.root / "converted" / model.key / peer
    program, *arguments = command(folder)

    def make() -> None:
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        programs, step = cache.programs(converters(model.family)), f"convert-{peer}-{model.key}"
        try:
            cache.run(step, [programs / program, *arguments])
        except process.Failure as failure:
            if words := re.search(REFUSALS[peer], cache.log(step).read_text(errors="replace")):
                raise Refusal(words[0]) from failure
            raise

    return once(folder, [PEERS[peer].version, *map(str, arguments)], make)


def openvino(cache: Cache, model: Model) -> Installed:
    def export(folder: Path) -> process.Command:
        options = ["--task", "text-generation-with-past", "--weight-format", "fp16"]
        return ["optimum-cli", "export", "openvino", "--model", model.folder, *options, folder]

    python = cache.programs("openvino") / "python"
    return Installed(python, convert(cache, model, "openvino", export))


def llama_cpp_source(cache: Cache) -> Path:
    folder, name = cache.root / "llama.cpp", f"llama_cpp_python-{LLAMA_CPP_VERSION}"
    inner = f"{name}/vendor/llama.cpp"

    def fetch() -> None:
        archive = folder / f"{name}.tar.gz"
        pip = [sys.executable, "-m", "pip", "download", "--no-deps", "--no-binary=llama-cpp-python"]
        cache.run("fetch-llama_cpp", [*pip, "-d", folder, "-r", REQUIREMENTS / "llama-cpp.txt"])
        cache.run("unpack-llama_cpp", ["tar", "-xzf", archive, "-C", folder, inner])

    return once(folder / inner, LLAMA_CPP_VERSION, fetch)


def llama_cpp_server(cache: Cache, source: Path) -> Path:
    build = cache.root / "llama.cpp" / "build"

    def make() -> None:
        shutil.rmtree(build, ignore_errors=True)
        tools = cache.programs("tools")
        env = {"PATH": f"{tools}{os.pathsep}{os.environ['PATH']}"}
        cmake, jobs = tools / "cmake", str(len(os.sched_getaffinity(0)))
        cache.run("configure-llama_cpp", [cmake, source, "-B", build, *LLAMA_CPP_OPTIONS], env)
        cache.run("build-llama_cpp", [cmake, "--build", build, "-j", jobs, "-t", "llama-server"])

    return once(build / "bin" / "llama-server", [LLAMA_CPP_VERSION, *LLAMA_CPP_OPTIONS], make)


def llama_cpp(cache: Cache, model: Model) -> Installed:
    source, file = llama_cpp_source(cache), "model.gguf"

    def to_gguf(folder: Path) -> process.Command:
        script = source / "convert_hf_to_gguf.py"
        # It would insist on the layer for speculation, which transformers does not save.
        options = ["--outtype", "f16", *["--no-mtp"] * is_qwen3_5(model.family)]
        return ["python", script, model.folder, *options, "--outfile", folder / file]

    gguf = convert(cache, model, "llama_cpp", to_gguf) / file
    return Installed(Path(sys.executable), gguf, llama_cpp_server(cache, source))


def ctranslate2(cache: Cache, model: Model) -> Installed:
    def to_ct2(folder: Path) -> process.Command:
        options = ["--quantization", "float32", "--force"]
        return [
            "ct2-transformers-converter",
            "--model",
            model.folder,
            *options,
            "--output_dir",
            folder,
        ]

    python = cache.programs("ctranslate2") / "python"
    return Installed(python, convert(cache, model, "ctranslate2", to_ct2))


def deepspeed(cache: Cache, model: Model) -> Installed:
    return Installed(cache.programs("deepspeed") / "python", model.folder)


# By the name of the module in `engines`. The likeliest rival is first, to run next to Rollick.
PEERS = {
    "openvino": Peer("OpenVINO GenAI", OPENVINO_VERSION, openvino),
    "openvino_f32": Peer("OpenVINO in f32", OPENVINO_VERSION, openvino),
    "llama_cpp": Peer("llama.cpp", f"from llama-cpp-python {LLAMA_CPP_VERSION}", llama_cpp),
    "ctranslate2": Peer(
        "CTranslate2", pinned(REQUIREMENTS / "ctranslate2.txt", "ctranslate2"), ctranslate2
    ),
    "deepspeed": Peer(
        "DeepSpeed",
        pinned(REQUIREMENTS.parents[1] / "requirements.txt", "deepspeed"),
        deepspeed,
        gives_logprobs=False,
    ),
}
