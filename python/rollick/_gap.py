"""What a comparison with a trainer finds."""

from dataclasses import dataclass, field
from typing import Literal, TypeAlias

Cause: TypeAlias = Literal[
    "logprobs mode", "truncation", "stale weights", "precision", "flipped experts"
]


@dataclass(frozen=True)
class SampleGap:
    """That of `outputs[group].completions[sample]`."""

    group: int
    sample: int
    by_token: list[float] = field(repr=False)
    """The trainer's logprob less the sampled one."""

    @property
    def log_ratio(self) -> float:
        """The logarithm of the whole sequence's importance weight."""
        return sum(self.by_token)


@dataclass(frozen=True)
class Experiment:
    """The logprobs were computed again with one thing changed, on top of the earlier changes."""

    cause: Cause
    """What it tests."""
    change: str
    effect: float
    """How far it moved a token's gap, on average."""
    gap: float
    """The mean gap that it left."""
    advice: str


@dataclass(frozen=True)
class Gap:
    """How far a trainer's logprobs are from the sampled ones, and why. Print it for a report."""

    mean: float
    """Of the absolute gaps of all tokens."""
    max: float
    samples: list[SampleGap] = field(repr=False)
    experiments: list[Experiment]
    """In the order in which they ran. There are none if `mean` is within the tolerance."""
    stale_tensors: list[str]
    """Those of the model that the engine does not have now, under a checkpoint's names."""
    tolerance: float
    notes: list[str]
    """What could not be tested."""

    @property
    def causes(self) -> list[Cause]:
        """Those with an effect above the tolerance, the largest first."""
        return list(dict.fromkeys(one.cause for one in self._findings()))

    @property
    def cause(self) -> Cause | None:
        """The likeliest, unless more of the gap is unexplained."""
        found = self._findings()
        return found[0].cause if found and found[0].effect > self.unexplained else None

    @property
    def unexplained(self) -> float:
        """The mean gap that is left after every experiment."""
        return self.experiments[-1].gap if self.experiments else self.mean

    def _findings(self) -> list[Experiment]:
        found = [one for one in self.experiments if one.effect > self.tolerance]
        return sorted(found, key=lambda one: -one.effect)

    def __str__(self) -> str:
        tokens = sum(len(one.by_token) for one in self.samples)
        worst = max(self.samples, key=lambda one: max(map(abs, one.by_token), default=-1))
        at = max(range(len(worst.by_token)), key=lambda at: abs(worst.by_token[at]))
        ratios = [one.log_ratio for one in self.samples]
        lines = [
            f"by token: mean gap {self.mean:.1e} over {tokens} tokens; the largest is "
            f"{self.max:.1e}, at group {worst.group}, sample {worst.sample}, token {at}",
            f"by sequence: log ratios from {min(ratios):+.1e} to {max(ratios):+.1e}",
        ]
        if self.mean <= self.tolerance:
            lines.append(f"no cause: that is within the tolerance of {self.tolerance:.1e}")
        elif self.cause:
            lines.append(f"likely cause: {self.cause}")
        for one in self.experiments:
            moves = f"{one.change} moves it by {one.effect:.1e}"
            if one.effect > self.tolerance:
                lines += [f"- {one.cause}: {moves}, and leaves {one.gap:.1e}", f"  {one.advice}"]
            else:
                lines.append(f"- not {one.cause}: {moves}")
        if self.unexplained > self.tolerance:
            lines.append(
                f"unexplained: {self.unexplained:.1e}. The model's forward pass may have a hook or "
                "a patch, or the samples may have been edited."
            )
        if self.stale_tensors:
            lines.append(f"tensors that the engine does not have: {listed(self.stale_tensors)}")
        return "\n".join(lines + [f"note: {note}" for note in self.notes])


def listed(names: list[str], most: int = 4) -> str:
    return ", ".join(names[:most]) + f" and {len(names) - most} more" * (len(names) > most)
