"""A rollout engine for reinforcement learning on language models."""

from ._engine import Engine
from ._episode import Episode
from ._handle import RequestHandle
from ._live_model import base_of, named_weights
from ._native import VERSION, EngineError, derive_seed, random_seed
from ._outputs import Completion, EngineInfo, RequestOutput, RoutedExperts, Score, Stats, WeightSpan
from ._params import SamplingParams
from ._prompts import Prompt

__version__ = VERSION

__all__ = [
    "Completion",
    "Engine",
    "EngineError",
    "EngineInfo",
    "Episode",
    "Prompt",
    "RequestHandle",
    "RequestOutput",
    "RoutedExperts",
    "SamplingParams",
    "Score",
    "Stats",
    "WeightSpan",
    "base_of",
    "derive_seed",
    "named_weights",
    "random_seed",
]
