"""DeepSpeed's rollout API, served by Rollick. It needs torch, and not DeepSpeed."""

import importlib
from typing import Any

from ._rollout import HybridEngineRollout, build_rollout
from ._types import (
    HybridEngineRolloutConfig,
    RolloutBatch,
    RolloutConfig,
    RolloutEngine,
    RolloutRequest,
    SamplingConfig,
)

__all__ = [
    "HybridEngineRollout",
    "HybridEngineRolloutConfig",
    "RolloutBatch",
    "RolloutConfig",
    "RolloutEngine",
    "RolloutRequest",
    "SamplingConfig",
    "build_rollout",
]

_LOSSES = ("JSDLossOutput", "ResponseTokenBatch", "generalized_jsd_loss")


def __getattr__(name: str) -> Any:
    """DeepSpeed exports its distillation loss beside the rollouts. These names need it."""
    if name in _LOSSES:
        return getattr(importlib.import_module("deepspeed.runtime.rollout"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
