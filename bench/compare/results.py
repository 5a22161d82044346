"""What was measured, and what follows from it."""

from dataclasses import dataclass, field
from statistics import median
from typing import NamedTuple

ROLLICK = "Rollick"
REFUSED = "does not run this model"
# A peer that is further than this behind the fastest one cannot decide a ratio.
REPEAT_WITHIN = 1.5


class Spread(NamedTuple):
    median: float
    low: float
    high: float


def spread(values: list[float]) -> Spread | None:
    return Spread(median(values), min(values), max(values)) if values else None


@dataclass
class Run:
    """One engine on one workload. It has a rate in tokens a second, or else a failure."""

    round: int
    engine: str
    workload: str
    rate: float | None = None
    failure: str | None = None
    # Rollick's share of the machine's limit.
    share: float | None = None
    # The share of the cores that other programs took during the engine's turn.
    disturbance: float = 0.0


@dataclass
class Results:
    model: str
    machine: str
    workloads: list[str]
    # The version of each.
    peers: dict[str, str]
    smoke: bool = False
    # The peers that do not run this model, with the cause that each gives.
    refusals: dict[str, str] = field(default_factory=dict)
    runs: list[Run] = field(default_factory=list)

    def of(self, engine: str, workload: str) -> list[Run]:
        return [run for run in self.runs if (run.engine, run.workload) == (engine, workload)]

    def rates(self, engine: str, workload: str) -> dict[int, float]:
        """By round."""
        return {run.round: run.rate for run in self.of(engine, workload) if run.rate is not None}

    def rate(self, engine: str, workload: str) -> Spread | None:
        return spread(list(self.rates(engine, workload).values()))

    def failed(self, engine: str, workload: str) -> bool:
        return any(run.failure for run in self.of(engine, workload))

    def is_due(self, engine: str, workload: str) -> bool:
        """Whether the engine runs the workload in the next round."""
        if self.failed(engine, workload):
            return False
        own = self.rate(engine, workload)
        if engine == ROLLICK or not own:
            return True
        rivals = (self.rate(peer, workload) for peer in self.peers)
        return own.median * REPEAT_WITHIN >= max(rate.median for rate in rivals if rate)

    def ratio(self, workload: str) -> Spread | None:
        """Over the fastest peer of the same round, since the machine drifts between rounds."""
        peers = [self.rates(peer, workload) for peer in self.peers]
        return spread(
            [
                rate / max(rivals)
                for number, rate in self.rates(ROLLICK, workload).items()
                if (rivals := [rates[number] for rates in peers if number in rates])
            ]
        )

    def share(self, workload: str) -> Spread | None:
        return spread([run.share for run in self.of(ROLLICK, workload) if run.share is not None])
