"""Keeps an engine that holds a model's present weights."""

from typing import Any

import torch

from .._engine import Engine
from .._live_model import unwrap
from .._placement import device_for, placed, shares_gpu


class Mirror:
    def __init__(self, settings: dict[str, Any], sleep: bool | None) -> None:
        self.engine: Engine | None = None
        self.settings = settings
        self._sleep = sleep
        self._started_with: object = None

    def device(self, model: Any) -> str:
        return device_for(self.settings, _device_of(model))

    def refresh(self, model: Any, *, graphs: bool, max_num_seqs: int | None) -> Engine:
        """Reads each weight once, start or not, so that ZeRO-3 ranks gather in step."""
        settings = placed(self.settings, _device_of(model))
        if not settings["device"].startswith("cpu"):
            settings["no_graphs"] = not graphs
        if max_num_seqs is not None:
            settings["max_num_seqs"] = max_num_seqs
        if self._shares_gpu(model):
            # Torch keeps what the backward pass freed, where the engine cannot allocate it.
            torch.cuda.empty_cache()
        inner = unwrap(model)
        start = (settings, inner, next(inner.parameters()).dtype)
        if self.engine is None or start != self._started_with:
            self.close()
            self.engine, self._started_with = Engine.from_transformers(model, **settings), start
        else:
            if self.engine.is_sleeping:
                self.engine.wake_up()
            # Always: version counters miss writes through `.data` and ZeRO's flat buffers.
            self.engine.update_weights(model)
        return self.engine

    def rest(self, model: Any) -> None:
        if self.engine and (self._shares_gpu(model) if self._sleep is None else self._sleep):
            # The next rollout brings all the weights anyway.
            self.engine.sleep(level=2)

    def close(self) -> None:
        engine, self.engine, self._started_with = self.engine, None, None
        if engine:
            engine.close()

    def _shares_gpu(self, model: Any) -> bool:
        return shares_gpu(self.settings, _device_of(model))


def _device_of(model: Any) -> Any:
    return next(unwrap(model).parameters()).device
