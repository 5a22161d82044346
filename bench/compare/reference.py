"""Scores samples with transformers, and prints their logprobs as a line of JSON."""

import gc
import json
import sys
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM


def score(folder: str, dtype: str, pairs: list[list[list[int]]]) -> list[list[float]]:
    model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, dtype))
    scores = []
    with torch.inference_mode():
        for prompt, tokens in pairs:
            logits = model(torch.tensor([prompt + tokens[:-1]]), use_cache=False).logits
            logprobs = logits[0, len(prompt) - 1 :].double().log_softmax(dim=-1)
            scores.append(logprobs[range(len(tokens)), tokens].tolist())
    return scores


def main(folder: str, threads: str, source: str) -> None:
    """`source` has the pairs of a prompt and its sample, for each dtype."""
    torch.set_num_threads(int(threads))
    scores = {}
    for dtype, pairs in json.loads(Path(source).read_bytes()).items():
        scores[dtype] = score(folder, dtype, pairs)
        # Two copies of a large model would not fit.
        gc.collect()
    print("\n" + json.dumps({"scores": scores}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
