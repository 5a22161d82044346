"""Waits for a batch's outputs, on a thread or in an event loop."""

import asyncio
import select

from . import _log
from ._native import Batch
from ._outputs import RequestOutput, request_output

# A signal ends the wait at once, unless another thread received it. This bounds that case.
_SIGNAL_INTERVAL_MS = 100


def _take(batch: Batch) -> RequestOutput | None:
    with _log.flushing():
        fields = batch.take()
    return None if fields is None else request_output(fields)


def next_output(batch: Batch) -> RequestOutput:
    poller = select.poll()
    poller.register(batch, select.POLLIN)
    while (output := _take(batch)) is None:
        poller.poll(_SIGNAL_INTERVAL_MS)
    return output


async def next_output_async(batch: Batch) -> RequestOutput:
    loop = asyncio.get_running_loop()
    while (output := _take(batch)) is None:
        readable = asyncio.Event()
        loop.add_reader(batch.fileno(), readable.set)
        try:
            await readable.wait()
        finally:
            loop.remove_reader(batch.fileno())
    return output
