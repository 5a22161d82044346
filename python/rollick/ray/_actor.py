"""The process around one engine.

A method returns a `Refusal` when the input is at fault. If it raises, the actor is replaced.
Pauses and sleeps always keep requests here, as the pool has seen to the other modes by then.
"""

import asyncio
import contextlib
import dataclasses
import re
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from .. import _log
from .._engine import Engine, PauseMode
from .._native import EngineError
from .._outputs import EngineInfo, RequestOutput, Stats
from .._params import SamplingParams
from .._tensors import import_tensors
from . import _adapters, _weights
from ._adapters import StoredAdapter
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
class State:
    """All that has been done to a pool since it started."""

    dropped: bool = False
    """A level 2 sleep dropped the source's weights, so the updates are all that there is."""
    updates: list[Refs] = field(default_factory=list)
    adapters: dict[str, StoredAdapter] = field(default_factory=dict)
    pause: PauseMode | None = None
    sleep: PauseMode | None = None


@dataclass(frozen=True)
class Status:
    info: EngineInfo
    fingerprint: str
    weight_version: str
    adapters: dict[str, str]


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

    def restore(self, state: State, version: str) -> Status:
        """Catches up from any earlier state. No request is in progress."""
        engine = self._engine
        if state.dropped:
            engine.sleep(2, "keep")
        for refs in state.updates:
            # The label is empty if it is the fingerprint of weights that are not yet whole.
            self._update(refs, version or None, False)
        for name in engine.adapters:
            engine.unload_adapter(name)
        for name, adapter in state.adapters.items():
            _adapters.load(engine, name, adapter)
        if state.sleep:
            engine.sleep(1, "keep")
        else:
            engine.wake_up()
        self._set_paused(state.pause is not None)
        return self._status()

    def update(self, refs: Refs, version: str | None, complete: bool) -> Status | Refusal:
        return self._attempt(self._update, refs, version, complete)

    def load_adapter(self, name: str, adapter: StoredAdapter) -> Status | Refusal:
        return self._attempt(_adapters.load, self._engine, name, adapter)

    def unload_adapter(self, name: str) -> Status | Refusal:
        return self._attempt(self._engine.unload_adapter, name)

    def pause(self, clear_cache: bool) -> Status | Refusal:
        return self._attempt(self._engine.pause, "keep", clear_cache)

    def resume(self) -> Status | Refusal:
        return self._attempt(self._engine.resume)

    def sleep(self, level: Literal[1, 2]) -> Status | Refusal:
        return self._attempt(self._engine.sleep, level, "keep")

    def wake_up(self) -> Status | Refusal:
        return self._attempt(self._engine.wake_up)

    def exchange(self, jobs: list[Job], options: dict[str, Any], cut: bool) -> Progress | Refusal:
        """Starts `jobs`, and returns the groups that finish soon, of these or earlier ones.

        With `cut`, all of them end as aborted, with their tokens so far.
        """
        with self._cutting() if cut else contextlib.nullcontext():
            self._submit(jobs, options)
        return self._collect()

    def abort(self) -> Status:
        for task in self._tasks:
            task.cancel()
        if self._tasks:
            self._loop.run_until_complete(asyncio.wait(self._tasks))
        self._tasks, self._finished, self._open, self._recent = set(), [], {}, []
        return self._status()

    def stats(self) -> Stats:
        return self._engine.stats

    def _submit(self, jobs: list[Job], options: dict[str, Any]) -> None:
        if jobs:
            self._open |= {job.index: job.params.n for job in jobs}
            self._recent.append((_steps(self._engine.stats), sum(job.params.n for job in jobs)))
            running = _run(self._engine, jobs, options, self._finish)
            self._tasks.add(self._loop.create_task(running))

    @contextlib.contextmanager
    def _cutting(self) -> Iterator[None]:
        was_paused = self._engine.is_paused
        self._set_paused(True)
        yield
        # A task submits its requests when it first runs.
        self._loop.run_until_complete(asyncio.sleep(0))
        self._engine.pause("abort", clear_cache=False)
        self._set_paused(was_paused)

    def _set_paused(self, paused: bool) -> None:
        if paused:
            self._engine.pause("keep", clear_cache=False)
        else:
            self._engine.resume()

    def _collect(self) -> Progress | Refusal:
        waiting = asyncio.wait(self._tasks, timeout=_EXCHANGE_S, return_when="FIRST_EXCEPTION")
        done, self._tasks = self._loop.run_until_complete(waiting)
        for error in [task.exception() for task in done]:
            if isinstance(error, _BAD_INPUT):
                return self._refusal(error)
            if error:
                raise error
        finished, self._finished = self._finished, []
        return Progress(finished, self._load())

    def _update(self, refs: Refs, version: str | None, complete: bool) -> None:
        tensors = _weights.load(refs)
        with _log.flushing():
            self._engine._native.update_weights(import_tensors(tensors), version, complete)

    def _attempt(self, change: Callable[..., None], *args: Any) -> Status | Refusal:
        try:
            change(*args)
        except (TypeError, ValueError) as error:
            return Refusal(error)
        except EngineError as error:
            return self._refusal(error)
        return self._status()

    def _refusal(self, error: Exception) -> Refusal:
        # This raises if it was the engine that failed, and not the call.
        self._engine.reset_prefix_cache()
        return Refusal(error)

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
        engine = self._engine
        info = dataclasses.replace(engine.info, model=self._name)
        return Status(info, engine.fingerprint, engine.weight_version, engine.adapters)


# Not a method: Ray runs the calls of a class with any async one concurrently.
async def _run(
    engine: Engine,
    jobs: list[Job],
    options: dict[str, Any],
    finish: Callable[[RequestOutput], None],
) -> None:
    prompts, params = [job.prompt for job in jobs], [job.params for job in jobs]
    chat, rest = options["chat"], options["request"]
    try:
        # As ids, they are submitted before this task first waits, which a cut counts on.
        async for output in engine.generate_async(engine.encode(prompts, **chat), params, **rest):
            finish(dataclasses.replace(output, index=jobs[output.index].index))
    except _BAD_INPUT as error:
        raise _renumbered(error, lambda place: jobs[place].index) from None


def _steps(stats: Stats) -> int:
    return stats.graph_steps + stats.eager_steps


def _renumbered(error: Exception, index_of: Callable[[int], int]) -> Exception:
    """The engine names a prompt by its place in this actor's share."""
    kind = next(kind for kind in _BAD_INPUT if isinstance(error, kind))
    return kind(re.sub(r"^prompt (\d+)", lambda m: f"prompt {index_of(int(m[1]))}", str(error)))
