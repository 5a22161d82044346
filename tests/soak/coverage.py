"""What a run must have met. Without one of these, it has shown nothing about it."""

from collections import Counter

from soak import grammars
from soak.model import Model
from soak.sample import Sample

ALWAYS = [
    *("preemptions", "transfers", "failed transfers", "prefix hits", "multi-version samples"),
    *("aborted by id", "aborted by a pause", "left", "cut by a kill", "kills"),
    *("adapter swaps", "adapter unloads", "adapter loads", "refused for its adapter"),
    *("samples with an adapter", "samples across a swap", "answered across an unload"),
    *(f"valid {kind} samples" for kind in grammars.KINDS),
    "answered on /generate",
]
DRAFTS = ["drafted tokens", "accepted tokens"]
EXPERTS = ["samples with routed experts"]


def count(sample: Sample) -> Counter[str]:
    """What a sample that has passed its checks adds to the tally."""
    tally = Counter(samples=1, tokens=len(sample.ids))
    tally["samples with an adapter"] += sample.adapters != [None]
    tally["samples across a swap"] += len(sample.adapters) > 1
    tally["samples with routed experts"] += bool(sample.experts)
    tally["multi-version samples"] += len(sample.spans) > 1
    tally["partly only scored"] += len(sample.spans) > 1 and sample.counts_its_output
    for kind in sample.params.get(grammars.KEY, ()):
        tally[f"valid {kind} samples"] += sample.stopped
    return tally


def missing(model: Model, tally: Counter[str]) -> list[str]:
    required = ALWAYS + DRAFTS * (not model.is_hybrid) + EXPERTS * bool(model.experts_per_token)
    return [name for name in required if not tally[name]]
