"""Starts an engine on the model as verl's trainer sees it."""

import tempfile
from pathlib import Path
from typing import Any

from .._engine import Engine

_WEIGHT_FILES = ["*.safetensors", "*.safetensors.index.json"]


def load_engine(model_config: Any, settings: dict[str, Any]) -> Engine:
    """The weights are those at `path`, even under `load_format=dummy`, so no sample is noise.

    The other files there may not hold, given `override_config`, `hf_config_path` and
    `tokenizer_path`.
    """
    with tempfile.TemporaryDirectory(prefix="rollick-") as folder:
        for file in _weight_files(model_config.local_path):
            Path(folder, file.name).symlink_to(file.absolute())
        model_config.hf_config.to_json_file(f"{folder}/config.json", use_diff=False)
        if model_config.generation_config is not None:
            model_config.generation_config.to_json_file(f"{folder}/generation_config.json")
        if model_config.tokenizer is not None:
            model_config.tokenizer.save_pretrained(folder)
        return Engine(folder, **settings)


def _weight_files(model: str) -> list[Path]:
    folder = Path(model)
    if not folder.is_dir():
        from huggingface_hub import snapshot_download

        folder = Path(snapshot_download(model, allow_patterns=_WEIGHT_FILES))
    files = [file for pattern in _WEIGHT_FILES for file in folder.glob(pattern)]
    if not files:
        raise ValueError(f"{model} has no safetensors files, which Rollick needs to start")
    return files
