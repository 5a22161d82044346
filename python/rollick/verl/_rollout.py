"""The side of a server actor that lives in verl's worker, where the weights are."""

import asyncio
import functools
import os
from typing import Any

import ray
import torch
from verl.workers.rollout.base import BaseRollout
from verl.workers.rollout.utils import ensure_async_iterator

from . import _buckets, _settings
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
        # A worker that died may have left some.
        await self._server.drop_staged_weights.remote()
        try:
            await self._send(weights)
        except BaseException:
            await self._server.drop_staged_weights.remote()
            raise
        await self._server.apply_staged_weights.remote(
            global_steps, peft_config if base_sync_done else None
        )

    async def _send(self, weights: Any) -> None:
        """Fills the next bucket while the server reads one."""
        mib = min(self.config.checkpoint_engine.update_weights_bucket_megabytes, _MAX_BUCKET_MIB)
        dtype = getattr(torch, self.config.dtype)
        sent: list[Any] = []
        try:
            async for bucket in _buckets.pack(ensure_async_iterator(weights), dtype, mib << 20):
                await asyncio.gather(*sent)
                sent = [self._server.stage_weights.remote(bucket)]
        finally:
            await asyncio.gather(*sent)
