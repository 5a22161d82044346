"""Finds or makes the model that every engine is given."""

import hashlib
import json
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import tests_path
from bundle.shapes import shape
from harness import REAL_MODEL
from published_models import MODEL_FILES, TOKENIZER_FILES, download

from .cache import Cache, once
from .process import ENVIRONMENT, Command, Failure

DEFAULT = REAL_MODEL
# Converters insist on a tokenizer, so random models borrow the default model's.
SPECIAL_TOKENS = {"bos_token_id": 1, "eos_token_id": 2}
RANDOM = {
    # The shape of SmolLM2-1.7B.
    "random-1.7B": shape("llama", 24, 2048, 8192, 32, 32, 64, 49_152, tied=True) | SPECIAL_TOKENS,
    # That of Qwen3.5-0.8B's text model.
    "random-qwen3.5-0.8B": {
        **shape("qwen3_5_text", 24, 1024, 3584, 8, 2, 256, 248_320, tied=True),
        **SPECIAL_TOKENS,
        "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 6,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e7,
            "partial_rotary_factor": 0.25,
            "mrope_section": [11, 11, 10],
            "mrope_interleaved": True,
        },
    },
}


class Model(NamedTuple):
    folder: Path
    # Names its conversions, and changes with its files.
    key: str
    vocab_size: int
    # The `model_type` of its configuration.
    family: str


def is_qwen3_5(family: str) -> bool:
    return family.startswith("qwen3_5")


def converters(family: str) -> str:
    """The environment that converts such a model."""
    return "convert-qwen3.5" if is_qwen3_5(family) else "convert"


def download_or_fail(name: str, patterns: Sequence[str] = MODEL_FILES) -> Path:
    try:
        return download(name, patterns)
    except Exception as error:
        # The Hub's client raises its own errors and those of its HTTP library.
        cause = " ".join(str(error).split())
        raise Failure(f"{name} is not a folder, and cannot be downloaded: {cause}") from error


def random_model(name: str, cache: Cache) -> Path:
    folder, config = cache.root / "models" / name, RANDOM[name]

    def make() -> None:
        tokenizer = download_or_fail(DEFAULT, TOKENIZER_FILES)
        shutil.rmtree(folder, ignore_errors=True)
        python = cache.programs(converters(config["model_type"])) / "python"
        shapes = json.dumps({name: config})
        path = os.pathsep.join([ENVIRONMENT["PYTHONPATH"], str(tests_path.TESTS)])
        command: Command = [python, "-m", "bundle.weights", "cpu", folder.parent, shapes]
        cache.run(f"make-{name}", command, {"PYTHONPATH": path})
        for pattern in TOKENIZER_FILES:
            for file in tokenizer.glob(pattern):
                shutil.copyfile(file, folder / file.name)

    return once(folder, config, make)


def find(name: str, cache: Cache) -> Model:
    if name in RANDOM:
        folder = random_model(name, cache)
    elif Path(name).is_dir():
        folder = Path(name).resolve()
        name = folder.name
    else:
        folder = download_or_fail(name)
    config = folder / "config.json"
    try:
        fields = json.loads(config.read_bytes())
        vocab_size, family = fields.get("text_config", fields)["vocab_size"], fields["model_type"]
    except (OSError, ValueError, KeyError) as error:
        raise Failure(f"cannot read vocab_size and model_type from {config}: {error}") from error
    files = [config, *sorted(folder.glob("*.safetensors"))]
    facts = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    digest = hashlib.sha256(str(facts).encode()).hexdigest()
    return Model(folder, f"{Path(name).name}-{digest[:8]}", vocab_size, family)
