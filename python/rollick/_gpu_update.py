"""Updates an engine on a GPU, and leaves there the tensors that are on the same one."""

from typing import Any

from . import _live_model, _native
from ._tensors import capsule_of, convert_each, gathered, is_torch, may_reuse_memory, on_host

# DLPack's device type.
_CUDA = 2
# Far more than the engine's check of the tensors takes.
_ENGINE_BYTES = 64 << 20


def update(
    engine: _native.Engine, intake: _native.Intake, weights: Any, version: str | None
) -> None:
    asleep, is_model = engine.status()["sleeping"], _live_model.is_model(weights)
    room = _Room(intake.gpu, _ENGINE_BYTES + (intake.weight_bytes if asleep else 0))
    addresses = _live_model.parameter_addresses(weights) if is_model else None
    stage = not is_model and may_reuse_memory(weights)

    def take(name: str, given: Any) -> _native.Tensor | _native.DeviceTensor:
        tensor, shared = gathered(given), None
        if tuple(tensor.__dlpack_device__()) == (_CUDA, intake.gpu):
            if is_torch(tensor):
                is_new = hasattr(given, "full_tensor") or (
                    addresses is not None and tensor.data_ptr() not in addresses
                )
                shared = _share_torch(name, tensor, intake, room, is_new=is_new, stage=stage)
            elif not stage:
                shared = _share(name, tensor, intake)
        return shared or on_host(name, tensor, stage)

    pairs = _live_model.iter_weights(weights, on_gpu=True) if is_model else weights
    tensors: list[_native.Tensor | _native.DeviceTensor] = []
    try:
        tensors.extend(tensor for _, tensor in convert_each(pairs, take))
        engine.update_weights(
            [tensor for tensor in tensors if isinstance(tensor, _native.Tensor)],
            version,
            is_model,
            [tensor for tensor in tensors if isinstance(tensor, _native.DeviceTensor)],
        )
    finally:
        tensors.clear()
        if asleep:
            room.give_back()


class _Room:
    """What an update's copies may take: half of the memory that is free and not `reserved`."""

    def __init__(self, gpu: int, reserved: int) -> None:
        self._gpu, self._reserved = gpu, reserved
        self._left: int | None = None
        self._used = False

    def take(self, size: int) -> bool:
        if self._left is None:
            self._left = self._measure()
        if size > self._left:
            return False
        self._left, self._used = self._left - size, self._used or size > 0
        return True

    def give_back(self) -> None:
        """Torch keeps what the copies took, where a wake could not allocate it."""
        if self._used:
            import torch

            torch.cuda.empty_cache()

    def _measure(self) -> int:
        import torch

        if torch.cuda.mem_get_info(self._gpu)[0] < self._reserved:
            torch.cuda.empty_cache()
        return max(0, torch.cuda.mem_get_info(self._gpu)[0] - self._reserved) // 2


def _share_torch(
    name: str, tensor: Any, intake: _native.Intake, room: _Room, *, is_new: bool, stage: bool
) -> _native.DeviceTensor | None:
    """`is_new` says that only the update keeps it alive. None if there is no room for it."""
    import torch

    if tensor.layout != torch.strided:
        raise ValueError(f"its layout is {tensor.layout}, and must be dense")
    copy = (stage and not is_new) or not tensor.is_contiguous()
    if not room.take(tensor.nbytes if copy or is_new else 0):
        return None
    # Torch exports only from its current device, and orders our stream after the current one there.
    with torch.cuda.device(intake.gpu):
        if copy:
            tensor = tensor.clone(memory_format=torch.contiguous_format)
        return _share(name, tensor, intake)


def _share(name: str, tensor: Any, intake: _native.Intake) -> _native.DeviceTensor | None:
    return _native.DeviceTensor.share(name, capsule_of(tensor, stream=intake.stream))
