"""Makes a model with random bf16 weights for each shape."""

import json
import sys
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from .shapes import Config


def random_model(config: Config, device: str, dtype: Any = torch.bfloat16, **options: str) -> Any:
    # Drawing 8 billion numbers takes a GPU a moment, and a CPU a minute.
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(
            AutoConfig.for_model(**config), dtype=dtype, **options
        )
    return model.eval().requires_grad_(False)


def main(device: str, folder: str, shapes: str) -> None:
    torch.manual_seed(0)
    for name, config in json.loads(shapes).items():
        # Only a whole model gets the name that the benchmark looks for.
        draft = Path(folder, "draft")
        random_model(config, device).save_pretrained(draft, max_shard_size="2GB")
        draft.rename(draft.with_name(name))
        # The checks share the GPU meanwhile.
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main(*sys.argv[1:])
