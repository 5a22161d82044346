"""Rollouts for TRL's `GRPOTrainer`: pass it `rollout_func=Rollout()`."""

from ._gap import GAP_MAX, GAP_MEAN
from ._rollout import Rollout

__all__ = ["GAP_MAX", "GAP_MEAN", "Rollout"]
