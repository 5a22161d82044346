"""The sources of a LoRA adapter, as the native module takes them."""

import json
import os
from collections.abc import Mapping
from typing import Any

from . import _live_adapter, _live_model
from ._tensors import NamedTensors


def folder_of(source: Any, config: Any) -> str | None:
    """None if `source` is not a path."""
    if not isinstance(source, str | os.PathLike):
        return None
    if config is not None:
        raise ValueError("a folder has its own config")
    return str(os.fspath(source))


def tensors_of(source: Any, config: Any) -> tuple[NamedTensors, str]:
    """The tensors of any other source, and the JSON of their adapter_config.json."""
    if _live_model.is_model(source):
        if config is not None:
            raise ValueError("a model has its own config")
        source, config = _live_adapter.read(source)
    fields = config.to_dict() if hasattr(config, "to_dict") else config
    if not isinstance(fields, Mapping):
        raise TypeError("an adapter's tensors need its config: a LoraConfig or a mapping")
    # PEFT keeps its targets in sets.
    return source, json.dumps(dict(fields), default=sorted)
