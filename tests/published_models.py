"""Downloads pretrained models from the Hugging Face Hub."""

from collections.abc import Sequence
from pathlib import Path

from huggingface_hub import snapshot_download

TOKENIZER_FILES = ("tokenizer*", "special_tokens_map.json", "vocab.json", "merges.txt", "*.jinja")
MODEL_FILES = ("*config.json", "*.safetensors*", *TOKENIZER_FILES)


def download(name: str, patterns: Sequence[str] = MODEL_FILES) -> Path:
    return Path(snapshot_download(name, allow_patterns=list(patterns), ignore_patterns="*/*"))
