"""What Rollick aims for."""

from typing import NamedTuple

from .variants import Variant

SMALL, MEDIUM = "SmolLM2-135M", "SmolLM2-360M"


class Target(NamedTuple):
    # Over the fastest peer.
    ratio: float | None = None
    # Over the same precision without speculation.
    speculation: float | None = None
    # Of the machine's limit.
    share: float | None = None


EXACT = {
    "grpo": Target(2.0, share=0.75),
    "ragged": Target(2.0, share=0.65),
    "single": Target(1.3, share=0.80),
    "prefill": Target(1.2, share=0.80),
}
# The second ratio holds where the fastest peer computes in bf16.
FAST = {
    (SMALL, "grpo"): (3.0, 2.8),
    (SMALL, "ragged"): (3.0, 2.8),
    (SMALL, "long"): (3.0, 2.8),
    (SMALL, "single"): (2.2, 2.0),
    (SMALL, "prefill"): (1.7, 1.1),
    (MEDIUM, "grpo"): (2.5, 2.0),
}
SPECULATION, SPECULATION_FLOOR = {(MEDIUM, "tail"): 1.5}, 0.97
# The mean error of `fast`, over that of transformers in bf16.
ERROR_RATIO = 0.2


def target(variant: Variant, model: str, workload: str, bf16_rival: bool) -> Target:
    if variant.speculation != "auto":
        return Target()
    if variant.precision == "exact":
        return EXACT.get(workload, Target())
    cell = (next((name for name in (SMALL, MEDIUM) if name in model), model), workload)
    ratio = FAST[cell][bf16_rival] if cell in FAST else None
    return Target(ratio, SPECULATION.get(cell, SPECULATION_FLOOR))
