"""Hands out requests as the actors make room, and brings back their samples."""

import heapq
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from .._native import EngineError
from ._actor import EXCHANGE_S, Ended, Progress
from ._fleet import Fleet, Loss, Member, outcome
from ._request import Call, Request

# An actor holds this many batches of samples. What is over one fills the places that come free
# between two exchanges; more would leave the others idle at the end.
_FILL = 1.25


@dataclass
class _Share:
    requests: dict[int, Request] = field(default_factory=dict)
    load: int = 0
    call: Any = None


class Dispatch:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        # A heap, by priority and serial.
        self._queue: list[tuple[int, int, Request]] = []
        self._shares: dict[Member, _Share] = {}
        self._endings: dict[Request, Ended | BaseException] = {}

    def run_round(
        self, admitted: Iterable[Request], aborted: Iterable[Request], is_halted: bool
    ) -> dict[Request, Ended | BaseException]:
        """Sends what it can, waits a moment for replies, and returns the requests that are over.

        `admitted` are the new ones. `aborted` are all that have been aborted and are not over.
        """
        self._endings = {}
        self._enqueue(admitted)
        self._fleet.ready()
        for member in [one for one in self._shares if one not in self._fleet.members]:
            self._requeue(member, self._fleet.last_loss)
        self._send([request for request in aborted if request not in self._endings], is_halted)
        calls = {share.call: member for member, share in self._shares.items()}
        if calls:
            for call in calls.keys() & self._fleet.wait(calls, EXCHANGE_S):
                self._receive(calls[call], outcome(call))
        return self._endings

    def abandon(self) -> None:
        """Has the actors drop what they hold."""
        for member in self._shares.keys() & self._fleet.members:
            member.preparing = member.actor.abort.remote()

    def _send(self, aborted: list[Request], is_halted: bool) -> None:
        ready = [member for member in self._fleet.members if member.preparing is None]
        shares = {member: self._shares.get(member, _Share()) for member in ready}
        new: dict[Member, list[Request]] = {m: [] for m in ready if shares[m].call is None}

        def fill(member: Member) -> float:
            return shares[member].load / member.capacity

        def assign(request: Request) -> None:
            member = min(new, key=fill)
            new[member].append(request)
            shares[member].requests[request.serial] = request
            shares[member].load += request.job.params.n

        for request in aborted:
            if any(request.serial in share.requests for share in shares.values()):
                continue
            if request.dropped:
                self._endings[request] = EngineError("the request was dropped")
            elif new:
                # It takes no room, and only an actor can say what its prompt's ids are.
                assign(request)
        while self._queue and new and not is_halted and min(map(fill, new)) < _FILL:
            if not (request := heapq.heappop(self._queue)[-1]).aborted:
                assign(request)
        for member, requests in new.items():
            if (share := shares[member]).requests:
                jobs = {request.serial: request.job for request in requests}
                aborts = {serial for serial, one in share.requests.items() if one.aborted}
                share.call = member.actor.exchange.remote(jobs, aborts)
                self._shares[member] = share

    def _receive(self, member: Member, result: Progress | Loss) -> None:
        if isinstance(result, Loss):
            self._fleet.replace(member, result.cause)
            self._requeue(member, result.cause)
            return
        share = self._shares[member]
        for serial, samples in result.samples.items():
            share.requests[serial].add(samples)
        for serial, ending in result.endings.items():
            self._endings[share.requests.pop(serial)] = ending
        share.load, share.call = result.load, None
        if not share.requests:
            del self._shares[member]

    def _enqueue(self, requests: Iterable[Request]) -> None:
        for request in requests:
            heapq.heappush(self._queue, (request.call.priority, request.serial, request))

    def _requeue(self, member: Member, cause: BaseException | None) -> None:
        tries, spent = self._fleet.max_retries + 1, defaultdict[Call, list[Request]](list)
        for request in self._shares.pop(member).requests.values():
            request.losses += 1
            if request.losses < tries:
                self._enqueue([request])
            else:
                spent[request.call].append(request)
        for requests in spent.values():
            places = sorted(request.job.index for request in requests)
            error = EngineError(f"prompts {places} lost their actor in each of {tries} tries")
            error.__cause__ = cause
            self._endings |= dict.fromkeys(requests, error)
