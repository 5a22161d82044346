"""The process around one engine.

A method returns a `Refusal` when the input is at fault. If it raises, the actor is replaced.
Pauses and sleeps always keep requests here, as the pool has seen to the other modes by then.
"""

import asyncio
import contextlib
import dataclasses
import pickle
import tempfile
from collections.abc import Callable, Coroutine, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeVar

from .. import _log
from .._engine import Engine, PauseMode
from .._handle import RequestHandle
from .._native import EngineError
from .._outputs import Completion, EngineInfo, RequestOutput, Stats
from .._params import SamplingParams
from .._prompts import Chat, encode_each
from .._tensors import import_tensors
from . import _adapters, _weights
from ._adapters import StoredAdapter
from ._weights import Refs

# How long an exchange gathers results, and so how long the engine can go without new work.
EXCHANGE_S = 0.02

T = TypeVar("T")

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
    """The prompt's place in its call."""
    params: SamplingParams
    prompt: bytes
    options: bytes
    """Both are pickles, made during the call: the caller may then change its lists, and what
    cannot be sent fails that call alone."""


@dataclass(frozen=True)
class Ended:
    """A group whose samples have all been sent."""

    rest: RequestOutput
    seeds: list[int]
    """Those of the samples, in the group's order."""


@dataclass
class Progress:
    """What has happened since the last exchange, by serial."""

    samples: dict[int, list[Completion]] = field(default_factory=dict)
    endings: dict[int, Ended | Exception] = field(default_factory=dict)
    load: int = 0
    """Samples that are running or waiting."""


@dataclass(frozen=True)
class _Open:
    handle: RequestHandle
    n: int
    task: asyncio.Task[None]


class EngineActor:
    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._open: dict[int, _Open] = {}
        self._progress = Progress()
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
        self._engine._name = source.model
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

    def exchange(self, jobs: dict[int, Job], aborts: set[int]) -> Progress:
        """Starts `jobs`, ends `aborts`, and returns what ends soon, of these or earlier ones."""
        # Without the pause, an engine that lacks its weights would refuse a job that is to abort.
        with self._paused() if aborts & jobs.keys() else contextlib.nullcontext():
            self._submit(jobs)
            for serial in aborts & self._open.keys():
                self._open[serial].handle.abort()
        if tasks := [one.task for one in self._open.values()]:
            done, _ = self._loop.run_until_complete(asyncio.wait(tasks, timeout=EXCHANGE_S))
            for task in done:
                task.result()
        progress, self._progress = self._progress, Progress()
        if any(isinstance(ending, EngineError) for ending in progress.endings.values()):
            self._check_engine()
        progress.load = self._load()
        return progress

    def abort(self) -> Status:
        """Drops every request."""
        while self._open:
            self.exchange({}, set(self._open))
        return self._status()

    def stats(self) -> Stats:
        return self._engine.stats

    def encode(self, prompts: list[Any], chat: Chat) -> list[Sequence[int]] | Refusal:
        return _or_refusal(encode_each, self._engine._native, prompts, chat)

    def encode_turn(self, opening: str, turn: str, last: int) -> list[int] | Refusal:
        return _or_refusal(self._engine._native.encode_turn, opening, turn, last)

    def _submit(self, jobs: dict[int, Job]) -> None:
        step, samples = _steps(self._engine.stats), 0
        for serial, job in jobs.items():
            try:
                chat, options = pickle.loads(job.options)
                [prompt] = encode_each(
                    self._engine._native, [pickle.loads(job.prompt)], chat, job.index
                )
                handle = self._engine._submit(prompt, job.params, {}, index=job.index, **options)
            except Exception as error:
                # Whatever one caller's input raises, the requests of the others go on.
                self._progress.endings[serial] = _plain(error)
                continue
            task = self._loop.create_task(self._follow(serial, job.index, handle))
            self._open[serial] = _Open(handle, job.params.n, task)
            samples += job.params.n
        if samples:
            self._recent.append((step, samples))

    def _follow(self, serial: int, index: int, handle: RequestHandle) -> Coroutine[Any, Any, None]:
        # Not a method: Ray runs the calls of a class with any async one concurrently.
        async def follow() -> None:
            ending: Ended | Exception
            try:
                async for sample in handle:
                    self._progress.samples.setdefault(serial, []).append(sample)
                output = await handle
                rest = dataclasses.replace(output, index=index, completions=[])
                ending = Ended(rest, [sample.seed for sample in output.completions])
            except EngineError as error:
                ending = error
            del self._open[serial]
            self._progress.endings[serial] = ending

        return follow()

    @contextlib.contextmanager
    def _paused(self) -> Iterator[None]:
        was_paused = self._engine.is_paused
        self._set_paused(True)
        yield
        self._set_paused(was_paused)

    def _set_paused(self, paused: bool) -> None:
        if paused:
            self._engine.pause("keep", clear_cache=False)
        else:
            self._engine.resume()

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
            self._check_engine()
            return Refusal(error)
        return self._status()

    def _check_engine(self) -> None:
        """Raises if it was the engine that failed, and not a call."""
        self._engine.reset_prefix_cache()

    def _load(self) -> int:
        # Counting open groups alone would starve the batch, as each waits for its longest sample.
        # The gauges count samples, but miss those submitted since the last whole step began.
        stats = self._engine.stats
        self._recent = [(step, n) for step, n in self._recent if _steps(stats) < step + 2]
        unseen = sum(n for _, n in self._recent)
        return min(
            stats.running + stats.waiting + unseen, sum(one.n for one in self._open.values())
        )

    def _status(self) -> Status:
        engine = self._engine
        return Status(engine.info, engine.fingerprint, engine.weight_version, engine.adapters)


def _or_refusal(function: Callable[..., T], *args: Any) -> T | Refusal:
    try:
        return function(*args)
    except (TypeError, ValueError) as error:
        return Refusal(error)


def _steps(stats: Stats) -> int:
    return stats.graph_steps + stats.eager_steps


def _plain(error: Exception) -> Exception:
    """What a caller's own objects raise may not survive pickling."""
    kind = next((kind for kind in _BAD_INPUT if isinstance(error, kind)), ValueError)
    return kind(str(error))
