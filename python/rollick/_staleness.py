"""Holds a trainer's weights against the engine's, and against those that gave a sample."""

from dataclasses import dataclass
from typing import Any

import torch

from . import _adapters, _native
from ._live_model import base_of, is_tuner_layer, named_weights
from ._recompute import Sample
from ._tensors import import_tensors

_DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}


@dataclass(frozen=True)
class Weights:
    """The model as the engine would take it: merged, or as a base and an adapter."""

    stale: list[str]
    """Tensors of which the engine has other values."""
    rounded: list[str]
    """Tensors that the engine was given rounded to fewer bits."""
    wider: list[str]
    """Tensors that the engine has in f32 and the model in fewer bits, with other values. A digest
    cannot say whether the model's are the engine's, rounded."""
    fingerprints: set[str | None]
    """Those of weights that have the model's values."""
    adapter: str | None
    """Its digest."""

    def gave(self, sample: Sample) -> bool:
        origin = sample.origin
        return (
            origin.fingerprint in self.fingerprints
            and origin.adapter == self.adapter
            and len(sample.completion.weight_versions) <= 1
        )


def weights_of(model: Any, engine: _native.Engine, *, unmerged: bool) -> Weights:
    tensors, adapter = named_weights(base_of(model) if unmerged else model), None
    layers = filter(is_tuner_layer, model.modules()) if unmerged else ()
    if any(not layer.disable_adapters for layer in layers):
        factors, config = _adapters.tensors_of(model, None)
        adapter = engine.adapter_digest(config, import_tensors(factors))
    differing, fingerprint = engine.differences(import_tensors(tensors), True)
    rounded, wider = set(), set()
    # A digest is of bytes, and the same values may be in another type. One tensor of the model
    # may be several of the engine's, so only the engine can say which are which.
    for dtype in {_DTYPES[name] for name in differing.values()}:
        for name, tensor in tensors.items():
            if tensor.dtype == dtype:
                continue
            cast = tensor.to(dtype)
            before, after = (_differing(engine, name, one) for one in (tensor, cast))
            matched = before - after
            differing = {part: kind for part, kind in differing.items() if part not in matched}
            if not torch.equal(cast.to(tensor.dtype), tensor):
                rounded |= matched
            if dtype == torch.float32:
                wider |= {part for part in after if differing.get(part) == "f32"}
    fingerprints = {fingerprint} | (set() if differing or rounded else {_fingerprint(engine)})
    stale = sorted(differing.keys() - wider)
    return Weights(stale, sorted(rounded), sorted(wider), fingerprints, adapter)


def _differing(engine: _native.Engine, name: str, tensor: Any) -> set[str]:
    return set(engine.differences(import_tensors({name: tensor}), False)[0])


def _fingerprint(engine: _native.Engine) -> str:
    return str(engine.status()["fingerprint"])
