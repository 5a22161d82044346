"""Times two ways of sampling against each other, in turns of a tenth of a second.

On a shared machine, whole runs differ by more than a small cost does. In short turns, a busy
neighbour slows both sides alike.
"""

import contextlib
import random
import statistics
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from compare import workloads

from rollick import Engine, RequestHandle

TURN_SECONDS = 0.1


@dataclass(frozen=True)
class Side:
    """An engine's settings, and the sampling parameters that its requests add."""

    settings: Mapping[str, Any]
    params: Mapping[str, Any] = field(default_factory=dict)


def take_turn(engine: Engine, handles: list[RequestHandle]) -> float:
    start = time.perf_counter()
    engine.resume()
    with contextlib.suppress(TimeoutError):
        for handle in handles:
            handle.result(timeout=max(start + TURN_SECONDS - time.perf_counter(), 0))
    engine.pause("keep", clear_cache=False)
    return time.perf_counter() - start


def submit(engine: Engine, side: Side, request: workloads.Request, seed: int) -> RequestHandle:
    return engine.submit(
        request.prompt,
        n=request.n,
        seed=seed,
        max_tokens=request.new_tokens,
        temperature=workloads.TEMPERATURE,
        top_p=request.top_p,
        ignore_eos=True,
        **side.params,
    )


def seconds(sides: dict[Engine, Side], requests: list[workloads.Request]) -> dict[Engine, float]:
    """The time that each of the paused engines takes for the same requests."""
    seeded = [(request, random.getrandbits(32)) for request in requests]
    handles = {own: [submit(own, sides[own], *pair) for pair in seeded] for own in sides}
    spent = dict.fromkeys(random.sample(list(sides), len(sides)), 0.0)
    while going := [own for own in spent if not all(handle.done() for handle in handles[own])]:
        # Whoever is behind goes next, so both are at the same step at about the same time.
        engine = min(going, key=spent.__getitem__)
        spent[engine] += take_turn(engine, handles[engine])
    return spent


def speed(model: str, workload: str, side: Side, baseline: Side, rounds: int) -> str:
    """That of `side` over that of `baseline`: the median of the rounds, and their range."""
    ratios = []
    for _ in range(rounds):
        with Engine(model, **baseline.settings) as base, Engine(model, **side.settings) as other:
            sides = {base: baseline, other: side}
            for engine in sides:
                engine.pause("keep", clear_cache=False)
            for groups in (workloads.WARM_UP, workloads.GROUPS[workload]):
                spent = seconds(sides, workloads.draw(groups, base.info.vocab_size))
            ratios.append(spent[base] / spent[other])
    return f"{statistics.median(ratios):.3f}x ({min(ratios):.3f} to {max(ratios):.3f})"
