"""The process around one engine.

A method returns a `Refusal` when the input is at fault. If it raises, the actor is replaced.
"""

import asyncio
import dataclasses
import re
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .. import _log
from .._engine import Engine
from .._native import EngineError
from .._outputs import EngineInfo, RequestOutput, Stats
from .._params import SamplingParams
from .._tensors import import_tensors
from . import _weights
from ._weights import Refs

# How long an exchange gathers results, and so how long the engine can go without new work.
_EXCHANGE_S = 0.02

_BAD_INPUT = (TypeError, ValueError, EngineError)


@dataclass(frozen=True)
class Source:
    """What every engine of a pool starts from. `files` stand in for a folder called `model`."""

    model: str
    files: dict[str, bytes] | None
    weights: Refs | None
    settings: dict[str, Any]


@dataclass(frozen=True)
class Status:
    info: EngineInfo
    fingerprint: str
    weight_version: str


@dataclass(frozen=True)
class Refusal:
    error: Exception


@dataclass(frozen=True)
class Job:
    index: int
    prompt: Any
    params: SamplingParams


@dataclass(frozen=True)
class Progress:
    finished: list[RequestOutput]
    load: int
    """Samples that are running or waiting."""


class EngineActor:
    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._tasks: set[asyncio.Task[None]] = set()
        self._finished: list[RequestOutput] = []
        self._open: dict[int, int] = {}
        # The step at which samples were submitted, and how many.
        self._recent: list[tuple[int, int]] = []

    def start(self, source: Source) -> Status | Refusal:
        weights = None if source.weights is None else _weights.load(source.weights)
        with tempfile.TemporaryDirectory(prefix="rollick-") as folder:
            for name, content in (source.files or {}).items():
                Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
                Path(folder, name).write_bytes(content)
            model = source.model if source.files is None else folder
            try:
                self._engine = Engine(model, weights=weights, **source.settings)
            except _BAD_INPUT as error:
                return Refusal(error)
        self._name = source.model
        return self._status()

    def update(self, updates: list[Refs], version: str | None, complete: bool) -> Status | Refusal:
        for refs in updates:
            tensors = _weights.load(refs)
            try:
                with _log.flushing():
                    self._engine._native.update_weights(import_tensors(tensors), version, complete)
            except (TypeError, ValueError) as error:
                return Refusal(error)
        return self._status()

    def exchange(self, jobs: list[Job], options: dict[str, Any]) -> Progress | Refusal:
        """Starts `jobs`, and returns the groups that finish soon, of these or earlier ones."""
        if jobs:
            self._open |= {job.index: job.params.n for job in jobs}
            self._recent.append((_steps(self._engine.stats), sum(job.params.n for job in jobs)))
            running = _run(self._engine, jobs, options, self._finish)
            self._tasks.add(self._loop.create_task(running))
        waiting = asyncio.wait(self._tasks, timeout=_EXCHANGE_S, return_when="FIRST_EXCEPTION")
        done, self._tasks = self._loop.run_until_complete(waiting)
        for error in [task.exception() for task in done]:
            if isinstance(error, _BAD_INPUT):
                # This raises if it was the engine that failed, and not the request.
                self._engine.reset_prefix_cache()
                return Refusal(error)
            if error:
                raise error
        finished, self._finished = self._finished, []
        return Progress(finished, self._load())

    def abort(self) -> Status:
        for task in self._tasks:
            task.cancel()
        if self._tasks:
            self._loop.run_until_complete(asyncio.wait(self._tasks))
        self._tasks, self._finished, self._open, self._recent = set(), [], {}, []
        return self._status()

    def stats(self) -> Stats:
        return self._engine.stats

    def _finish(self, output: RequestOutput) -> None:
        del self._open[output.index]
        self._finished.append(output)

    def _load(self) -> int:
        # Counting open groups alone would starve the batch, as each waits for its longest sample.
        # The gauges count samples, but miss those submitted since the last whole step began.
        stats = self._engine.stats
        self._recent = [(step, n) for step, n in self._recent if _steps(stats) < step + 2]
        unseen = sum(n for _, n in self._recent)
        return min(stats.running + stats.waiting + unseen, sum(self._open.values()))

    def _status(self) -> Status:
        info = dataclasses.replace(self._engine.info, model=self._name)
        return Status(info, self._engine.fingerprint, self._engine.weight_version)


# Not a method: Ray runs the calls of a class with any async one concurrently.
async def _run(
    engine: Engine,
    jobs: list[Job],
    options: dict[str, Any],
    finish: Callable[[RequestOutput], None],
) -> None:
    prompts, params = [job.prompt for job in jobs], [job.params for job in jobs]
    try:
        async for output in engine.generate_async(prompts, params, **options):
            finish(dataclasses.replace(output, index=jobs[output.index].index))
    except _BAD_INPUT as error:
        raise _renumbered(error, lambda place: jobs[place].index) from None


def _steps(stats: Stats) -> int:
    return stats.graph_steps + stats.eager_steps


def _renumbered(error: Exception, index_of: Callable[[int], int]) -> Exception:
    """The engine names a prompt by its place in this actor's share."""
    kind = next(kind for kind in _BAD_INPUT if isinstance(error, kind))
    return kind(re.sub(r"^prompt (\d+)", lambda m: f"prompt {index_of(int(m[1]))}", str(error)))
