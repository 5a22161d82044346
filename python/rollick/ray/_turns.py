"""Decides who may use the fleet, and when a request may start.

One thread has the fleet at a time. While there are requests, a thread of the pool's own takes short
turns to exchange work with the actors. Turns go in the order they came, passing only those that
cannot go yet.

A change, such as an update, may wait for requests that came before it. Those that come after it are
deferred until it is done, so that a steady stream of them cannot keep it waiting.
"""

import atexit
import contextlib
import itertools
import math
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import get_args

import ray

from .._engine import PauseMode
from .._native import EngineError
from ._actor import Ended
from ._dispatch import Dispatch
from ._fleet import Fleet
from ._request import Call, Request

_CLOSED = "the pool is closed"


def every(_: Call) -> bool:
    return True


def no(_: Call) -> bool:
    return False


@dataclass(eq=False)
class _Turn:
    serial: int
    is_due: Callable[[int], bool]
    """Takes the serial."""
    is_change: bool


class Turns:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._closed = False
        self._changed = threading.Condition()
        self._serials = itertools.count()
        # Those that wait and the one that has the fleet, oldest first.
        self._turns: list[_Turn] = []
        self._holder: _Turn | None = None
        # By serial, oldest first: every request that is not over, and those that are deferred.
        self._open: dict[int, Request] = {}
        self._deferred: dict[int, Request] = {}
        # For the next round.
        self._admitted: list[Request] = []
        self._aborts = deque[Request]()
        # Aborted, and not yet over.
        self._aborted: dict[int, Request] = {}

    @property
    def fleet(self) -> Fleet:
        if self._closed:
            raise EngineError(_CLOSED)
        return self._fleet

    def start(self, requests: list[Request]) -> None:
        with self._changed:
            is_deferred = not self._closed and any(turn.is_change for turn in self._turns)
            if not is_deferred and (refusal := self._refusal()):
                raise EngineError(refusal)
            # First, so that Ctrl-C cannot leave requests with no thread. It waits for the lock.
            if self not in _serving:
                threading.Thread(target=self._serve, name="rollick-pool", daemon=True).start()
            for request in requests:
                request.serial = next(self._serials)
                self._open[request.serial] = self._deferred[request.serial] = request
            if not is_deferred:
                self._admit()
            self._changed.notify_all()

    def abort(self, requests: Iterable[Request], drop: bool) -> None:
        """The garbage collector may call this in the middle of any other method."""
        with self._changed:
            for request in requests:
                if self._open.get(request.serial) is request:
                    request.dropped |= drop
                    self._aborts.append(request)
                    self._changed.notify_all()

    def close(self, waits: bool = True) -> Fleet | None:
        """The fleet, which is now the caller's alone. None if it was closed before."""
        with (
            contextlib.suppress(EngineError),
            self.change(lambda call: waits and call.blocks) as (fleet, _),
            self._changed,
        ):
            self._closed = True
            self._end(dict.fromkeys(self._open.values(), EngineError(_CLOSED)))
            return fleet
        return None

    @contextlib.contextmanager
    def look(self) -> Iterator[Fleet]:
        """A turn that leaves the pool's state alone, and so need not wait for any request."""
        with self._turn(lambda _: True, is_change=False):
            yield self.fleet

    @contextlib.contextmanager
    def change(self, waits_for: Callable[[Call], bool]) -> Iterator[tuple[Fleet, bool]]:
        """A turn after the earlier requests of such calls, or while a pause or a sleep keeps them.

        It gives the fleet, and whether any is being kept.
        """

        def is_due(serial: int) -> bool:
            return self._is_halted() or not self._any_before(serial, waits_for)

        with self._turn(is_due) as serial:
            with self._changed:
                is_kept = self._any_before(serial, waits_for)
            yield self.fleet, is_kept

    @contextlib.contextmanager
    def halting(self, mode: PauseMode) -> Iterator[tuple[Fleet, bool]]:
        """A `change` for a pause or a sleep, which aborts, awaits or keeps earlier requests."""
        if mode not in get_args(PauseMode):
            raise ValueError(f"mode must be abort, wait or keep, got {mode!r}")
        if mode == "abort":
            with self._turn(lambda serial: not self._any_before(serial, every), aborts=True):
                yield self.fleet, False
        else:
            with self.change(every if mode == "wait" else no) as turn:
                yield turn

    @contextlib.contextmanager
    def _turn(
        self, is_due: Callable[[int], bool], is_change: bool = True, aborts: bool = False
    ) -> Iterator[int]:
        def is_next() -> bool:
            due = (one for one in self._turns if self._closed or one.is_due(one.serial))
            return self._holder is None and next(due, None) is turn

        turn = _Turn(0, is_due, is_change)
        try:
            with self._changed:
                turn.serial = next(self._serials)
                self._turns.append(turn)
                if aborts:
                    self.abort(self._open.values(), False)
                self._changed.wait_for(is_next)
                self._holder = turn
            yield turn.serial
        finally:
            with self._changed:
                self._turns = [one for one in self._turns if one is not turn]
                if self._holder is turn:
                    self._holder = None
                if is_change:
                    self._admit()
                self._changed.notify_all()

    def _any_before(self, serial: int, counts: Callable[[Call], bool]) -> bool:
        earlier = itertools.takewhile(lambda one: one.serial < serial, self._open.values())
        return any(counts(request.call) for request in earlier)

    def _admit(self) -> None:
        """Starts or refuses the deferred requests that no change comes before."""
        limit = next((turn.serial for turn in self._turns if turn.is_change), math.inf)
        free = list(itertools.takewhile(lambda one: one.serial < limit, self._deferred.values()))
        if refusal := self._refusal():
            self._end(dict.fromkeys(free, EngineError(refusal)))
        else:
            self._admitted += [self._deferred.pop(request.serial) for request in free]

    def _end(self, endings: dict[Request, Ended | BaseException]) -> None:
        for request, ending in endings.items():
            del self._open[request.serial]
            self._deferred.pop(request.serial, None)
            self._aborted.pop(request.serial, None)
            request.end(ending)

    def _serve(self) -> None:
        """Runs rounds until no request is left."""

        def has_work(_: int) -> bool:
            may_sample = len(self._open) > len(self._deferred) and not self._is_halted()
            return may_sample or bool(self._aborts or self._aborted) or not self._open

        with self._changed:
            if self in _serving:
                return
            _serving.add(self)
        dispatch = Dispatch(self._fleet)
        while True:
            with self._turn(has_work, is_change=False):
                with self._changed:
                    admitted, self._admitted = self._admitted, []
                    self._note_aborts()
                    if not self._open:
                        _serving.remove(self)
                        return
                    aborted = list(self._aborted.values())
                try:
                    if not ray.is_initialized():
                        raise EngineError("Ray has been shut down")
                    endings = dispatch.run_round(admitted, aborted, self._is_halted())
                except Exception as error:
                    if ray.is_initialized():
                        dispatch.abandon()
                    with self._changed:
                        dispatch, self._admitted = Dispatch(self._fleet), []
                        self._end(dict.fromkeys(self._open.values(), error))
                else:
                    with self._changed:
                        self._end(endings)

    def _note_aborts(self) -> None:
        while self._aborts:
            if (request := self._aborts.popleft()).serial in self._open:
                request.aborted, self._aborted[request.serial] = True, request
                self._deferred.pop(request.serial, None)

    def _is_halted(self) -> bool:
        state = self._fleet.state
        return bool(state.pause or state.sleep or not self._fleet.status.fingerprint)

    def _refusal(self) -> str | None:
        """Why a new request is turned away, by the engine's rules."""
        state = self._fleet.state
        if self._closed:
            return _CLOSED
        if state.sleep not in (None, "keep"):
            return "the pool is asleep; wake it up first"
        if state.pause not in (None, "keep"):
            return "the pool is paused; resume it first"
        if not (state.pause or state.sleep or self._fleet.status.fingerprint):
            return "a level 2 sleep dropped the weights, and no update has brought them all back"
        return None


# Those whose thread is running.
_serving = set[Turns]()


@atexit.register
def _stop_serving() -> None:
    """This runs before Ray's own handler, after which a call to Ray would start a new cluster."""
    for turns in list(_serving):
        turns.close(waits=False)
