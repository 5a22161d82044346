"""Waits for a batch's results, on a thread or in an event loop."""

import asyncio
import itertools
import math
import time
import weakref
from collections.abc import Callable
from typing import TypeVar

from . import _log
from ._native import Batch, Bell

T = TypeVar("T")

# How long a signal may go unnoticed. A result ends a wait at once.
_SIGNAL_INTERVAL_S = 0.05


def wait(batch: Batch, look: Callable[[], T | None], timeout: float | None = None) -> T:
    """Until `look`, which takes the batch's results, finds something."""
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    while True:
        wakes = batch.wakes()
        with _log.flushing():
            if (found := look()) is not None:
                return found
        if (left := deadline - time.monotonic()) <= 0:
            raise TimeoutError(f"the request has not ended after {timeout} s")
        batch.wait(wakes, min(left, _SIGNAL_INTERVAL_S))


async def wait_async(batch: Batch, look: Callable[[], T | None]) -> T:
    loop = asyncio.get_running_loop()
    while True:
        wakes = batch.wakes()
        with _log.flushing():
            if (found := look()) is not None:
                return found
        await (_listeners.get(loop) or _Listener(loop)).wait(batch, wakes)


class _Listener:
    """Serves all the waits of one loop with one socket pair, for as long as there are any."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop, self._bell, self._wait_ids = loop, Bell(), itertools.count()
        self._waiting: dict[int, asyncio.Future[None]] = {}
        loop.add_reader(self._bell.fileno(), self._answer)
        _listeners[loop] = self

    async def wait(self, batch: Batch, wakes: int) -> None:
        wait_id = next(self._wait_ids)
        self._waiting[wait_id] = self._loop.create_future()
        try:
            batch.listen(wakes, self._bell, wait_id)
            await self._waiting[wait_id]
        finally:
            del self._waiting[wait_id]
            if not self._waiting:
                self._loop.remove_reader(self._bell.fileno())
                _listeners.pop(self._loop, None)

    def _answer(self) -> None:
        for wait_id in self._bell.answer():
            if (future := self._waiting.get(wait_id)) and not future.done():
                future.set_result(None)


# Weak, so that the tasks of a closed loop can be collected, and their requests aborted.
_listeners = weakref.WeakValueDictionary[asyncio.AbstractEventLoop, _Listener]()
