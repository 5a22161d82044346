"""The API's values. Fields keep DeepSpeed's names and order, and Rollick's own come last."""

import abc
from dataclasses import dataclass
from typing import Literal

import torch


@dataclass
class RolloutConfig:
    engine: str = "hybrid_engine"
    use_graph_capture: bool = False


@dataclass
class HybridEngineRolloutConfig:
    """The fields after `use_shared_prefill` tune DeepSpeed's own machinery. Setting one warns."""

    use_graph_capture: bool = False
    enable_profiling: bool = False
    use_shared_prefill: bool = False
    """A prompt's samples share its prefill whatever this says."""
    align_decode_fronts: bool = False
    enable_cache_trimming: bool = False
    continuous_cache_capacity: int | None = None
    adaptive_prefill: bool = False
    prefill_fixed_cost_ms: float = 25.0
    prefill_token_cost_ms: float = 0.1
    prefill_attention_cost_ms: float = 0.01
    prefill_kv_cost_ms: float = 0.04
    continuous_decode_cost_ms: float = 10.0
    prefill_max_tokens: int | None = 65536
    use_segki: bool = False
    graph_capture_batch_sizes: tuple[int, ...] | None = None


@dataclass
class SamplingConfig:
    max_new_tokens: int
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = -1
    n_samples_per_prompt: int = 1
    continuous_batch_size: int | None = None
    seed: int | None = None
    """Without one, each call draws a seed from torch's global generator."""
    logprobs: bool | Literal["raw", "scaled", "processed"] = False
    """Fills `RolloutBatch.logprobs`. True means `raw`."""


@dataclass
class RolloutRequest:
    """Prompts of shape `[B, Tp]`, padded on the left, where the mask is 0."""

    prompt_ids: torch.Tensor
    prompt_attention_mask: torch.Tensor

    def __post_init__(self) -> None:
        _check_rows("prompt_ids", self.prompt_ids, self.prompt_attention_mask)


@dataclass
class RolloutBatch:
    """Row `b * n + j` is the padded prompt `b`, its sample `j`, then padding."""

    input_ids: torch.Tensor
    attention_mask: torch.Tensor
    response_start_idx: torch.Tensor
    logprobs: torch.Tensor | None = None
    """If asked for, those of `input_ids[:, Tp:]`, with 0 after a sample's end."""

    def __post_init__(self) -> None:
        _check_rows("input_ids", self.input_ids, self.attention_mask)
        if (shape := list(self.response_start_idx.shape)) != [self.batch_size]:
            raise ValueError(f"response_start_idx has shape {shape}, for {self.batch_size} rows")

    @property
    def batch_size(self) -> int:
        return len(self.input_ids)

    @property
    def seq_len(self) -> int:
        return int(self.input_ids.size(1))


class RolloutEngine(abc.ABC):
    name: str = "base"

    @abc.abstractmethod
    def generate(self, request: RolloutRequest, sampling: SamplingConfig) -> RolloutBatch: ...

    @abc.abstractmethod
    def sync_weights(self, step: int) -> None: ...

    def shutdown(self) -> None:  # noqa: B027
        """A subclass that holds nothing need not override this."""


def _check_rows(name: str, ids: torch.Tensor, mask: torch.Tensor) -> None:
    if ids.ndim != 2:
        raise ValueError(f"{name} must be 2-D, but has shape {list(ids.shape)}")
    if mask.shape != ids.shape:
        raise ValueError(f"{name} has shape {list(ids.shape)}, and its mask {list(mask.shape)}")
