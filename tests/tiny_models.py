"""Tiny random models, made and saved by transformers."""

import json

import torch
from transformers import AutoConfig, AutoModelForCausalLM

VOCAB_SIZE = 301


def save_tiny(folder, model_type="llama", dtype=torch.float32, max_shard_size="1GB", **overrides):
    sizes = {
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 96,
        "intermediate_size": 136,
        "num_hidden_layers": 3,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
    }
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **sizes | overrides))
    # The stock initialization has unit norms, zero biases and flat attention, which hide mistakes.
    with torch.no_grad():
        for name, weight in model.named_parameters():
            spread = 1.5 / weight.shape[-1] ** 0.5 if weight.ndim == 2 else 0.2
            weight.normal_(1.0 if "norm" in name else 0.0, spread)
    model.to(dtype).save_pretrained(folder, max_shard_size=max_shard_size)
    return folder


def edit_config(folder, remove=(), **changes):
    path = folder / "config.json"
    config = {
        key: value for key, value in json.loads(path.read_text()).items() if key not in remove
    }
    path.write_text(json.dumps(config | changes))
