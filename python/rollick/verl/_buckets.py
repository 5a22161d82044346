"""Carries named tensors between processes as buckets of bytes. A tensor may span several."""

from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch


@dataclass(frozen=True)
class Piece:
    """`size` bytes of a tensor, from its byte `start` on."""

    name: str
    shape: tuple[int, ...]
    dtype: Any
    start: int
    size: int


@dataclass(frozen=True)
class Bucket:
    pieces: list[Piece]
    data: Any
    """The pieces end to end, in a NumPy array, which Ray passes through shared memory."""


async def pack(
    weights: AsyncIterator[tuple[str, Any]], dtype_of: Callable[[str], Any], capacity: int
) -> AsyncIterator[Bucket]:
    """A float becomes `dtype_of` its name, unless that is None.

    Each tensor is copied at once, since its buffer may be reused. A bucket's data holds only until
    the next is asked for.
    """
    data = torch.empty(capacity, dtype=torch.uint8, device="cpu")
    pieces: list[Piece] = []
    used = 0
    async for name, tensor in weights:
        tensor = tensor.detach()
        if tensor.is_floating_point():
            tensor = tensor.to(dtype_of(name) or tensor.dtype)
        source, start = _bytes_of(tensor.contiguous()), 0
        while start < len(source):
            size = min(len(source) - start, capacity - used)
            data[used : used + size] = source[start : start + size]
            pieces.append(Piece(name, tuple(tensor.shape), tensor.dtype, start, size))
            start, used = start + size, used + size
            if used == capacity:
                yield Bucket(pieces, data.numpy())
                pieces, used = [], 0
    if pieces:
        yield Bucket(pieces, data[:used].numpy())


def unpack(bucket: Bucket, tensors: dict[str, Any]) -> None:
    """Copies into `tensors`, so that Ray's object store never holds a whole model."""
    used = 0
    for piece in bucket.pieces:
        if piece.start == 0:
            if piece.name in tensors:
                raise ValueError(f"tensor {piece.name!r}: it is given twice")
            tensors[piece.name] = torch.empty(piece.shape, dtype=piece.dtype)
        target = _bytes_of(tensors[piece.name]).numpy()[piece.start : piece.start + piece.size]
        np.copyto(target, bucket.data[used : used + piece.size])
        used += piece.size


def _bytes_of(tensor: Any) -> Any:
    return tensor.view(-1).view(torch.uint8)
