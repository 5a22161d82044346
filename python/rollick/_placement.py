"""Where an engine goes beside a trainer. `own` is the trainer's torch device."""

from typing import Any

# The engine starts before the optimizer's state exists, so what is free then will not stay free.
_SHARE_OF_GPU = 0.3


def device_for(settings: dict[str, Any], own: Any) -> str:
    if (device := str(settings.get("device", "auto"))) != "auto":
        return device
    # The engine's own `auto` would put every rank on GPU 0.
    return str(own) if own.type == "cuda" else "cpu"


def shares_gpu(settings: dict[str, Any], own: Any) -> bool:
    kind, _, index = device_for(settings, own).partition(":")
    return kind == own.type == "cuda" and int(index or 0) == int(own.index or 0)


def placed(settings: dict[str, Any], own: Any) -> dict[str, Any]:
    """`settings` with their device, and on the trainer's GPU with a bound on their memory."""
    settings = settings | {"device": device_for(settings, own)}
    if shares_gpu(settings, own) and "kv_cache_tokens" not in settings:
        settings.setdefault("gpu_memory_utilization", _SHARE_OF_GPU)
    return settings
