"""Starts an engine on the model as verl's trainer sees it."""

import json
import math
import re
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

from .._engine import Engine

_WEIGHT_FILES = ["*.safetensors", "*.safetensors.index.json"]
_HALVES = {"bfloat16": "BF16", "float16": "F16"}
_EMBEDDING, _HEAD = "embed_tokens.weight", "lm_head.weight"


def load_engine(model_config: Any, settings: dict[str, Any]) -> Engine:
    """The weights are those at `path`, even under `load_format=dummy`, so no sample is noise.

    The other files there may not hold, given `override_config`, `hf_config_path` and
    `tokenizer_path`.
    """
    with tempfile.TemporaryDirectory(prefix="rollick-") as folder:
        files = _weight_files(model_config.local_path)
        # The engine reads no .bin, but refuses one that may be the later save.
        for file in *files, *files[0].parent.glob("*.bin"):
            Path(folder, file.name).symlink_to(file.resolve())
        model_config.hf_config.to_json_file(f"{folder}/config.json", use_diff=False)
        if model_config.generation_config is not None:
            model_config.generation_config.to_json_file(f"{folder}/generation_config.json")
        if model_config.tokenizer is not None:
            model_config.tokenizer.save_pretrained(folder)
        return Engine(folder, **settings)


def kept_in_f32(model: str, dtype: str) -> set[str]:
    """The `common_name`s of the f32 tensors in a checkpoint that is otherwise of `dtype`."""
    stored: dict[str, str] = {}
    sizes = Counter[str]()
    for file in _weight_files(model):
        if file.suffix == ".safetensors":
            for name, entry in _header(file).items():
                stored[common_name(name)] = entry["dtype"]
                sizes[entry["dtype"]] += math.prod(entry["shape"])
    if sizes.most_common(1)[0][0] != _HALVES.get(dtype):
        return set()
    # A tied pair is stored once but may be sent twice, and must arrive equal.
    for name, twin in (_HEAD, _EMBEDDING), (_EMBEDDING, _HEAD):
        stored.setdefault(name, stored.get(twin, ""))
    return {name for name, kind in stored.items() if kind == "F32"}


def common_name(name: str) -> str:
    """Without what a checkpoint, transformers and PEFT spell differently."""
    name = re.sub(r"^((language_)?model\.)+", "", name)
    name = name.replace(".base_layer.", ".").replace(".block_sparse_moe.", ".mlp.")
    return re.sub(r"\.router\.(layer\.)?", ".gate.", name)


def _header(file: Path) -> dict[str, Any]:
    with file.open("rb") as stream:
        header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
    return {name: entry for name, entry in header.items() if name != "__metadata__"}


def _weight_files(model: str) -> list[Path]:
    folder = Path(model)
    if not folder.is_dir():
        from huggingface_hub import snapshot_download

        folder = Path(snapshot_download(model, allow_patterns=_WEIGHT_FILES))
    files = [file for pattern in _WEIGHT_FILES for file in folder.glob(pattern)]
    if not files:
        raise ValueError(f"{model} has no safetensors files, which Rollick needs to start")
    return files
