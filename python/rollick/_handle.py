"""A request in progress."""

import abc
import functools
import threading
from collections.abc import AsyncIterator, Generator, Iterator, Mapping
from typing import Any

from ._native import Batch, EngineError
from ._outputs import Completion, RequestOutput, completion, request_output
from ._waiting import wait, wait_async


class RequestHandle(abc.ABC):
    """What `submit` returns. Threads and tasks may share it, and dropping it aborts it.

    `await handle` and `handle.result()` give the whole group. `for` and `async for` give each
    sample as it ends. A wait that is cancelled, interrupted or timed out leaves it running.
    """

    @abc.abstractmethod
    def result(self, timeout: float | None = None) -> RequestOutput:
        """Waits for every sample. After `timeout` seconds it raises `TimeoutError`."""

    @abc.abstractmethod
    def __await__(self) -> Generator[Any, None, RequestOutput]: ...

    @abc.abstractmethod
    def __iter__(self) -> Iterator[Completion]: ...

    @abc.abstractmethod
    def __aiter__(self) -> AsyncIterator[Completion]: ...

    @abc.abstractmethod
    def abort(self) -> None:
        """Ends the unfinished samples. They keep their tokens, and have the reason `abort`."""

    @abc.abstractmethod
    def done(self) -> bool:
        """Whether `result` would return or raise at once."""


class EngineHandle(RequestHandle):
    def __init__(self, engine: object, batch: Batch, n: int, labels: Mapping[str, str]) -> None:
        # An engine closes when its last reference goes.
        self._engine = engine
        self._batch, self._n, self._labels = batch, n, labels
        self._lock = threading.Lock()
        # Each sample with its index, in the order they ended, and then the rest of the output.
        self._taken: list[Any] = []
        self._error: str | None = None

    def result(self, timeout: float | None = None) -> RequestOutput:
        return wait(self._batch, self._output, timeout)

    def __await__(self) -> Generator[Any, None, RequestOutput]:
        return wait_async(self._batch, self._output).__await__()

    def __iter__(self) -> Iterator[Completion]:
        for place in range(self._n):
            yield wait(self._batch, functools.partial(self._sample, place))

    async def __aiter__(self) -> AsyncIterator[Completion]:
        for place in range(self._n):
            yield await wait_async(self._batch, functools.partial(self._sample, place))

    def abort(self) -> None:
        self._batch.abort()

    def done(self) -> bool:
        try:
            return self._item(self._n) is not None
        except EngineError:
            return True

    def _sample(self, place: int) -> Completion | None:
        item = self._item(place)
        return None if item is None else completion(item[1], self._labels)

    def _output(self) -> RequestOutput | None:
        if (rest := self._item(self._n)) is None:
            return None
        samples = dict(self._taken[: self._n])
        in_order = [samples[index] for index in range(self._n)]
        return request_output(rest | {"completions": in_order}, self._labels)

    def _item(self, place: int) -> Any:
        with self._lock:
            try:
                # In one call, so that Ctrl-C cannot come between taking a result and keeping it.
                self._taken.extend(iter(self._batch.take, None))
            except EngineError as error:
                self._error = str(error)
            if place < len(self._taken):
                return self._taken[place]
            if self._error:
                raise EngineError(self._error)
            return None
