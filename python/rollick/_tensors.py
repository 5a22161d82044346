"""Takes tensors from any library, through DLPack."""

import contextlib
import sys
from collections.abc import Collection, Iterable, Mapping
from typing import Any, TypeAlias

from . import _native

NamedTensors: TypeAlias = Mapping[str, Any] | Iterable[tuple[str, Any]]

_HOST = (1, 0)


def import_tensors(weights: NamedTensors, *, stable: bool = False) -> list[_native.Tensor]:
    """`stable` promises that an iterator leaves each item's memory alone once it has moved on."""
    if isinstance(weights, str | bytes) or not isinstance(weights, Iterable):
        kind = type(weights).__name__
        raise TypeError(f"weights must be a model, a mapping or (name, tensor) pairs, not {kind}")
    stage = not (stable or isinstance(weights, Collection))
    tensors: list[_native.Tensor] = []
    for pair in weights.items() if isinstance(weights, Mapping) else weights:
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
            raise TypeError(f"item {len(tensors)} of the weights is not a (name, tensor) pair")
        name, tensor = pair
        try:
            tensors.append(_import(name, tensor, stage))
        except TypeError as error:
            raise TypeError(f"tensor {name!r}: {error}") from error
        except (BufferError, ValueError) as error:
            raise ValueError(f"tensor {name!r}: {error}") from error
    return tensors


def _import(name: str, tensor: Any, stage: bool) -> _native.Tensor:
    if not hasattr(tensor, "__dlpack__"):
        raise TypeError(f"a {type(tensor).__name__} does not support DLPack")
    device = contextlib.nullcontext()
    if (torch := sys.modules.get("torch")) and isinstance(tensor, torch.Tensor):
        if tensor.is_meta:
            raise ValueError("it is on the meta device, and has no values")
        if hasattr(tensor, "full_tensor"):
            tensor = tensor.full_tensor()
        # Torch exports no tensor that needs a gradient, or that is off the current GPU.
        tensor, device = tensor.detach(), torch.cuda.device_of(tensor)
    with device:
        if tensor.__dlpack_device__()[0] == _HOST[0]:
            try:
                capsule = tensor.__dlpack__(max_version=(1, 0))
            except TypeError:
                # A producer from before DLPack 1.0.
                capsule = tensor.__dlpack__()
            return _native.Tensor(name, capsule, stage)
        # With no stream named, torch copies on the current one and waits for the copy.
        capsule = tensor.__dlpack__(max_version=(1, 0), dl_device=_HOST, copy=True)
        return _native.Tensor(name, capsule, False)
