"""The rollout engine."""

import dataclasses
import inspect
import itertools
import time
from collections.abc import Collection
from typing import Any

from .._engine import Engine
from .._live_model import unwrap
from .._log import logger
from .._native import EngineError
from .._outputs import Completion
from . import _profile, _rows, _sampling
from ._mirror import Mirror
from ._types import RolloutBatch, RolloutEngine, RolloutRequest, SamplingConfig

_OPTIONS = ("engine", "use_graph_capture", "enable_profiling", "use_shared_prefill")
_SAMPLING_FIELDS = [field.name for field in dataclasses.fields(SamplingConfig)]
_ENGINE_SETTINGS = inspect.signature(Engine).parameters.keys() - {
    "model",
    "weights",
    "weight_version",
    "no_graphs",
    # A RolloutBatch has no place for them.
    "enable_return_routed_experts",
}


class HybridEngineRollout(RolloutEngine):
    """Samples from `engine.module`, with the weights that it has at each call.

    `settings` are those of `rollick.Engine`, and the device defaults to the model's. `sleep` frees
    the engine's memory between rollouts; the default is to do so on the model's own GPU.
    """

    name = "rollick"

    def __init__(
        self,
        engine: Any,
        tokenizer: Any,
        cfg: Any = None,
        *,
        sleep: bool | None = None,
        **settings: Any,
    ) -> None:
        if unknown := settings.keys() - _ENGINE_SETTINGS:
            raise TypeError(f"HybridEngineRollout does not take {', '.join(sorted(unknown))}")
        if (size := _ask(engine, "autotp_size")) and size > 1:
            raise ValueError("tensor parallelism (autotp_size above 1) is not supported")
        self.engine = engine
        self.tokenizer = tokenizer
        self.use_graph_capture: bool = getattr(cfg, "use_graph_capture", False)
        self.enable_profiling: bool = getattr(cfg, "enable_profiling", False)
        self._mirror = Mirror(settings, sleep)
        self._warned: set[str] = set()
        self._last_profile: dict[str, Any] | None = None
        self._last_continuous_stats: dict[str, Any] | None = None
        self._warn_of_unread(cfg, _OPTIONS)

    @property
    def rollick_engine(self) -> Engine | None:
        """The engine that ran the last rollout."""
        return self._mirror.engine

    def generate(self, request: RolloutRequest, sampling: SamplingConfig) -> RolloutBatch:
        """Takes DeepSpeed's own objects too. Under ZeRO-3, every rank must make this call."""
        times = [time.perf_counter()]
        self._warn_of_unread(sampling, _SAMPLING_FIELDS)
        sampling = SamplingConfig(
            **{
                name: getattr(sampling, name)
                for name in _SAMPLING_FIELDS
                if hasattr(sampling, name)
            }
        )
        model, batch_size = self.engine.module, sampling.continuous_batch_size
        config = getattr(unwrap(model), "generation_config", None)
        graphs, continuous = self._uses_graphs(), batch_size is not None
        # Under ZeRO-3, DeepSpeed leaves its graphs for `model.generate`.
        own_loop = continuous or (
            graphs and not _ask(self.engine, "zero_optimization_partition_weights")
        )
        if continuous and self._mirror.settings.get("max_num_seqs") not in (None, batch_size):
            self._warn("continuous_batch_size takes the place of max_num_seqs")
        pad_id = _sampling.pad_id(self.tokenizer)
        prompts = _rows.unpadded_prompts(request)
        shared = _sampling.shared_params(
            request, sampling, config, as_transformers=not own_loop, warn=self._warn
        )
        times.append(time.perf_counter())

        try:
            engine = self._mirror.refresh(model, graphs=graphs, max_num_seqs=batch_size)
            info, stats_before = engine.info, engine.stats
            times.append(time.perf_counter())
            stop_ids = [t for t in _sampling.eos_ids(self.tokenizer, config) if t < info.vocab_size]
            params = _sampling.each_prompts_params(shared, len(prompts), sampling.seed, stop_ids)
            groups = engine.generate(prompts, params)
            times.append(time.perf_counter())
        finally:
            self._mirror.rest(model)

        samples = [sample for group in groups for sample in group.completions]
        _check_whole(samples, sampling.max_new_tokens, info.max_model_len)
        batch = _rows.padded_batch(
            request, samples, pad_id, continuous=continuous, with_logprobs=bool(sampling.logprobs)
        )
        times.append(time.perf_counter())

        record = _profile.Record(
            sampling,
            info,
            stats_before,
            engine.stats,
            request.prompt_ids.size(1),
            [len(prompt) for prompt in prompts],
            [len(sample.token_ids) for sample in samples],
            *(1000 * (end - start) for start, end in itertools.pairwise(times)),
        )
        timed = self.enable_profiling
        if timed:
            self._last_profile = _profile.profile(record)
        if continuous:
            self._last_continuous_stats = _profile.continuous_stats(record, timed=timed)
        return batch

    def sync_weights(self, step: int) -> None:
        """Has nothing to do, as in DeepSpeed: every `generate` reads the model's weights."""

    def refresh_weights(self) -> None:
        """As `sync_weights`."""

    def shutdown(self) -> None:
        """Frees the engine. A later `generate` starts another."""
        self._mirror.close()

    def get_last_profile(self) -> dict[str, Any] | None:
        return self._last_profile

    def get_last_continuous_stats(self) -> dict[str, Any] | None:
        return self._last_continuous_stats

    def _uses_graphs(self) -> bool:
        if self.use_graph_capture and self._mirror.device(self.engine.module).startswith("cpu"):
            self._warn("use_graph_capture has no effect on a CPU")
            return False
        return self.use_graph_capture

    def _warn_of_unread(self, config: Any, read: Collection[str]) -> None:
        if names := [name for name in _set_fields(config) if name not in read]:
            self._warn(f"{type(config).__name__} sets {', '.join(names)}, to no effect in Rollick")

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            logger.warning("%s", message)


def build_rollout(
    rollout_cfg: Any, student_engine: Any = None, tokenizer: Any = None, **settings: Any
) -> HybridEngineRollout:
    """`settings` go to `HybridEngineRollout`."""
    if rollout_cfg.engine not in ("hybrid_engine", "rollick"):
        raise ValueError(f"engine must be 'hybrid_engine' or 'rollick', not {rollout_cfg.engine!r}")
    if student_engine is None or tokenizer is None:
        raise ValueError("build_rollout needs a student_engine and a tokenizer")
    return HybridEngineRollout(student_engine, tokenizer, rollout_cfg, **settings)


def _ask(engine: Any, method: str) -> Any:
    """None from a stand-in for DeepSpeed's engine that has only a `module`."""
    return getattr(engine, method)() if hasattr(engine, method) else None


def _set_fields(config: Any) -> list[str]:
    """Those that differ from the class's default, which covers options of a later DeepSpeed."""
    unset = object()
    values = getattr(config, "__dict__", {}).items()
    return [name for name, value in values if value != getattr(type(config), name, unset)]


def _check_whole(samples: list[Completion], max_new_tokens: int, context: int) -> None:
    """A batch has no finish reasons, so a sample that was cut short would pass for a whole one."""
    for row, sample in enumerate(samples):
        if sample.finish_reason == "abort":
            raise EngineError(f"row {row} was aborted")
        if sample.finish_reason == "length" and len(sample.token_ids) < max_new_tokens:
            raise ValueError(f"row {row} filled the context of {context} before max_new_tokens")
