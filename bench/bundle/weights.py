"""Makes a model with random bf16 weights for each shape."""

import json
import sys
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM


def main(device: str, folder: str, shapes: str) -> None:
    from_config: Any = AutoModelForCausalLM.from_config
    torch.manual_seed(0)
    for name, config in json.loads(shapes).items():
        # Drawing 8 billion numbers takes a GPU a moment, and a CPU a minute.
        with torch.device(device):
            model = from_config(AutoConfig.for_model(**config), dtype=torch.bfloat16)
        # Only a whole model gets the name that the benchmark looks for.
        draft = Path(folder, "draft")
        model.save_pretrained(draft, max_shard_size="2GB")
        draft.rename(draft.with_name(name))


if __name__ == "__main__":
    main(*sys.argv[1:])
