"""DeepSpeed's rollout API, served by Rollick. It needs torch, and not DeepSpeed."""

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
