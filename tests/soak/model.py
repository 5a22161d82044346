"""A tiny model of each kind, in several versions and with adapters."""

import json
from pathlib import Path

from chat_models import SPECIAL, save_chat
from lora_files import save_adapter
from tiny_models import HYBRID, MIXTURE

CONTEXT = 256
VERSIONS = ("a", "b", "c")
ADAPTERS = ("x", "y")
# This name is given to each of the adapters in turn, and at times to none.
MOVING = "moving"
# A hybrid takes no drafts, so no single model can show everything.
KINDS = {
    "dense": {"num_hidden_layers": 2},
    "mixture": MIXTURE | {"num_hidden_layers": 2, "mlp_only_layers": [0]},
    "hybrid": HYBRID
    | {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]},
}
SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4}
# Tokens of several bytes, which cross the borders between a grammar's parts.
PIECES = [b'{"', b'":', b'",', b'"}', b"],", b"true", b"null", b"ab", b"12", b"-1", "é".encode()]
# What each id spells. Special tokens are left out, since no grammar allows them.
SPELLINGS = {byte: bytes([byte]) for byte in range(256)}
SPELLINGS |= dict(enumerate(PIECES, start=256 + len(SPECIAL)))


class Model:
    def __init__(self, kind: str, root: Path) -> None:
        """Saves a folder in `root` for each version and each adapter.

        They share no weights, so stale KV changes every logprob.
        """
        self.root = root
        for seed, version in enumerate(VERSIONS):
            save_chat(root / version, pieces=PIECES, seed=seed, **SIZES | KINDS[kind])
        for seed, name in enumerate(ADAPTERS):
            save_adapter(root / VERSIONS[0], root / name, seed, rank=4 + 13 * seed)
        config = json.loads((root / VERSIONS[0] / "config.json").read_text())
        self.is_hybrid = "linear_attention" in config.get("layer_types", [])
        self.experts_per_token: int = config["num_hidden_layers"]
        self.experts_per_token *= config.get("num_experts_per_tok", 0)

    def flags(self, precision: str) -> list[str]:
        """Those of every server, busy or quiet."""
        return [
            *("--device", "cpu", "--threads", "1", "--precision", precision),
            *("--max-model-len", str(CONTEXT), "--enable-lora"),
            *(f"--lora-modules={name}={self.root / name}" for name in ADAPTERS),
            *["--enable-return-routed-experts"] * bool(self.experts_per_token),
        ]
