"""Hands out one call's prompts as the actors make room."""

from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from .._native import EngineError
from .._outputs import RequestOutput
from ._actor import Job, Progress, Refusal
from ._fleet import Fleet, Loss, Member, outcome

# An actor holds this many batches of samples. What is over one fills the places that come free
# between two exchanges; more would leave the others idle at the end.
_FILL = 1.25


@dataclass
class _Share:
    jobs: dict[int, Job] = field(default_factory=dict)
    load: int = 0
    call: Any = None


class Dispatch:
    def __init__(self, fleet: Fleet, jobs: list[Job], options: dict[str, Any]) -> None:
        self._fleet = fleet
        self._options = options
        self._queue = deque(jobs)
        self._shares: dict[Member, _Share] = {}
        self._losses = Counter[int]()
        self._outputs: list[RequestOutput] = []

    def run(self, give_way: Callable[[], bool]) -> list[RequestOutput]:
        """`give_way` lets others use the fleet between exchanges, and says whether to abort."""
        cut = False
        try:
            while self._queue or self._shares:
                cut = cut or give_way()
                for member in [one for one in self._shares if one not in self._fleet.members]:
                    self._requeue(self._shares.pop(member).jobs, self._fleet.last_loss)
                self._send(cut)
                done = self._fleet.wait([share.call for share in self._shares.values()])
                for member in [one for one, share in self._shares.items() if share.call in done]:
                    self._receive(member, outcome(self._shares[member].call))
        finally:
            for member in self._shares.keys() & self._fleet.members:
                member.preparing = member.actor.abort.remote()
        return sorted(self._outputs, key=lambda output: output.index)

    def _send(self, cut: bool) -> None:
        shares = {member: self._shares.get(member, _Share()) for member in self._fleet.ready()}
        new: dict[Member, list[Job]] = {m: [] for m, share in shares.items() if share.call is None}
        while self._queue and new:
            member = min(new, key=lambda one: shares[one].load / one.capacity)
            if shares[member].load >= _FILL * member.capacity:
                break
            job = self._queue.popleft()
            new[member].append(job)
            shares[member].jobs[job.index] = job
            shares[member].load += job.params.n
        for member, jobs in new.items():
            if shares[member].jobs:
                self._shares[member] = shares[member]
                shares[member].call = member.actor.exchange.remote(jobs, self._options, cut)

    def _receive(self, member: Member, result: Progress | Refusal | Loss) -> None:
        share = self._shares[member]
        if isinstance(result, Refusal):
            raise result.error
        if isinstance(result, Loss):
            del self._shares[member]
            self._fleet.replace(member, result.cause)
            self._requeue(share.jobs, result.cause)
            return
        self._outputs += result.finished
        for output in result.finished:
            del share.jobs[output.index]
        share.load, share.call = result.load, None
        if not share.jobs:
            del self._shares[member]

    def _requeue(self, jobs: dict[int, Job], cause: BaseException | None) -> None:
        self._losses.update(jobs.keys())
        if spent := sorted(i for i in jobs if self._losses[i] > self._fleet.max_retries):
            tries = self._fleet.max_retries + 1
            raise EngineError(
                f"prompts {spent} lost their actor in each of {tries} tries"
            ) from cause
        self._queue.extendleft(reversed(jobs.values()))
