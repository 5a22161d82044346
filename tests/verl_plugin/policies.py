"""A tiny mixture of experts, and two sets of weights for it."""

import torch
from chat_models import HERMES, save_chat, save_scripted
from safetensors.torch import load_file, save_file
from tiny_models import MIXTURE
from transformers import AutoModelForCausalLM

# Large enough to need two buckets of 1 MiB.
SHAPE = MIXTURE | {"intermediate_size": 800}
PIECES = [b"I ", b"add. ", b'<tool_call>{"name": "add", "arguments": {"a": 2, "b": 5}}</tool_call>']
PIECE_IDS = [261, 262, 263]
# Ids past the tokenizer's, whose last is a pad token that transformers adds.
PADDING = range(265, 301)


def save_policies(root):
    """`start` is the checkpoint, and `random` differs in every tensor. `caller` calls a tool."""
    folders = {name: root / name for name in ("start", "random", "caller")}
    save_chat(folders["start"], HERMES, PIECES, **SHAPE)
    save_chat(folders["random"], HERMES, PIECES, **SHAPE)
    assert save_scripted(folders["caller"], PIECES, HERMES, **SHAPE)[:-1] == PIECE_IDS
    start = load_file(folders["start"] / "model.safetensors")
    # The noise gives the caller's routers something to choose by.
    for name, share in ("random", 0.1), ("caller", 0.02):
        path = folders[name] / "model.safetensors"
        weights = {
            key: (one + share * start[key]).bfloat16() for key, one in load_file(path).items()
        }
        save_file(weights, path, {"format": "pt"})
    return folders


def load_model(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
