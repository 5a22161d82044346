"""What was measured, and what follows from it."""

from dataclasses import dataclass, field
from statistics import median
from typing import NamedTuple

from .variants import Variant

BF16 = "transformers in bf16"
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
    # Whether a peer computed in bf16.
    bf16: bool = False


@dataclass
class Error:
    """The absolute error of logprobs."""

    mean: float
    worst: float
    tokens: int


@dataclass
class Results:
    model: str
    machine: str
    workloads: list[str]
    # Those of Rollick, by title.
    variants: dict[str, Variant]
    # The version of each.
    peers: dict[str, str]
    smoke: bool = False
    # The peers that do not run this model, with the cause that each gives.
    refusals: dict[str, str] = field(default_factory=dict)
    # What no engine can do with this model, with the cause.
    skipped: dict[str, str] = field(default_factory=dict)
    runs: list[Run] = field(default_factory=list)
    errors: dict[str, Error] = field(default_factory=dict)
    error_failures: dict[str, str] = field(default_factory=dict)
    # The engine whose tokens transformers scored in bf16.
    bf16_tokens: str | None = None

    @property
    def engines(self) -> list[str]:
        return [*self.variants, *self.peers]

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
        if engine in self.variants or not own:
            return True
        rivals = (self.rate(peer, workload) for peer in self.peers)
        return own.median * REPEAT_WITHIN >= max(rate.median for rate in rivals if rate)

    def lead(self, engine: str, others: list[str], workload: str) -> Spread | None:
        """Over the fastest of the others in the same round, since the machine drifts."""
        series = [self.rates(other, workload) for other in others]
        return spread(
            [
                rate / max(rivals)
                for number, rate in self.rates(engine, workload).items()
                if (rivals := [rates[number] for rates in series if number in rates])
            ]
        )

    def ratio(self, engine: str, workload: str) -> Spread | None:
        return self.lead(engine, list(self.peers), workload)

    def baseline(self, engine: str) -> str | None:
        """The same precision without speculation, if that ran too."""
        plain = self.variants[engine]._replace(speculation="off").title
        return plain if plain != engine and plain in self.variants else None

    def speculation(self, engine: str, workload: str) -> Spread | None:
        plain = self.baseline(engine)
        return self.lead(engine, [plain], workload) if plain else None

    def share(self, engine: str, workload: str) -> Spread | None:
        return spread([run.share for run in self.of(engine, workload) if run.share is not None])

    def has_bf16_rival(self, workload: str) -> bool:
        """Whether the fastest peer computes in bf16."""
        rates = {peer: rate.median for peer in self.peers if (rate := self.rate(peer, workload))}
        fastest = max(rates, key=rates.__getitem__, default="")
        return any(run.bf16 for run in self.of(fastest, workload))
