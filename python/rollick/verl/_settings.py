"""Turns verl's `RolloutConfig` into engine settings, and refuses what Rollick cannot honour."""

import inspect
from typing import Any, Literal

from .._engine import Engine
from .._log import logger

LOGPROBS_MODES: dict[str | None, Literal["raw", "processed"]] = {
    "processed_logprobs": "processed",
    "raw_logprobs": "raw",
    None: "raw",
}

_POLICY = "actor_rollout_ref"
_TEACHER = "distillation.teacher_models.<name>.inference"
_ONE_GPU = "each engine runs on one GPU"
_UNQUANTIZED = "it does not quantize"
# The values that work, the one to suggest first, and why no other does.
_LIMITS: dict[str, tuple[tuple[Any, ...], str]] = {
    "tensor_model_parallel_size": ((1,), _ONE_GPU),
    "pipeline_model_parallel_size": ((1,), _ONE_GPU),
    "data_parallel_size": ((1,), _ONE_GPU),
    "expert_parallel_size": ((1,), _ONE_GPU),
    "quantization": ((None,), _UNQUANTIZED),
    "quantization_config_file": ((None,), _UNQUANTIZED),
    "dtype": (("bfloat16", "float16", "float32"), "it has no such type"),
    "load_format": (("auto", "dummy", "safetensors", "hf"), "it reads safetensors files"),
    "logprobs_mode": (tuple(LOGPROBS_MODES), "it returns no logits"),
    "scheduling_policy": (("fcfs", None), "verl sends priorities to vLLM alone"),
    "limit_images": ((None, 0), "it takes only text"),
    "prometheus.enable": ((False,), "its actor has no HTTP server"),
}
# These change no sample, so a recipe that has them may still run.
_WITHOUT_EFFECT = {
    "cudagraph_capture_sizes": None,
    "enable_chunked_prefill": True,
    "disable_log_stats": True,
    "multi_stage_wake_up": False,
    "over_sample_rate": 0,
}
_ENGINE_SETTINGS = sorted(set(inspect.signature(Engine).parameters) - {"model", "weights"})


def check(config: Any, model_config: Any, is_teacher: bool = False) -> None:
    """Raises once, with every setting that must change."""
    section = _TEACHER if is_teacher else f"{_POLICY}.rollout"
    problems = [
        f"{section}.{name}={_spelled(allowed[0])}, not {value}: {reason}"
        for name, (allowed, reason) in _LIMITS.items()
        if (value := _lookup(config, name)) not in allowed
    ]
    if config.checkpoint_engine.update_weights_bucket_megabytes < 1:
        problems.append(f"{section}.checkpoint_engine.update_weights_bucket_megabytes=1 or more")
    # verl copies the next two from other sections.
    if _lookup(config, "qat.enable"):
        problems.append(f"qat.enable=False under {_POLICY}.actor: {_UNQUANTIZED}")
    if _lookup(config, "mtp.enable") and _lookup(config, "mtp.enable_rollout"):
        problems.append(f"{_POLICY}.model.mtp.enable_rollout=False: it has no MTP drafter")
    if _adapter_rank(model_config) and config.checkpoint_engine.backend != "naive":
        problems.append(f"{_POLICY}.model.lora.merge=True: a checkpoint engine sends no adapter")
    if problems:
        raise ValueError("\n  ".join(["Rollick needs these settings:", *problems]))
    if unknown := sorted(_overrides(config).keys() - _ENGINE_SETTINGS):
        raise ValueError(
            f"{section}.engine_kwargs.rollick has no setting {', '.join(unknown)}; "
            f"it takes {', '.join(_ENGINE_SETTINGS)}"
        )


def warn_of_idle_settings(config: Any) -> None:
    for name, default in _WITHOUT_EFFECT.items():
        if (value := config.get(name)) != default:
            logger.warning("rollout.%s=%s has no effect on Rollick", name, value)


def engine_settings(config: Any, model_config: Any, has_gpu: bool) -> dict[str, Any]:
    overrides = _overrides(config)
    settings = {
        # Not `auto`, which would fall back to the CPU if the GPU failed.
        "device": "cuda" if has_gpu else "cpu",
        "max_model_len": config.max_model_len,
        "max_num_seqs": config.max_num_seqs,
        "max_num_batched_tokens": config.max_num_batched_tokens,
        "enable_return_routed_experts": config.enable_rollout_routing_replay,
    }
    if rank := _adapter_rank(model_config):
        settings |= {"enable_lora": True, "max_lora_rank": rank}
    if not overrides.get("device", settings["device"]).startswith("cpu"):
        if config.dtype != "bfloat16":
            raise ValueError(
                f"Rollick needs actor_rollout_ref.rollout.dtype=bfloat16 on a GPU, "
                f"not {config.dtype}"
            )
        settings["no_graphs"] = config.enforce_eager
        if "kv_cache_tokens" not in overrides:
            settings["gpu_memory_utilization"] = config.gpu_memory_utilization
    return settings | overrides


def _adapter_rank(model_config: Any) -> int:
    """Zero unless LoRA comes unmerged. Megatron and FSDP each have a setting of their own."""
    if _lookup(model_config, "lora.merge"):
        return 0
    return int(_lookup(model_config, "lora.rank") or _lookup(model_config, "lora_rank") or 0)


def _overrides(config: Any) -> dict[str, Any]:
    given = dict(_lookup(config, "engine_kwargs.rollick") or {})
    # YAML reads a bare `off` as false.
    if given.get("speculation") is False:
        given["speculation"] = "off"
    return {name: value for name, value in given.items() if value is not None}


def _lookup(config: Any, path: str) -> Any:
    """A section may be a dict, one of verl's dataclasses, or absent."""
    for name in path.split("."):
        config = None if config is None else config.get(name)
    return config


def _spelled(value: Any) -> str:
    return "null" if value is None else str(value)
