"""Checkpoints of a tiny Llama, written without torch so that a run starts at once."""

import json
from pathlib import Path

import numpy as np
from lora_files import save_adapter
from safetensors.numpy import save_file

VOCAB, CONTEXT, WIDTH, LAYERS = 200, 256, 64, 2
VERSIONS = ("a", "b", "c")
ADAPTERS = ("x", "y")
# This name is given to each of the adapters in turn.
MOVING = "moving"
CONFIG = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": VOCAB,
    "hidden_size": WIDTH,
    "intermediate_size": WIDTH,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": CONTEXT,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "eos_token_id": 0,
}


def save_versions(root: Path) -> None:
    """A folder for each version and each adapter.

    They share no weights, so stale KV changes every logprob.
    """
    rows = {"model.embed_tokens": VOCAB, "lm_head": VOCAB}
    norms = ["model.norm"]
    for layer in (f"model.layers.{index}" for index in range(LAYERS)):
        rows |= {f"{layer}.self_attn.{name}_proj": WIDTH for name in "qo"}
        rows |= {f"{layer}.self_attn.{name}_proj": WIDTH // 2 for name in "kv"}
        rows |= {f"{layer}.mlp.{name}_proj": WIDTH for name in ("gate", "up", "down")}
        norms += [f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm"]
    rng = np.random.default_rng(0)
    for version in VERSIONS:
        weights = {name: rng.normal(0, 0.19, (count, WIDTH)) for name, count in rows.items()}
        weights |= {name: rng.normal(1, 0.2, WIDTH) for name in norms}
        folder = root / version
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(CONFIG))
        tensors = {f"{name}.weight": value.astype(np.float32) for name, value in weights.items()}
        save_file(tensors, folder / "model.safetensors")
    for seed, name in enumerate(ADAPTERS):
        save_adapter(folder, root / name, seed, rank=4 + 13 * seed)


def adapter_flags(root: Path) -> list[str]:
    folders = {name: name for name in ADAPTERS} | {MOVING: ADAPTERS[0]}
    return [
        "--enable-lora",
        *(f"--lora-modules={name}={root / own}" for name, own in folders.items()),
    ]
