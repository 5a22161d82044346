"""The workloads as requests."""

import random
from collections.abc import Sequence
from typing import NamedTuple

from bundle.plan import WORKLOADS, Group

TEMPERATURE, TOP_P = 1.0, 0.95
# Longer than Rollick's, so that a peer has compiled its kernels for many rows too.
WARM_UP = [Group(prompts=1, prompt_tokens=64, n=2, new_tokens=4)]
NAMES = ["grpo", "ragged", "long", "single", "prefill", "tail"]
GROUPS = WORKLOADS | {"long": [Group(2, 128, 8, 1024)]}


class Request(NamedTuple):
    prompt: list[int]
    n: int
    new_tokens: int
    top_p: float = TOP_P
    # With none, EOS is ignored.
    eos_ids: Sequence[int] = ()


class Sample(NamedTuple):
    tokens: list[int]
    # Those of its first tokens, as far as the engine gives them.
    logprobs: Sequence[float] = ()


def groups(workload: str, smoke: bool) -> list[Group]:
    if not smoke:
        return GROUPS[workload]
    return [
        Group(max(prompts // 8, 1), min(prompt_tokens, 16), min(n, 2), max(new_tokens // 32, 1))
        for prompts, prompt_tokens, n, new_tokens in GROUPS[workload]
    ]


def draw(groups: list[Group], vocab_size: int) -> list[Request]:
    """Fresh prompts, which no cache holds, from the same ids as in `rollick bench`."""
    end = min(vocab_size, 20_000)
    return [
        Request(random.choices(range(end // 20, end), k=prompt_tokens), n, new_tokens)
        for prompts, prompt_tokens, n, new_tokens in groups
        for _ in range(prompts)
    ]


def check(requests: list[Request], answers: list[list[Sample]]) -> None:
    if len(answers) != len(requests):
        raise RuntimeError(f"{len(answers)} of {len(requests)} requests were answered")
    for request, samples in zip(requests, answers, strict=True):
        made = [len(sample.tokens) for sample in samples]
        least = 1 if request.eos_ids else request.new_tokens
        if len(made) != request.n or not least <= min(made) <= max(made) <= request.new_tokens:
            raise RuntimeError(f"asked for {request.n} x {request.new_tokens} tokens, got {made}")
        if any(set(sample.tokens[:-1]).intersection(request.eos_ids) for sample in samples):
            raise RuntimeError("a sample went on after EOS")


def counted_tokens(workload: str, requests: list[Request], answers: list[list[Sample]]) -> int:
    if workload == "prefill":
        return sum(len(request.prompt) for request in requests)
    return sum(len(sample.tokens) for samples in answers for sample in samples)
