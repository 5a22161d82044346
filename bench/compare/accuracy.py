"""Measures the error of each engine's logprobs of its own tokens, against transformers in f32."""

import json
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from . import process
from .engines import Setup
from .results import BF16, Error, Results
from .rollouts import Rollick
from .variants import Variant
from .workloads import Request, Sample

# Takes requests and a log file. Returns one sample of each.
Sampler = Callable[[list[Request], Path], list[Sample]]


def printed(command: process.Command, key: str, log: Path) -> Any:
    process.run(command, log)
    if not (lines := process.json_lines(log, key)):
        raise process.Failure(f"it printed no {key}; see {log}")
    return lines[0][key]


def rollick_sampler(rollick: Rollick, variant: Variant) -> Sampler:
    def sample(requests: list[Request], log: Path) -> list[Sample]:
        rows = [{"token_ids": request.prompt} for request in requests]
        options = ["--seed", "0", "--max-tokens", str(requests[0].new_tokens), *variant.options]
        rollouts = rollick.generate(rows, options, log)
        return [Sample(rollout["token_ids"], rollout["logprobs"]) for rollout in rollouts]

    return sample


def peer_sampler(python: Path, setup: Setup) -> Sampler:
    def sample(requests: list[Request], log: Path) -> list[Sample]:
        arguments = ["-m", "compare.sampler", json.dumps(setup), json.dumps(requests)]
        return [Sample(*fields) for fields in printed([python, *arguments], "samples", log)]

    return sample


def score(rollick: Rollick, pairs: dict[str, list[Any]], log: Path) -> dict[str, list[list[float]]]:
    """transformers' logprobs of each pair of a prompt and its sample, by dtype."""
    with tempfile.NamedTemporaryFile("w") as source:
        json.dump(pairs, source)
        source.flush()
        arguments = ["-m", "compare.reference", str(rollick.model), str(rollick.threads)]
        return dict(printed([sys.executable, *arguments, source.name], "scores", log))


def error(logprobs: Sequence[Sequence[float]], truth: list[list[float]]) -> Error:
    gaps = [
        abs(given - true)
        for sample, reference in zip(logprobs, truth, strict=True)
        for given, true in zip(sample, reference, strict=False)
    ]
    return Error(fmean(gaps), max(gaps), len(gaps))


def measure(
    rollick: Rollick,
    samplers: dict[str, Sampler],
    requests: list[Request],
    results: Results,
    logs: Path,
) -> None:
    samples, pairs = {}, {}
    for engine, sampler in samplers.items():
        print(f"logprobs of {engine}", file=sys.stderr)
        try:
            drawn = sampler(requests, process.log_of(logs, "logprobs", engine))
            if not any(sample.logprobs for sample in drawn):
                raise process.Failure("it gave no logprobs")
        except process.Failure as failure:
            results.error_failures[engine] = str(failure)
            continue
        samples[engine] = drawn
        pairs[engine] = [(r.prompt, s.tokens) for r, s in zip(requests, drawn, strict=True)]
    if not samples:
        return

    # Variants of one precision draw the same tokens.
    distinct: list[Any] = []
    for pair in (pair for own in pairs.values() for pair in own):
        if pair not in distinct:
            distinct.append(pair)
    # The last is `fast`, if that ran, whose target rests on this row.
    ours = next((engine for engine in reversed(results.variants) if engine in samples), None)
    work = {"float32": distinct} | ({"bfloat16": pairs[ours]} if ours else {})
    print("logprobs of transformers", file=sys.stderr)
    try:
        scores = score(rollick, work, process.log_of(logs, "logprobs", "transformers"))
    except process.Failure as failure:
        results.error_failures["transformers"] = str(failure)
        return

    def truth(engine: str) -> list[list[float]]:
        return [scores["float32"][distinct.index(pair)] for pair in pairs[engine]]

    for engine, drawn in samples.items():
        results.errors[engine] = error([sample.logprobs for sample in drawn], truth(engine))
    if ours:
        results.errors[BF16], results.bf16_tokens = error(scores["bfloat16"], truth(ours)), ours
