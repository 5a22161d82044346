"""A rollout engine for reinforcement learning on language models."""

from ._engine import Engine
from ._episode import Episode
from ._gap import Experiment, Gap, SampleGap
from ._handle import RequestHandle
from ._live_model import base_of, named_weights
from ._native import VERSION, AdaptersFullError, EngineError, derive_seed, random_seed
from ._origin import Origin
from ._outputs import Completion, EngineInfo, RequestOutput, RoutedExperts, Score, Stats, WeightSpan
from ._params import SamplingParams
from ._prompts import Prompt
from ._rollouts import read_rollouts, save_rollouts

__version__ = VERSION

__all__ = [
    "AdaptersFullError",
    "Completion",
    "Engine",
    "EngineError",
    "EngineInfo",
    "Episode",
    "Experiment",
    "Gap",
    "Origin",
    "Prompt",
    "RequestHandle",
    "RequestOutput",
    "RoutedExperts",
    "SampleGap",
    "SamplingParams",
    "Score",
    "Stats",
    "WeightSpan",
    "base_of",
    "derive_seed",
    "named_weights",
    "random_seed",
    "read_rollouts",
    "save_rollouts",
]
