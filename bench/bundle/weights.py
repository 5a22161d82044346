"""Makes a model with random bf16 weights for each shape."""

import json
import sys
from pathlib import Path

import torch
from tiny_models import random_model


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
