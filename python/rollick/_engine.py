"""The engine."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import json
import operator
import os
import tempfile
import weakref
from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence
from typing import Any, Literal, NoReturn, SupportsIndex, TypeAlias, TypeVar

from . import _adapters, _gpu_update, _live_model, _log, _native
from ._gap import Gap
from ._handle import EngineHandle, RequestHandle
from ._outputs import EngineInfo, RequestOutput, Stats, request_output
from ._params import SamplingParams, params_as_json, warn_of_equal_samples
from ._prompts import Prompt, encode_prompts, is_chat, listed
from ._scoring import Scorer
from ._tensors import NamedTensors, import_tensors, on_this_stream
from ._waiting import wait, wait_async

PauseMode: TypeAlias = Literal["abort", "wait", "keep"]
E = TypeVar("E", bound="Engine")


class Engine(Scorer):
    """A model that is ready to sample. Threads may share it, and their calls are batched together.

    `model` is a folder, or an `owner/name` on the Hugging Face Hub. docs/models.md and
    docs/cuda.md describe the settings. `weights`, as `update_weights` takes them, stand in for a
    folder's weight files.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        revision: str | None = None,
        device: str = "auto",
        precision: Literal["exact", "fast"] | None = None,
        speculation: Literal["auto", "lookup", "off"] = "auto",
        threads: int | None = None,
        max_num_seqs: int | None = None,
        max_num_batched_tokens: int | None = None,
        max_model_len: int | None = None,
        kv_cache_tokens: int | None = None,
        gpu_memory_utilization: float | None = None,
        decode_steps: int | None = None,
        no_graphs: bool = False,
        enable_return_routed_experts: bool = False,
        enable_lora: bool = False,
        max_lora_rank: int | None = None,
        max_loras: int | None = None,
        idle_cache_tokens: int | None = None,
        weight_version: str | int | None = None,
        weights: NamedTensors | Any = None,
    ) -> None:
        settings = {
            "revision": revision,
            # A torch.device prints as its name.
            "device": str(device),
            "precision": precision,
            "speculation": speculation,
            "threads": threads,
            "max_num_seqs": max_num_seqs,
            "max_num_batched_tokens": max_num_batched_tokens,
            "max_model_len": max_model_len,
            "kv_cache_tokens": kv_cache_tokens,
            "gpu_memory_utilization": gpu_memory_utilization,
            "decode_steps": decode_steps,
            "no_graphs": no_graphs,
            "enable_return_routed_experts": enable_return_routed_experts,
            "enable_lora": enable_lora,
            "max_lora_rank": max_lora_rank,
            "max_loras": max_loras,
            "idle_cache_tokens": idle_cache_tokens,
            "weight_version": label_of(weight_version),
        }
        tensors = None if weights is None else _tensors_of(weights)
        with _log.flushing():
            self._native = _native.Engine(os.fspath(model), settings, tensors)
        self._name = os.fspath(model)
        # This runs at exit too, so the engine's threads end before the interpreter does.
        self._close = weakref.finalize(self, self._native.close)

    @classmethod
    def from_transformers(cls: type[E], model: Any, tokenizer: Any = None, **settings: Any) -> E:
        """Starts from a copy of `named_weights(model)`, with no weight file in between.

        LoRA is merged, unless the model comes as `base_of(model)`. Without a tokenizer, prompts
        must be token ids and completions have no text.
        """
        with tempfile.TemporaryDirectory(prefix="rollick-") as folder:
            _live_model.save_configs(model, tokenizer, folder)
            engine = cls(folder, weights=model, **settings)
        engine._name = _live_model.name_of(model)
        return engine

    def close(self) -> None:
        """Frees the engine. Calls that are waiting, and later ones, raise `EngineError`."""
        with _log.flushing():
            self._close()

    def __enter__(self) -> Engine:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("an Engine cannot be pickled or copied; start one in each process")

    @property
    def info(self) -> EngineInfo:
        return EngineInfo(model=self._name, **self._native.info())

    @property
    def stats(self) -> Stats:
        return Stats(**self._native.stats())

    @property
    def weight_version(self) -> str:
        """Unless it was given, "default" at the start, and the fingerprint after an update."""
        return str(self._native.status()["weight_version"])

    @property
    def fingerprint(self) -> str:
        """Identifies the current weights, and the parts of the config that change the logits."""
        return str(self._native.status()["fingerprint"])

    @property
    def is_paused(self) -> bool:
        return bool(self._native.status()["paused"])

    @property
    def is_sleeping(self) -> bool:
        return bool(self._native.status()["sleeping"])

    @property
    def adapters(self) -> dict[str, str]:
        """The digest of each loaded adapter, by its name."""
        return self._native.adapters()

    def encode(
        self,
        prompts: Iterable[Prompt],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
    ) -> list[list[int]]:
        """The token ids that `generate` would run for each prompt."""
        chat = tools, chat_template_kwargs, continue_final_message
        encoded = encode_prompts(self._native, prompts, *chat)
        return [list(token_ids) for token_ids in encoded]

    def generate(
        self,
        prompts: Iterable[Prompt],
        params: SamplingParams | Iterable[SamplingParams] | None = None,
        *,
        priority: int = 0,
        cache_salt: str | None = None,
        adapter: str | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
        **overrides: Any,
    ) -> list[RequestOutput]:
        """Samples each prompt, and returns the groups in the prompts' order.

        A prompt is token ids, a string that is taken as it is, or chat messages. `params` serves
        all prompts or has one item for each, and `overrides` replace its fields. `adapter`
        names a loaded one. Nothing runs unless every prompt is valid.
        """
        chat = tools, chat_template_kwargs, continue_final_message
        encoded, labels = encode_prompts(self._native, prompts, *chat), self._labels()
        each = params_as_json(params, overrides, len(encoded))
        # A traceback can keep the batch alive, so dropping it would not be enough.
        with contextlib.closing(self._start(encoded, each, priority, cache_salt, adapter)) as batch:
            outputs = [request_output(wait(batch, batch.take), labels) for _ in encoded]
        return sorted(outputs, key=lambda output: output.index)

    async def generate_async(
        self,
        prompts: Iterable[Prompt],
        params: SamplingParams | Iterable[SamplingParams] | None = None,
        *,
        priority: int = 0,
        cache_salt: str | None = None,
        adapter: str | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
        **overrides: Any,
    ) -> AsyncGenerator[RequestOutput, None]:
        """As `generate`, but yields each group as it finishes.

        The work starts with the iteration. Cancelling, closing or dropping the iterator aborts
        what is left.
        """
        given, chat = listed(prompts), (tools, chat_template_kwargs, continue_final_message)
        # Token ids need no work, and reach the engine before the loop runs anything else.
        if any(isinstance(prompt, str) or is_chat(prompt) for prompt in given):
            encoded = await asyncio.to_thread(encode_prompts, self._native, given, *chat)
        else:
            encoded = encode_prompts(self._native, given, *chat)
        each, labels = params_as_json(params, overrides, len(encoded)), self._labels()
        start = functools.partial(self._start, encoded, each, priority, cache_salt, adapter)
        compiles = any(map(_native.is_guided, set(each)))
        started = await asyncio.to_thread(start) if compiles else start()
        with contextlib.closing(started) as batch:
            for _ in encoded:
                yield request_output(await wait_async(batch, batch.take), labels)

    def submit(
        self,
        prompt: Prompt,
        params: SamplingParams | None = None,
        *,
        priority: int = 0,
        cache_salt: str | None = None,
        adapter: str | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
        **overrides: Any,
    ) -> RequestHandle:
        """Starts one prompt, and returns at once. The arguments are those of `generate`."""
        chat = tools, chat_template_kwargs, continue_final_message
        encoded = encode_prompts(self._native, [prompt], *chat)
        return self._submit(encoded[0], params, overrides, priority, cache_salt, adapter)

    def compare(
        self,
        model: Any,
        outputs: Iterable[RequestOutput],
        *,
        temperature: float | None = None,
        tolerance: float = 1e-4,
    ) -> Gap:
        """How far `model`'s logprobs are from those in `outputs`, and why. See docs/gap.md.

        The trainer is taken to divide its logits by `temperature`, by default the samples' own.
        A mean gap up to `tolerance` has no cause. Neither the model nor the engine changes.
        """
        # It needs torch, which the package does not.
        from ._compare import compare

        return compare(self, model, outputs, temperature, tolerance)

    def update_weights(
        self, weights: NamedTensors | Any, *, version: str | int | None = None
    ) -> None:
        """Replaces some or all of the weights, or on an error none, and drops cached prefixes.

        `weights` is a torch model, or a mapping or iterable of names and DLPack tensors. Unless the
        engine is paused, running requests first finish on the old weights. The tensors must not
        change during the call, except that an iterator may reuse its buffer for the next item.
        Tensors on the engine's own GPU are read there.
        """
        version = label_of(version)
        with _log.flushing():
            if intake := self._native.intake():
                return _gpu_update.update(self._native, intake, weights, version)
            # A model that lacks a tensor is another model, not a partial update.
            self._native.update_weights(
                _tensors_of(weights), version, _live_model.is_model(weights)
            )

    async def update_weights_async(
        self, weights: NamedTensors | Any, *, version: str | int | None = None
    ) -> None:
        """As `update_weights`, while the event loop runs on. Cancelling does not stop it."""
        await asyncio.to_thread(on_this_stream(self.update_weights), weights, version=version)

    def load_adapter(
        self, name: str, source: str | os.PathLike[str] | NamedTensors | Any, config: Any = None
    ) -> str:
        """Loads a LoRA adapter, in place of any of that name, and returns its digest.

        `source` is a live PEFT model, a folder that PEFT saved, or tensors under PEFT's names.
        Tensors need `config`: a `LoraConfig`, or the contents of adapter_config.json. The engine's
        weights should be `base_of` the model. Requests in progress keep the adapter that they
        started with.
        """
        with _log.flushing():
            if (folder := _adapters.folder_of(source, config)) is not None:
                return self._native.load_adapter_folder(name, folder)
            tensors, config_json = _adapters.tensors_of(source, config)
            return self._native.load_adapter_tensors(name, config_json, import_tensors(tensors))

    def unload_adapter(self, name: str) -> None:
        """Frees the name. Requests in progress finish with the adapter."""
        self._native.unload_adapter(name)

    def pause(self, mode: PauseMode = "abort", clear_cache: bool = True) -> None:
        """Stops sampling until `resume`. Running requests are aborted, waited for, or kept.

        With `clear_cache=False`, kept requests go on from their old KV after an update.
        """
        with _log.flushing():
            self._native.pause(mode, clear_cache)

    def resume(self) -> None:
        with _log.flushing():
            self._native.resume()

    def sleep(self, level: Literal[1, 2] = 1, mode: PauseMode = "wait") -> None:
        """Frees the KV cache until `wake_up`. `mode` is as for `pause`.

        Level 1 also moves the weights off the GPU. Level 2 drops them, and the engine then needs a
        full update.
        """
        with _log.flushing():
            self._native.sleep(level, mode)

    def wake_up(self) -> None:
        with _log.flushing():
            self._native.wake_up()

    def reset_prefix_cache(self) -> None:
        """Later requests find nothing that was cached before this call."""
        self._native.reset_prefix_cache()

    def _adapter_for(self, named: str | None) -> str | None:
        """TRL's engine has one for the calls that name none."""
        return named

    def _labels(self) -> dict[str, str]:
        """Other names for weight versions, in the results of a call that starts now."""
        return {}

    def _submit(
        self,
        prompt: Sequence[int],
        params: SamplingParams | None,
        overrides: Mapping[str, Any],
        priority: int,
        cache_salt: str | None,
        adapter: str | None,
        index: int = 0,
    ) -> RequestHandle:
        """`index` is the prompt's number in errors."""
        each, labels = params_as_json(params, overrides, 1), self._labels()
        batch = self._start([prompt], each, priority, cache_salt, adapter, True, index)
        return EngineHandle(self, batch, json.loads(each[0])["n"], labels)

    def _start(
        self,
        prompts: list[Sequence[int]],
        params: list[str],
        priority: int,
        cache_salt: str | None,
        adapter: str | None,
        by_sample: bool = False,
        first: int = 0,
    ) -> _native.Batch:
        requests, adapter = list(zip(prompts, params, strict=True)), self._adapter_for(adapter)
        with _log.flushing():
            batch = self._native.submit(
                requests, first, priority, cache_salt, adapter, by_sample, self._name
            )
        warn_of_equal_samples(requests)
        return batch


def label_of(version: str | int | None) -> str | None:
    """Trainers label weights by their step."""
    return str(operator.index(version)) if isinstance(version, SupportsIndex) else version


def _tensors_of(weights: NamedTensors | Any) -> list[_native.Tensor]:
    if _live_model.is_model(weights):
        return import_tensors(_live_model.iter_weights(weights), stable=True)
    return import_tensors(weights)
