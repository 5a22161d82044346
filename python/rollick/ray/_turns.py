"""Decides which thread may use the fleet.

Calls go in the order they came, passing only those that cannot go yet. A pause or a sleep also
passes the sampling calls that have not begun.

One sampling call is in progress at a time. Between its exchanges it gives way to a pause or a sleep
that keeps it, and it is then left aside until the pool can sample again.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import get_args

from .._engine import PauseMode
from .._native import EngineError
from ._fleet import Fleet


@dataclass(frozen=True)
class Call:
    adapter: str | None


class Turns:
    def __init__(self, fleet: Fleet) -> None:
        self.call: Call | None = None
        """The one in progress. During another thread's turn, it is being kept."""
        self._fleet = fleet
        self._closed = False
        self._changed = threading.Condition()
        self._holder: int | None = None
        # For each thread that waits, oldest first, whether it could go now.
        self._queue: list[Callable[[], bool]] = []
        # What each pause or sleep that waits, or has the turn, wants done with a sampling call.
        self._wanted: list[PauseMode] = []

    @property
    def fleet(self) -> Fleet:
        if self._closed:
            raise EngineError("the pool is closed")
        return self._fleet

    def close(self) -> Fleet | None:
        """The fleet, which is now the caller's alone. None if it was closed before."""
        with contextlib.suppress(EngineError), self.control() as fleet:
            self._closed = True
            return fleet
        return None

    @contextlib.contextmanager
    def control(self) -> Iterator[Fleet]:
        """A turn between sampling calls, or while one is kept."""
        try:
            self._take(lambda: self.call is None or self._halted())
            yield self.fleet
        finally:
            with self._changed:
                self._release()

    @contextlib.contextmanager
    def halting(self, mode: PauseMode) -> Iterator[Fleet]:
        """A turn for a pause or a sleep. Sampling calls that have not begun wait for it."""
        if mode not in get_args(PauseMode):
            raise ValueError(f"mode must be abort, wait or keep, got {mode!r}")
        with self._changed:
            self._wanted.append(mode)
            self._changed.notify_all()
        try:
            self._take(
                lambda: self.call is None or mode == "keep" or (mode == "wait" and self._halted())
            )
            yield self.fleet
        finally:
            with self._changed:
                self._wanted.remove(mode)
                self._release()

    @contextlib.contextmanager
    def sampling(self, adapter: str | None) -> Iterator[Fleet]:
        """A turn for a sampling call, which must `give_way` before each exchange."""
        call = Call(adapter)
        try:
            # Behind a kept call, one that is to be refused hears of it at once.
            self._take(lambda: not self._wanted and (self.call is None or bool(self._refusal())))
            if refusal := self._refusal():
                raise EngineError(refusal)
            self.call = call
            yield self.fleet
        finally:
            with self._changed:
                if self.call is call:
                    self.call = None
                self._release()

    def give_way(self) -> bool:
        """Returns once the call may go on, or must abort: true for that."""

        def may_go_on() -> bool:
            return "abort" in self._wanted or not ("keep" in self._wanted or self._halted())

        with self._changed:
            if not may_go_on():
                self._release()
                try:
                    self._take(may_go_on)
                except BaseException:
                    # After Ctrl-C, the call still has requests to take back from the actors.
                    self._take(lambda: True)
                    raise
            if self._closed:
                raise EngineError("the pool is closed")
            return "abort" in self._wanted

    def _take(self, is_due: Callable[[], bool]) -> None:
        def is_next() -> bool:
            first = next((one for one in self._queue if self._closed or one()), None)
            return self._holder is None and first is is_due

        with self._changed:
            self._queue.append(is_due)
            try:
                self._changed.wait_for(is_next)
                self._holder = threading.get_ident()
            finally:
                self._queue.remove(is_due)
                self._changed.notify_all()

    def _release(self) -> None:
        if self._holder == threading.get_ident():
            self._holder = None
        self._changed.notify_all()

    def _halted(self) -> bool:
        state = self._fleet.state
        return bool(state.pause or state.sleep or not self._fleet.status.fingerprint)

    def _refusal(self) -> str | None:
        """Why a new call is turned away, by the engine's rules."""
        state = self._fleet.state
        if self._closed:
            return "the pool is closed"
        if state.sleep not in (None, "keep"):
            return "the pool is asleep; wake it up first"
        if state.pause not in (None, "keep"):
            return "the pool is paused; resume it first"
        if not (state.pause or state.sleep or self._fleet.status.fingerprint):
            return "a level 2 sleep dropped the weights, and no update has brought them all back"
        return None
