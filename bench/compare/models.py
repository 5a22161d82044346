"""Finds or makes the model that every engine is given."""

import hashlib
import json
import shutil
from pathlib import Path
from typing import NamedTuple

from bundle.plan import shape
from huggingface_hub import snapshot_download

from .cache import Cache, once
from .process import Failure

DEFAULT = "HuggingFaceTB/SmolLM2-135M-Instruct"
RANDOM = "random-1.7B"
# That of SmolLM2-1.7B, with the special tokens of the default model's tokenizer.
RANDOM_CONFIG = shape("llama", 24, 2048, 8192, 32, 32, 64, 49_152, tied=True)
RANDOM_CONFIG |= {"bos_token_id": 1, "eos_token_id": 2}
TOKENIZER_FILES = ["tokenizer*", "special_tokens_map.json", "vocab.json", "merges.txt"]


class Model(NamedTuple):
    folder: Path
    # Names its conversions, and changes with its files.
    key: str
    vocab_size: int


def download(name: str, patterns: list[str]) -> Path:
    try:
        return Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns="*/*"))
    except Exception as error:
        # The Hub's client raises its own errors and those of its HTTP library.
        cause = " ".join(str(error).split())
        raise Failure(f"{name} is not a folder, and cannot be downloaded: {cause}") from error


def random_model(cache: Cache) -> Path:
    folder = cache.root / "models" / RANDOM

    def make() -> None:
        tokenizer = download(DEFAULT, TOKENIZER_FILES)
        shutil.rmtree(folder, ignore_errors=True)
        python, shapes = cache.programs("convert") / "python", json.dumps({RANDOM: RANDOM_CONFIG})
        cache.run(f"make-{RANDOM}", [python, "-m", "bundle.weights", "cpu", folder.parent, shapes])
        for pattern in TOKENIZER_FILES:
            for file in tokenizer.glob(pattern):
                shutil.copyfile(file, folder / file.name)

    return once(folder, RANDOM_CONFIG, make)


def find(name: str, cache: Cache) -> Model:
    if name == RANDOM:
        folder = random_model(cache)
    elif Path(name).is_dir():
        folder = Path(name).resolve()
        name = folder.name
    else:
        folder = download(name, ["*config.json", "*.safetensors*", *TOKENIZER_FILES])
    config = folder / "config.json"
    try:
        vocab_size = json.loads(config.read_bytes())["vocab_size"]
    except (OSError, ValueError, KeyError) as error:
        raise Failure(f"cannot read vocab_size from {config}: {error}") from error
    files = [config, *sorted(folder.glob("*.safetensors"))]
    facts = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    digest = hashlib.sha256(str(facts).encode()).hexdigest()
    return Model(folder, f"{Path(name).name}-{digest[:8]}", vocab_size)
