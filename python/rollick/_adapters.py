"""LoRA adapters, as the native module takes them."""

import json
from collections.abc import Mapping
from typing import Any


def config_as_json(config: Any) -> str:
    fields = config.to_dict() if hasattr(config, "to_dict") else config
    if not isinstance(fields, Mapping):
        raise TypeError("an adapter's tensors need its config: a LoraConfig or a mapping")
    # PEFT keeps its targets in sets.
    return json.dumps(dict(fields), default=sorted)
