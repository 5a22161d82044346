"""The side of a server actor that lives in verl's worker, where the weights are."""

import asyncio
import functools
import os
from collections.abc import Callable
from typing import Any

import ray
import torch
from verl.workers.rollout.base import BaseRollout
from verl.workers.rollout.utils import ensure_async_iterator

from . import _buckets, _settings
from ._checkpoint import common_name
from ._replica import server_name

# verl's default of 2 GiB, from each of a node's workers at once, would fill Ray's object store.
_MAX_BUCKET_MIB = 256


class RollickRollout(BaseRollout):  # type: ignore[misc]
    # A replica has one worker.
    is_leader_rank = True

    def __init__(
        self, config: Any, model_config: Any, device_mesh: Any, replica_rank: int = -1
    ) -> None:
        super().__init__(config, model_config, device_mesh)
        _settings.check(self.config, self.model_config)
        self.replica_rank = int(os.environ["RANK"]) if replica_rank < 0 else replica_rank

    @functools.cached_property
    def _server(self) -> Any:
        """verl starts it after the workers."""
        return ray.get_actor(server_name(self.replica_rank))

    async def resume(self, tags: list[str]) -> None:
        await self._server.wake_up.remote(tags)

    async def release(self) -> None:
        await self._server.sleep.remote()

    async def update_weights(
        self,
        weights: Any,
        wire_format: str = "named_tensors",
        *,
        global_steps: int | None = None,
        peft_config: Any = None,
        base_sync_done: bool = True,
    ) -> None:
        """`weights` yields names and tensors. From a checkpoint engine, it is asynchronous.

        With `peft_config`, they are a LoRA adapter's, or before `base_sync_done` its base model's.
        """
        if wire_format != "named_tensors":
            raise ValueError(
                f"Rollick takes whole tensors, not {wire_format}: choose another "
                "actor_rollout_ref.rollout.checkpoint_engine.backend"
            )
        adapter_config = peft_config if base_sync_done else None
        # Rounding an adapter would lose its small steps.
        dtype_of = await self._base_dtypes() if adapter_config is None else lambda _: None
        # A worker that died may have left some.
        await self._server.drop_staged_weights.remote()
        try:
            await self._send(weights, dtype_of)
        except BaseException:
            await self._server.drop_staged_weights.remote()
            raise
        await self._server.apply_staged_weights.remote(global_steps, adapter_config)

    async def _base_dtypes(self) -> Callable[[str], Any]:
        kept, dtype = await self._server.kept_in_f32.remote(), getattr(torch, self.config.dtype)
        return lambda name: torch.float32 if common_name(name) in kept else dtype

    async def _send(self, weights: Any, dtype_of: Callable[[str], Any]) -> None:
        """Fills the next bucket while the server reads one."""
        mib = min(self.config.checkpoint_engine.update_weights_bucket_megabytes, _MAX_BUCKET_MIB)
        sent: list[Any] = []
        try:
            async for bucket in _buckets.pack(ensure_async_iterator(weights), dtype_of, mib << 20):
                await asyncio.gather(*sent)
                sent = [self._server.stage_weights.remote(bucket)]
        finally:
            await asyncio.gather(*sent)
