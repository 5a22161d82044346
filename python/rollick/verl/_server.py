"""The Ray actor around one engine, with the methods that verl calls on a rollout server."""

import asyncio
import contextlib
import dataclasses
import uuid
from collections.abc import Collection, Mapping
from typing import Any, Literal

from verl.utils.config import omega_conf_to_dataclass
from verl.utils.tokenizer import normalize_token_ids
from verl.workers.config import HFModelConfig
from verl.workers.rollout.replica import RolloutMode

from .. import _log
from .._tensors import import_tensors
from . import _buckets, _replies
from ._checkpoint import kept_in_f32, load_engine
from ._gate import Gate
from ._sampling import Seeds, sampling_params, unsampled_ids

_WEIGHTS, _KV_CACHE = "weights", "kv_cache"
_TAGS = frozenset({_WEIGHTS, _KV_CACHE})
_ADAPTER = "policy"


class RollickServer:
    """Calls that wait for the engine run on threads, so that requests go on meanwhile."""

    def __init__(self, config: Any, mode: Any) -> None:
        self._config = config
        self._mode = mode
        self._may_sleep = config.free_cache_engine and config.enable_sleep_mode
        self._gate = Gate()
        self._seeds = Seeds(config.seed, count_repeats=config.full_determinism)
        self._global_steps: int | None = None
        self._released: frozenset[str] = frozenset()
        self._adapter: str | None = None
        self._staged: dict[str, Any] = {}
        # Two locks, so that an abort can end the requests that a sleep or an update waits for.
        self._memory_lock = asyncio.Lock()
        self._pause_lock = asyncio.Lock()

    async def start(self, model_config: Any, settings: dict[str, Any]) -> None:
        model_config = omega_conf_to_dataclass(model_config, dataclass_type=HFModelConfig)
        self._engine = load_engine(model_config, settings)
        self._kept_in_f32 = kept_in_f32(model_config.local_path, self._config.dtype)
        self._unsampled = unsampled_ids(model_config, self._engine.info.vocab_size)
        # Only a hybrid replica is sent all its weights before it wakes, and not under an adapter.
        is_refilled = self._mode == RolloutMode.HYBRID and not settings.get("enable_lora")
        self._sleep_level: Literal[1, 2] = 2 if is_refilled else 1

    async def status(self) -> dict[str, Any]:
        return {
            "global_steps": self._global_steps,
            "fingerprint": self._engine.fingerprint,
            "is_sleeping": self._engine.is_sleeping,
            "info": self._engine.info,
            "stats": self._engine.stats,
        }

    async def generate(
        self,
        request_id: str,
        prompt_ids: Any,
        sampling_params: Mapping[str, Any],
        image_data: Any = None,
        video_data: Any = None,
        audio_data: Any = None,
        mm_processor_kwargs: Any = None,
        priority: int = 0,
    ) -> Any:
        media = (image_data, video_data, audio_data)
        if mm_processor_kwargs or any(items is not None and len(items) for items in media):
            raise ValueError(
                "Rollick takes only text: no images, video, audio or mm_processor_kwargs"
            )
        prompt = normalize_token_ids(prompt_ids)
        return await self._sample(request_id, prompt, sampling_params, priority)

    async def abort_all_requests(self, reject_request: bool = False) -> None:
        """Ends requests with their tokens so far. Later ones wait, or with the flag end empty."""
        async with self._pause_lock:
            self._gate.close("aborted", turn_away=reject_request)
            await asyncio.to_thread(self._engine.pause, "abort")

    async def resume_generation(self) -> None:
        async with self._pause_lock:
            await asyncio.to_thread(self._engine.resume)
            self._gate.open("aborted")

    async def sleep(self) -> None:
        if self._mode != RolloutMode.STANDALONE:
            await self._release(_TAGS, self._sleep_level)

    async def wake_up(self, tags: Collection[str] | None = None) -> None:
        if unknown := sorted(set(tags or ()) - _TAGS):
            raise ValueError(f"the tags are {sorted(_TAGS)}, not {unknown}")
        await self._restore(frozenset(tags or _TAGS))

    async def release_kv_cache(self) -> None:
        """Starts a sync through a checkpoint engine. Its end wakes even a replica that slept."""
        if self._mode != RolloutMode.COLOCATED:
            await self._release(frozenset({_KV_CACHE}), 1)

    async def resume_kv_cache(self) -> None:
        await self._restore(frozenset({_KV_CACHE}))

    async def clear_kv_cache(self) -> None:
        self._engine.reset_prefix_cache()

    async def start_profile(self, **options: Any) -> None:
        if self._config.profiler is not None and self._config.profiler.enable:
            _log.logger.warning("Rollick has no profiler, so rollouts leave no trace")

    async def stop_profile(self) -> None:
        pass

    async def kept_in_f32(self) -> set[str]:
        return self._kept_in_f32

    async def stage_weights(self, bucket: _buckets.Bucket) -> None:
        await asyncio.to_thread(_buckets.unpack, bucket, self._staged)

    async def drop_staged_weights(self) -> None:
        self._staged = {}

    async def apply_staged_weights(
        self, global_steps: int | None, adapter_config: Any = None
    ) -> None:
        """All or nothing. With `adapter_config`, the tensors are an adapter's.

        No request spans the change, so each reports the step that made it.
        """
        tensors, self._staged = self._staged, {}
        async with self._memory_lock:
            self._gate.close("updating")
            try:
                await self._gate.emptied()
                if adapter_config is None:
                    await asyncio.to_thread(self._update, tensors, global_steps)
                else:
                    load = self._engine.load_adapter
                    await asyncio.to_thread(load, _ADAPTER, tensors, adapter_config)
                    self._adapter = _ADAPTER
                if global_steps is not None:
                    self._global_steps = global_steps
            finally:
                self._gate.open("updating")

    async def _sample(
        self, request_id: str, prompt: list[int], given: Mapping[str, Any], priority: int
    ) -> Any:
        params = sampling_params(given, self._config, len(prompt), self._unsampled)
        salt = None if self._config.enable_prefix_caching else uuid.uuid4().hex
        if not await self._gate.enter():
            return _replies.turned_away(self._global_steps)
        # Nothing yields from the gate to the engine's queue, so no abort can come in between.
        try:
            if params.seed is None:
                seed = self._seeds.draw(request_id, prompt, self._global_steps)
                params = dataclasses.replace(params, seed=seed)
            outputs = self._engine.generate_async(
                [prompt], params, priority=priority, cache_salt=salt, adapter=self._adapter
            )
            async with contextlib.aclosing(outputs):
                output = await anext(outputs)
            return _replies.reply(output, given, self._global_steps)
        finally:
            self._gate.leave()

    async def _release(self, tags: frozenset[str], level: Literal[1, 2]) -> None:
        if not self._may_sleep:
            return
        async with self._memory_lock:
            self._gate.close("asleep")
            await self._gate.emptied()
            self._released = tags
            await asyncio.to_thread(self._engine.sleep, level)

    async def _restore(self, tags: frozenset[str]) -> None:
        """The engine takes updates asleep, so it needs no GPU memory until the last tag is back."""
        async with self._memory_lock:
            self._released -= tags
            if not self._released:
                await asyncio.to_thread(self._engine.wake_up)
                self._gate.open("asleep")

    def _update(self, tensors: dict[str, Any], global_steps: int | None) -> None:
        version = None if global_steps is None else str(global_steps)
        # Under LoRA, verl names a base weight as PEFT's wrapper does.
        named = [(name.replace(".base_layer.", "."), one) for name, one in tensors.items()]
        with _log.flushing():
            # As complete: a stream that lacks a tensor must not leave a mix of two policies.
            self._engine._native.update_weights(import_tensors(named), version, True)
