"""Adapters in Ray's object store, so that a replacement gets the ones that the others have."""

import json
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import ray

from .._adapters import folder_of, tensors_of
from .._engine import Engine
from .._native import AdaptersFullError
from . import _weights

# The engine refuses an adapter_model.bin that is the later save, so the copies keep their times.
_FILES = ("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin")


@dataclass(frozen=True)
class _Folder:
    """A copy, since a trainer may overwrite or delete its checkpoints."""

    path: str
    files: Any


@dataclass(frozen=True)
class _Tensors:
    config_json: str
    tensors: Any


StoredAdapter: TypeAlias = _Folder | _Tensors


def store(source: Any, config: Any) -> StoredAdapter:
    """Copies whatever `Engine.load_adapter` takes."""
    if (folder := folder_of(source, config)) is None:
        tensors, config_json = tensors_of(source, config)
        return _Tensors(config_json, _weights.store(tensors))
    if not Path(folder).is_dir():
        raise ValueError(f"{folder}: there is no such folder")
    paths = filter(Path.is_file, (Path(folder, name) for name in _FILES))
    files = {path.name: (path.read_bytes(), path.stat().st_mtime_ns) for path in paths}
    return _Folder(folder, ray.put(files))


def load(engine: Engine, name: str, adapter: StoredAdapter) -> None:
    if isinstance(adapter, _Tensors):
        engine.load_adapter(name, _weights.load(adapter.tensors), json.loads(adapter.config_json))
        return
    with tempfile.TemporaryDirectory(prefix="rollick-") as folder:
        files: Any = ray.get(adapter.files)
        for file, (content, written) in files.items():
            Path(folder, file).write_bytes(content)
            os.utime(Path(folder, file), ns=(written, written))
        try:
            engine.load_adapter(name, folder)
        except ValueError as error:
            # The user has never seen this copy's path.
            kind = AdaptersFullError if isinstance(error, AdaptersFullError) else ValueError
            raise kind(str(error).replace(folder, adapter.path)) from None
