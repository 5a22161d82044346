"""One prompt on its way through the pool, and the handle to it."""

from __future__ import annotations

import asyncio
import dataclasses
import weakref
from collections.abc import AsyncIterator, Callable, Generator, Iterable, Iterator
from concurrent import futures
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from .._handle import RequestHandle
from .._outputs import Completion, RequestOutput
from ._actor import Ended, Job


def _future() -> Future[Any]:
    """It counts as running, so that cancelling one wait for it leaves the others alone."""
    future = Future[Any]()
    future.set_running_or_notify_cancel()
    return future


@dataclass(eq=False, frozen=True)
class Call:
    """What the prompts of one `generate` or `submit` have in common."""

    adapter: str | None
    priority: int
    blocks: bool
    """A thread is inside the call until it ends."""


@dataclass(eq=False)
class Request:
    call: Call
    job: Job
    serial: int = 0
    """Its place among all the pool's requests and turns."""
    aborted: bool = False
    dropped: bool = False
    """No one will read the result."""
    losses: int = 0
    samples: list[Completion] = field(default_factory=list)
    """In the order they ended."""
    changed: Future[None] = field(default_factory=_future)
    """Ends when there are more samples, or an output."""
    output: Future[RequestOutput] = field(default_factory=_future)

    def add(self, samples: list[Completion]) -> None:
        # After a loss, the samples that had already ended come again.
        known = {sample.seed for sample in self.samples}
        self.samples += [sample for sample in samples if sample.seed not in known]
        changed, self.changed = self.changed, _future()
        changed.set_result(None)

    def end(self, ending: Ended | BaseException) -> None:
        if isinstance(ending, Ended):
            by_seed = {sample.seed: sample for sample in self.samples}
            in_order = [by_seed[seed] for seed in ending.seeds]
            self.output.set_result(dataclasses.replace(ending.rest, completions=in_order))
        else:
            self.output.set_exception(ending)
        self.changed.set_result(None)


class PoolHandle(RequestHandle):
    def __init__(self, request: Request, abort: Callable[[Iterable[Request], bool], None]) -> None:
        self._request, self._abort = request, abort
        weakref.finalize(self, abort, [request], True)

    def result(self, timeout: float | None = None) -> RequestOutput:
        try:
            return self._request.output.result(timeout)
        except futures.TimeoutError:
            raise TimeoutError(f"the request has not ended after {timeout} s") from None

    def __await__(self) -> Generator[Any, None, RequestOutput]:
        # As a generator, this keeps the handle for as long as it waits.
        return (yield from asyncio.wrap_future(self._request.output).__await__())

    def __iter__(self) -> Iterator[Completion]:
        for item in self._follow():
            if isinstance(item, Future):
                item.result()
            else:
                yield item

    async def __aiter__(self) -> AsyncIterator[Completion]:
        for item in self._follow():
            if isinstance(item, Future):
                await asyncio.wrap_future(item)
            else:
                yield item

    def abort(self) -> None:
        self._abort([self._request], False)

    def done(self) -> bool:
        return self._request.output.done()

    def _follow(self) -> Iterator[Completion | Future[None]]:
        """Each sample, and in between what to wait for."""
        request, place = self._request, 0
        while True:
            # Both are read before the samples, so that none can slip in unseen.
            changed, has_ended = request.changed, request.output.done()
            new = request.samples[place:]
            place += len(new)
            yield from new
            if has_ended:
                request.output.result()
                return
            yield changed
