"""What a run has measured so far, and what follows from it."""

import enum
import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from .coverage import Coverage
from .plan import (
    BANDWIDTH_TARGET,
    DEEPSPEED,
    LARGE,
    ROLLICK,
    SPEEDUP_TARGET,
    UPDATE_TARGET_SECONDS,
    Job,
    Plan,
    Step,
)


class Status(enum.StrEnum):
    PASSED = "passed"
    FAILED = "FAILED"
    TIMED_OUT = "TIMED OUT"
    # Stopped, or never started, to keep the whole run within its time.
    CUT = "cut"
    SKIPPED = "skipped"


@dataclass
class Stage:
    name: str
    status: Status
    seconds: float = 0.0
    output: str = ""
    note: str = ""

    @property
    def failed(self) -> bool:
        return self.status in (Status.FAILED, Status.TIMED_OUT)


class Limit(NamedTuple):
    """A workload's highest possible rate, and the ceilings of the run that gave it."""

    rate: float
    gflops: float
    gigabytes_per_second: float


@dataclass
class KernelTime:
    """Of all a step's launches of one kernel, or of one product."""

    name: str
    # How it ran in this step: a product's tile and cut, and the blocks of a launch.
    way: str
    launches: int
    seconds: float
    torch_seconds: float | None = None


@dataclass
class Results:
    plan: Plan
    machine: dict[str, str] = field(default_factory=dict)
    torch_gigabytes_per_second: float = 0.0
    stages: list[Stage] = field(default_factory=list)
    # By model: the errors of Rollick and of transformers in bf16, by what was compared.
    errors: dict[str, dict[str, list[float]]] = field(default_factory=dict)
    coverage: Coverage | None = None
    kernels: dict[tuple[str, Step], list[KernelTime]] = field(default_factory=dict)
    update_seconds: list[float] = field(default_factory=list)
    rates: dict[Job, float] = field(default_factory=dict)
    limits: dict[Job, Limit] = field(default_factory=dict)
    # Why a job has no rate, if not for want of time.
    excuses: dict[Job, str] = field(default_factory=dict)
    seconds: float = 0.0
    finished: bool = False

    @property
    def failed(self) -> bool:
        return any(stage.failed for stage in self.stages)

    def best(self, shape: str, engines: Iterable[str], workload: str) -> Job | None:
        jobs = (Job(shape, engine, workload) for engine in engines)
        measured = [job for job in jobs if job in self.rates]
        return max(measured, key=self.rates.__getitem__, default=None)

    def speedup(self, shape: str, peers: Iterable[str], workload: str) -> float | None:
        ours, theirs = self.best(shape, ROLLICK, workload), self.best(shape, peers, workload)
        return self.rates[ours] / self.rates[theirs] if ours and theirs else None

    def all_ran(self, shape: str, engines: Iterable[str], workload: str) -> bool:
        return all(Job(shape, engine, workload) in self.rates for engine in engines)

    @property
    def gigabytes_per_second(self) -> float:
        """The highest reading, so that a ceiling measured too low flatters nothing."""
        readings = [limit.gigabytes_per_second for limit in self.limits.values()]
        return max([self.torch_gigabytes_per_second, *readings])

    def bandwidth_share(self) -> float | None:
        """Each step of `single` is bound by its reads, so its limit is the whole bandwidth."""
        if not (job := self.best(LARGE, ROLLICK, "single")):
            return None
        limit = self.limits[job]
        return self.rates[job] / limit.rate * limit.gigabytes_per_second / self.gigabytes_per_second

    def speedup_verdict(self, shape: str, workload: str) -> str:
        speedup = self.speedup(shape, DEEPSPEED, workload)
        if speedup is None:
            return "not measured"
        if speedup < SPEEDUP_TARGET:
            return "missed"
        # A path that did not run might have been the best.
        return "holds" if self.all_ran(shape, DEEPSPEED, workload) else "open: a path did not run"

    def bandwidth_verdict(self) -> str:
        share = self.bandwidth_share()
        if share is None:
            return "not measured"
        return "holds" if share >= BANDWIDTH_TARGET else "missed"

    def update_verdict(self) -> str:
        if not self.update_seconds:
            return "not measured"
        holds = statistics.median(self.update_seconds) < UPDATE_TARGET_SECONDS
        return "holds" if holds else "missed"
