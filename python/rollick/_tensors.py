"""Takes tensors from any library, through DLPack."""

import functools
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, TypeAlias, TypeVar

from . import _native

NamedTensors: TypeAlias = Mapping[str, Any] | Iterable[tuple[str, Any]]

T = TypeVar("T")

_HOST = (1, 0)


def import_tensors(weights: NamedTensors, *, stable: bool = False) -> list[_native.Tensor]:
    """`stable` promises that an iterator leaves each item's memory alone once it has moved on."""
    convert = functools.partial(on_host, stage=not stable and may_reuse_memory(weights))
    return [tensor for _, tensor in convert_each(weights, convert)]


def may_reuse_memory(weights: NamedTensors) -> bool:
    return not isinstance(weights, Collection)


def convert_each(
    weights: NamedTensors, convert: Callable[[str, Any], T]
) -> Iterator[tuple[str, T]]:
    """Gives `convert` each name and its tensor, and names the tensor in what it raises."""
    if isinstance(weights, str | bytes) or not isinstance(weights, Iterable):
        kind = type(weights).__name__
        raise TypeError(f"weights must be a model, a mapping or (name, tensor) pairs, not {kind}")
    for index, pair in enumerate(weights.items() if isinstance(weights, Mapping) else weights):
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
            raise TypeError(f"item {index} of the weights is not a (name, tensor) pair")
        name, tensor = pair
        try:
            yield name, convert(name, tensor)
        except TypeError as error:
            raise TypeError(f"tensor {name!r}: {error}") from error
        except (BufferError, ValueError) as error:
            raise ValueError(f"tensor {name!r}: {error}") from error


def is_torch(tensor: Any) -> bool:
    return isinstance(tensor, getattr(sys.modules.get("torch"), "Tensor", ()))


def gathered(tensor: Any) -> Any:
    """A DLPack tensor. One of torch's is then whole, and detached."""
    if not hasattr(tensor, "__dlpack__"):
        raise TypeError(f"a {type(tensor).__name__} does not support DLPack")
    if not is_torch(tensor):
        return tensor
    if tensor.is_meta:
        raise ValueError("it is on the meta device, and has no values")
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach()


def exportable(tensor: Any) -> Any:
    """As `gathered`, and one of torch's is then on the host."""
    tensor = gathered(tensor)
    # From a GPU, this copies on the current stream and waits for the copy.
    return tensor.cpu() if is_torch(tensor) else tensor


def capsule_of(tensor: Any, **options: Any) -> object:
    try:
        return tensor.__dlpack__(max_version=(1, 0), **options)
    except TypeError:
        # A producer from before DLPack 1.0.
        return tensor.__dlpack__(**options)


def on_host(name: str, tensor: Any, stage: bool) -> _native.Tensor:
    """`stage` asks for a copy."""
    # What comes from a GPU is a copy already.
    tensor, stage = exportable(tensor), stage and not getattr(tensor, "is_cuda", False)
    if tensor.__dlpack_device__()[0] != _HOST[0]:
        capsule = tensor.__dlpack__(max_version=(1, 0), dl_device=_HOST, copy=True)
        return _native.Tensor(name, capsule, False)
    return _native.Tensor(name, capsule_of(tensor), stage)


def on_this_stream(function: Callable[..., None]) -> Callable[..., None]:
    """For another thread to call. Each thread has its own current GPU and stream in torch."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return function
    stream = torch.cuda.current_stream()

    def call(*args: Any, **kwargs: Any) -> None:
        with torch.cuda.device(stream.device), torch.cuda.stream(stream):
            function(*args, **kwargs)

    return call
