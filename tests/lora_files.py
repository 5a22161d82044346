"""Random LoRA adapters for a checkpoint, in PEFT's format, written without torch."""

import json
from pathlib import Path

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file

WEIGHTS = "adapter_model.safetensors"


def save_adapter(model: Path, folder: Path, seed: int = 0, rank: int = 4) -> str:
    """Adapts every projection. Returns the folder, as a request names it."""
    rng, tensors = np.random.default_rng(seed), {}
    with safe_open(model / "model.safetensors", "numpy") as file:
        for name in sorted(file.keys()):
            if name.endswith("_proj.weight"):
                outputs, inputs = file.get_slice(name).get_shape()
                for side, shape in [("A", (rank, inputs)), ("B", (outputs, rank))]:
                    own = f"base_model.model.{name.removesuffix('weight')}lora_{side}.weight"
                    tensors[own] = rng.normal(0, 0.1, shape).astype(np.float32)
    folder.mkdir(parents=True, exist_ok=True)
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    save_file(tensors, folder / WEIGHTS)
    return str(folder)
