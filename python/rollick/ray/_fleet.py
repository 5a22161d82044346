"""Keeps a set of actors alive and in the same state."""

import time
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, Literal

import ray
from ray.exceptions import RayError

from .._engine import PauseMode
from .._log import logger
from .._native import EngineError
from . import _weights
from ._actor import EngineActor, Refusal, Source, State, Status
from ._adapters import StoredAdapter
from ._weights import Refs


@dataclass(eq=False)
class Member:
    actor: Any
    preparing: Any
    """A call that gives a `Status`, and must end before the actor takes work. Or None."""
    failed_starts: int = 0
    revision: int = 0
    """How many changes it will have had once `preparing` ends."""
    capacity: int = 0


@dataclass(frozen=True)
class Loss:
    cause: BaseException


def outcome(call: Any) -> Any:
    """What an actor's method returned, or a `Loss`."""
    try:
        return ray.get(call)
    except RayError as error:
        return Loss(error)


class Fleet:
    def __init__(
        self, source: Source, size: int, options: dict[str, Any], max_retries: int, timeout: float
    ) -> None:
        self.max_retries = max_retries
        self.members: list[Member] = []
        self._source = source
        self._actor_class: Any = ray.remote(EngineActor).options(**options)
        self._timeout = timeout
        self.state = State()
        self._revision = 0
        self.last_loss: BaseException | None = None
        try:
            for _ in range(size):
                self._add()
            self.status = self._first_status()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        members, self.members, self.state = self.members, [], State()
        for member in members:
            ray.kill(member.actor)

    def ready(self) -> list[Member]:
        """The actors that can take work now. Waits only if there is none."""
        deadline = time.monotonic() + self._timeout
        while True:
            for member in [one for one in self.members if one.preparing is not None]:
                if ray.wait([member.preparing], timeout=0)[0]:
                    self._prepared(member, outcome(member.preparing))
            if ready := [member for member in self.members if member.preparing is None]:
                return ready
            if not self.members:
                raise EngineError(f"no actor is left: {self.last_loss}") from self.last_loss
            if not self.wait([], max(deadline - time.monotonic(), 0)):
                raise EngineError(f"no actor was ready within start_timeout ({self._timeout} s)")

    def wait(self, calls: Collection[Any], timeout: float | None = None) -> list[Any]:
        """Returns the finished calls, once there is one among `calls` or the preparations."""
        calls = [*calls, *(one.preparing for one in self.members if one.preparing is not None)]
        ray.wait(calls, timeout=timeout)
        return list(ray.wait(calls, num_returns=len(calls), timeout=0)[0])

    def replace(self, member: Member, cause: BaseException) -> None:
        self.members.remove(member)
        self.last_loss = cause
        ray.kill(member.actor)
        failed_starts = member.failed_starts + (member.preparing is not None)
        if failed_starts > self.max_retries:
            logger.warning("the pool goes on with one actor fewer: %s", cause)
        else:
            logger.warning("replacing a lost actor: %s", cause)
            self._add(failed_starts)

    def update(self, refs: Refs, version: str | None, complete: bool) -> None:
        state = replace(self.state, updates=_weights.with_update(self.state.updates, refs))
        self._change(state, "update", refs, version, complete)

    def load_adapter(self, name: str, adapter: StoredAdapter) -> None:
        state = replace(self.state, adapters=self.state.adapters | {name: adapter})
        self._change(state, "load_adapter", name, adapter)

    def unload_adapter(self, name: str) -> None:
        rest = {other: adapter for other, adapter in self.state.adapters.items() if other != name}
        self._change(replace(self.state, adapters=rest), "unload_adapter", name)

    def pause(self, mode: PauseMode, clear_cache: bool) -> None:
        self._change(replace(self.state, pause=mode), "pause", clear_cache)

    def resume(self) -> None:
        self._change(replace(self.state, pause=None), "resume")

    def sleep(self, level: Literal[1, 2], mode: PauseMode) -> None:
        state = replace(self.state, dropped=True, updates=[]) if level == 2 else self.state
        self._change(replace(state, sleep=mode), "sleep", level)
        for member in self.members:
            if member.preparing is not None:
                self._sleep_when_prepared(member)

    def wake_up(self) -> None:
        self._change(replace(self.state, sleep=None), "wake_up")

    def _change(self, state: State, method: str, *args: Any) -> None:
        """Takes effect if any actor accepts it. Those that do not are then replaced."""
        for _ in range(self.max_retries + 1):
            members = self.ready()
            try:
                calls = [getattr(one.actor, method).remote(*args) for one in members]
                results = [outcome(call) for call in calls]
            except BaseException as error:
                # After Ctrl-C, no one knows which of them have it.
                for member in members:
                    self.replace(member, error)
                raise
            accepted = next((one for one in results if isinstance(one, Status)), None)
            if accepted:
                if method != "update":
                    # A replacement that had no weights to catch up with has its first label.
                    accepted = replace(accepted, weight_version=self.status.weight_version)
                self.state, self.status, self._revision = state, accepted, self._revision + 1
            for member, result in zip(members, results, strict=True):
                if accepted or isinstance(result, Loss):
                    member.revision = self._revision
                    self._prepared(member, result)
            if accepted:
                return
            if refusal := next((one for one in results if isinstance(one, Refusal)), None):
                raise refusal.error
        raise EngineError(
            f"every actor was lost in {self.max_retries + 1} tries of {method}"
        ) from self.last_loss

    def _add(self, failed_starts: int = 0) -> None:
        actor = self._actor_class.remote()
        self.members.append(Member(actor, actor.start.remote(self._source), failed_starts))
        if self.state.sleep:
            self._sleep_when_prepared(self.members[-1])

    def _sleep_when_prepared(self, member: Member) -> None:
        """It catches up only at the pool's next call, and must not hold its memory until then."""
        member.actor.sleep.remote(1)

    def _first_status(self) -> Status:
        calls = [member.preparing for member in self.members]
        if late := ray.wait(calls, num_returns=len(calls), timeout=self._timeout)[1]:
            raise EngineError(
                f"{len(late)} of {len(calls)} actors did not start within start_timeout "
                f"({self._timeout} s); the cluster may lack the resources"
            )
        statuses: list[Status] = []
        for result in map(outcome, calls):
            if isinstance(result, Refusal):
                raise result.error
            if isinstance(result, Loss):
                raise EngineError(f"an actor did not start: {result.cause}") from result.cause
            statuses.append(result)
        if len({status.fingerprint for status in statuses}) > 1:
            raise EngineError(f"the actors read different weights from {self._source.model}")
        if len(numerics := {status.info.numerics for status in statuses}) > 1:
            logger.warning("the actors' bits will differ, as they run %s", sorted(numerics))
        return statuses[0]

    def _prepared(self, member: Member, result: Status | Refusal | Loss) -> None:
        if not isinstance(result, Status):
            self.replace(member, result.cause if isinstance(result, Loss) else result.error)
        elif member.revision != self._revision:
            member.revision, version = self._revision, self.status.weight_version
            member.preparing = member.actor.restore.remote(self.state, version)
        elif result.fingerprint != self.status.fingerprint:
            changed = f"its weights are not the pool's; has {self._source.model} changed?"
            self.replace(member, EngineError(changed))
        elif result.adapters != self.status.adapters:
            self.replace(member, EngineError("its adapters are not the pool's"))
        else:
            member.preparing, member.failed_starts = None, 0
            member.capacity = result.info.max_num_seqs
