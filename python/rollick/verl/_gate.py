"""Decides when requests may reach the engine. Everything here runs on one event loop."""

import asyncio
from typing import Literal, TypeAlias

Reason: TypeAlias = Literal["aborted", "asleep", "updating"]


class Gate:
    """Open while no reason keeps it closed. They overlap: verl may resume a sleeping replica."""

    def __init__(self) -> None:
        # For each, whether it turns requests away. Otherwise they wait.
        self._reasons: dict[Reason, bool] = {}
        self._inside = 0
        self._changed = asyncio.Event()

    def close(self, reason: Reason, turn_away: bool = False) -> None:
        self._reasons[reason] = turn_away
        self._announce()

    def open(self, reason: Reason) -> None:
        self._reasons.pop(reason, None)
        self._announce()

    async def enter(self) -> bool:
        """False if the request is turned away. Otherwise it must `leave`."""
        while self._reasons:
            if any(self._reasons.values()):
                return False
            await self._changed.wait()
        self._inside += 1
        return True

    def leave(self) -> None:
        self._inside -= 1
        if not self._inside:
            self._announce()

    async def emptied(self) -> None:
        while self._inside:
            await self._changed.wait()

    def _announce(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()
