"""Weights in Ray's object store, where each node's actors share one copy."""

import ctypes
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import ray

from .. import _live_model
from .._tensors import convert_each, exportable

# Names, and references to `Stored`.
Refs: TypeAlias = dict[str, Any]

# DLPack's type codes, and where the two kinds of capsule keep one.
_UINT, _BFLOAT = 1, 4
_CODE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Relabelled:
    """A DLPack tensor with one type code in place of another.

    NumPy has no bf16, so it carries the bits as integers. That way an actor needs no torch.
    """

    def __init__(self, tensor: Any, old: int, new: int) -> None:
        self.tensor, self.old, self.new = tensor, old, new
        self.changed = False

    def __dlpack_device__(self) -> Any:
        return self.tensor.__dlpack_device__()

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self.tensor.__dlpack__(**options)
        name = _capsule_name(capsule)
        code = ctypes.c_uint8.from_address(_capsule_pointer(capsule, name) + _CODE_OFFSETS[name])
        if code.value == self.old:
            code.value, self.changed = self.new, True
        return capsule


@dataclass(frozen=True)
class Stored:
    array: Any
    is_bf16: bool


def store(weights: Any) -> Refs:
    """Copies whatever `Engine.update_weights` takes, one tensor at a time."""
    if _live_model.is_model(weights):
        weights = _live_model.iter_weights(weights)
    refs: Refs = {}
    for name, stored in convert_each(weights, lambda _, tensor: _as_array(exportable(tensor))):
        if name in refs:
            raise ValueError(f"tensor {name!r}: it is given twice")
        refs[name] = ray.put(stored)
    return refs


def load(refs: Refs) -> dict[str, Any]:
    """DLPack tensors that read the store's memory."""
    return {
        name: _Relabelled(one.array, _UINT, _BFLOAT) if one.is_bf16 else one.array
        for name, one in zip(refs, ray.get(list(refs.values())), strict=True)
    }


def with_update(history: list[Refs], update: Refs) -> list[Refs]:
    """The updates that a new engine must replay, without the tensors that later ones replace.

    They stay apart and in order, since two names may mean the same weights: a tied head and its
    embedding, or fused experts and one of them.
    """
    kept = ({name: ref for name, ref in old.items() if name not in update} for old in history)
    return [*filter(None, kept), update]


def _as_array(tensor: Any) -> Stored:
    bits = _Relabelled(tensor, _BFLOAT, _UINT)
    # Only a row-major array goes to the store and back without being pickled.
    return Stored(np.asarray(np.from_dlpack(bits, device="cpu"), order="C"), bits.changed)
