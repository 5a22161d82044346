"""The workloads as requests, and what Rollick aims for on each."""

import random
from typing import NamedTuple

from bundle.plan import WORKLOADS, Group

TEMPERATURE, TOP_P = 1.0, 0.95
# Longer than Rollick's, so that a peer has compiled its kernels for many rows too.
WARM_UP = [Group(prompts=1, prompt_tokens=64, n=2, new_tokens=4)]


class Target(NamedTuple):
    ratio: float
    share: float


TARGETS = {
    "grpo": Target(2.0, 0.75),
    "ragged": Target(2.0, 0.65),
    "single": Target(1.3, 0.80),
    "prefill": Target(1.2, 0.80),
}


class Request(NamedTuple):
    prompt: list[int]
    n: int
    new_tokens: int


def groups(workload: str, smoke: bool) -> list[Group]:
    if not smoke:
        return WORKLOADS[workload]
    return [
        Group(max(prompts // 8, 1), min(prompt_tokens, 16), min(n, 2), max(new_tokens // 32, 1))
        for prompts, prompt_tokens, n, new_tokens in WORKLOADS[workload]
    ]


def draw(groups: list[Group], vocab_size: int) -> list[Request]:
    """Fresh prompts, which no cache holds, from the same ids as in `rollick bench`."""
    end = min(vocab_size, 20_000)
    return [
        Request(random.choices(range(end // 20, end), k=prompt_tokens), n, new_tokens)
        for prompts, prompt_tokens, n, new_tokens in groups
        for _ in range(prompts)
    ]


def check(requests: list[Request], lengths: list[list[int]]) -> None:
    """`lengths` has those of each request's samples."""
    if len(lengths) != len(requests):
        raise RuntimeError(f"{len(lengths)} of {len(requests)} requests were answered")
    for request, made in zip(requests, lengths, strict=True):
        if made != [request.new_tokens] * request.n:
            raise RuntimeError(f"asked for {request.n} x {request.new_tokens} tokens, got {made}")


def counted_tokens(workload: str, requests: list[Request]) -> int:
    if workload == "prefill":
        return sum(len(request.prompt) for request in requests)
    return sum(request.n * request.new_tokens for request in requests)
