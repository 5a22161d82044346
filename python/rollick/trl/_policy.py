"""Brings the trainer's model to an engine: LoRA as an adapter where it can be, or else merged."""

import zlib
from collections.abc import Callable
from typing import Any

import torch

from .. import _live_adapter
from .._engine import Engine
from .._live_model import GatheredBase, gather_base
from .._native import AdaptersFullError

ADAPTER = "policy"
# The most that an engine takes. It only bounds what is loaded, and reserves nothing.
_MAX_RANK = 1024


class Policy:
    """Starts an engine. `say_why` hears the reason whenever LoRA has to be merged.

    Reading a sharded model takes every rank. So a start and a push read the same tensors in the
    same order, whatever has been done to this rank's engine.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        settings: dict[str, Any],
        version: str,
        say_why: Callable[[str], None],
    ) -> None:
        self._say_why = say_why
        # The base's checksums, and the fingerprint that it gave the engine.
        self._base: tuple[dict[str, int] | None, str] | None = None
        settings = settings | {"weight_version": version}
        has_adapters = _live_adapter.has_adapters(model)
        reason = None if settings.get("enable_lora", True) else "enable_lora is off"
        if reason or not has_adapters:
            self.engine = Engine.from_transformers(model, tokenizer, **settings)
            if reason and has_adapters:
                say_why(reason)
            return
        settings["enable_lora"] = True
        if settings.get("max_lora_rank") is None:
            settings["max_lora_rank"] = _MAX_RANK
        if reason := _model_obstacle(model):
            self.engine = _LoraEngine.from_transformers(model, tokenizer, **settings)
            say_why(reason)
            return
        base = gather_base(model)
        self.engine = _LoraEngine.from_transformers(base, tokenizer, **settings)
        self._base = _checksums(base, self.engine), self.engine.fingerprint
        # A merge would gather a second copy beside it.
        del base
        if self._load_adapter(model):
            self.engine.adapter_version = version
        else:
            self.engine.update_weights(model, version=version)

    def push(self, model: Any, version: str) -> None:
        engine = self.engine
        if not (isinstance(engine, _LoraEngine) and self._push_unmerged(engine, model, version)):
            engine.update_weights(model, version=version)

    def _push_unmerged(self, engine: "_LoraEngine", model: Any, version: str) -> bool:
        if reason := _model_obstacle(model):
            self._say_why(reason)
            return False
        base = gather_base(model)
        if not self._load_adapter(model):
            return False
        # A script may edit the base, and a level 2 sleep drops it.
        checksums = _checksums(base, engine)
        if checksums is None or (checksums, engine.fingerprint) != self._base:
            engine.update_weights(base, version=version)
            self._base = checksums, engine.fingerprint
        engine.adapter_version = version
        return True

    def _load_adapter(self, model: Any) -> bool:
        try:
            self.engine.load_adapter(ADAPTER, model)
        except AdaptersFullError:
            # Other ranks may have room, and would not join in a merge.
            raise
        except ValueError as error:
            self._say_why(str(error))
            return False
        return True


class _LoraEngine(Engine):
    """To those who use `Rollout.engine`, it is the policy, as if the adapter were merged."""

    adapter_version: str | None = None
    """The step that made the adapter. None while the weights alone are the policy."""

    @property
    def weight_version(self) -> str:
        return self.adapter_version or super().weight_version

    def update_weights(self, weights: Any, *, version: str | int | None = None) -> None:
        super().update_weights(weights, version=version)
        # They may have the adapter merged, and it must not count twice.
        self.adapter_version = None

    def _adapter_for(self, named: str | None) -> str | None:
        return ADAPTER if named is None and self.adapter_version else named

    def _labels(self) -> dict[str, str]:
        """From the base's label to the step. A call keeps the adapter that it began with."""
        return {super().weight_version: self.adapter_version} if self.adapter_version else {}


def _model_obstacle(model: Any) -> str | None:
    try:
        _live_adapter.check(model)
    except ValueError as error:
        return str(error)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and ".lora_" not in name:
            return f"the base is trained too, in {name}"
    return None


def _checksums(base: GatheredBase, engine: Engine) -> dict[str, int] | None:
    """Version counters would miss writes through `.data` and ZeRO's flat buffers.

    None for a base on the engine's GPU, where an update is less work than a copy to the host.
    """
    intake = engine._native.intake()
    if intake and all(weight.get_device() == intake.gpu for weight in base.weights.values()):
        return None
    return {
        name: zlib.crc32(weight.cpu().reshape(-1).view(torch.uint8).numpy())
        for name, weight in base.weights.items()
    }
