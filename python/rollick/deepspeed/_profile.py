"""DeepSpeed's reports on a rollout. What the engine does not measure is None."""

from dataclasses import dataclass
from typing import Any

from .._outputs import EngineInfo, Stats
from ._types import SamplingConfig


@dataclass(frozen=True)
class Record:
    sampling: SamplingConfig
    info: EngineInfo
    stats_before: Stats
    stats_after: Stats
    prompt_width: int
    prompt_lengths: list[int]
    response_lengths: list[int]
    prompt_ms: float
    weights_ms: float
    generation_ms: float
    post_processing_ms: float

    @property
    def total_ms(self) -> float:
        return self.prompt_ms + self.weights_ms + self.generation_ms + self.post_processing_ms

    @property
    def steps(self) -> dict[str, int]:
        before, after = vars(self.stats_before), vars(self.stats_after)
        return {name: after[name] - before[name] for name in ("graph_steps", "eager_steps")}


def profile(record: Record) -> dict[str, Any]:
    batch_size, lengths = record.sampling.continuous_batch_size, record.response_lengths
    # DeepSpeed counts the padding as generated, except under continuous batching.
    tokens = len(lengths) * max(lengths) if batch_size is None else sum(lengths)
    report: dict[str, Any] = {
        "prompt_expansion_ms": record.prompt_ms,
        "weight_sync_ms": record.weights_ms,
        "generation_ms": record.generation_ms,
        "post_processing_ms": record.post_processing_ms,
        "total_ms": record.total_ms,
        # One step can prefill some rows and decode others, so the two have no separate times.
        "prefill_forward_ms": None,
        "decode_forward_ms": None,
        "num_decode_forwards": None,
        "generation_overhead_ms": None,
        "num_generated_tokens": tokens,
        "tokens_per_second": 1000 * tokens / record.total_ms,
        "batch_size": len(record.prompt_lengths),
        "num_samples_per_prompt": record.sampling.n_samples_per_prompt,
        "prompt_length": record.prompt_width,
        "response_length": max(lengths),
        **record.steps,
    }
    if batch_size is not None:
        report |= {
            "num_prefill_forwards": None,
            "graph_capture_ms": None,
            "num_graph_captures": None,
            "scheduler_overhead_ms": None,
            "cache_management_overhead_ms": None,
            "active_batch_size": min(batch_size, len(lengths)),
            "continuous_batch_size": batch_size,
            "generation_strategy": "paged",
        }
    return report


def continuous_stats(record: Record, *, timed: bool) -> dict[str, Any]:
    n, lengths = record.sampling.n_samples_per_prompt, record.response_lengths
    rows = (record.prompt_lengths[row // n] + length for row, length in enumerate(lengths))
    return {
        "cache_capacity": record.info.max_model_len,
        "peak_cache_length": max(rows) - 1,
        "cache_memory_bytes": None,
        "decode_steps": sum(record.steps.values()),
        # A paged cache is never trimmed.
        "trim_count": 0,
        "trimmed_columns": 0,
        "trim_bytes_moved": 0,
        "trim_latency_ms": 0.0,
        "trim_frequency": 0.0,
        "end_to_end_ms": record.total_ms if timed else None,
        "tokens_per_second": 1000 * sum(lengths) / record.total_ms if timed else None,
    }
