"""Runs the engines one at a time, in a fresh process for each turn."""

import json
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from . import process
from .engines import Setup
from .machine import Disturbance
from .results import Results, Run
from .rollouts import Rollick
from .variants import Variant
from .workloads import Request

# Takes workloads and a log file. Yields a `workload` and its `rate`, or its `failure`, for each.
Turn = Callable[[list[str], Path], Iterator[dict[str, Any]]]

# `rollick bench` cannot scale a workload down, but these take a few seconds.
ROLLICK_SMOKE = ["single", "prefill"]


def failed_turn(cause: str) -> Turn:
    return lambda workloads, _: ({"workload": name, "failure": cause} for name in workloads)


def rollick_turn(rollick: Rollick, variant: Variant, smoke: bool) -> Turn:
    def turn(workloads: list[str], log: Path) -> Iterator[dict[str, Any]]:
        if smoke and not (workloads := [name for name in workloads if name in ROLLICK_SMOKE]):
            return
        options = ["--json", "--workload", ",".join(workloads), *variant.options]
        try:
            process.run(rollick.command("bench", *options), log)
            if not (reports := process.json_lines(log, "device")):
                raise process.Failure(f"it printed no report; see {log}")
        except process.Failure as failure:
            yield from failed_turn(str(failure))(workloads, log)
        else:
            for row in reports[0]["workloads"]:
                yield {key: row[key] for key in ("workload", "rate", "share")}

    return turn


def peer_turn(python: Path, setup: Setup, smoke: bool, tail: Sequence[Request] = ()) -> Turn:
    def turn(workloads: list[str], log: Path) -> Iterator[dict[str, Any]]:
        arguments = [json.dumps(setup), json.dumps(smoke), json.dumps(tail), *workloads]
        cause = f"it printed no rate; see {log}"
        try:
            process.run([python, "-m", "compare.worker", *arguments], log)
        except process.Failure as failure:
            cause = str(failure)
        rows = process.json_lines(log, "workload")
        yield from rows
        if left := workloads[len(rows) :]:
            yield {"workload": left[0], "failure": cause}
            # A failure on one workload must not cost the peer its others.
            if left[1:]:
                yield from turn(left[1:], log.with_stem(f"{log.stem}-{left[1]}"))

    return turn


def play_round(number: int, turns: dict[str, Turn], results: Results, logs: Path) -> None:
    # Decided beforehand, so that the order of the turns has no say in it.
    due = {
        engine: [name for name in results.workloads if results.is_due(engine, name)]
        for engine in turns
    }
    # Back and forth, so that a drifting machine favours nobody.
    for engine in turns if number % 2 else reversed(turns):
        if not due[engine]:
            continue
        disturbance = Disturbance()
        log = process.log_of(logs, f"round-{number}", engine)
        rows = list(turns[engine](due[engine], log))
        for row in rows:
            run = Run(number, engine, disturbance=disturbance.share(), **row)
            results.runs.append(run)
            outcome = f"failed: {run.failure}" if run.failure else f"{run.rate:.1f} tokens/s"
            print(f"round {number}, {engine}, {run.workload}: {outcome}", file=sys.stderr)
