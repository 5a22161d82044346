"""The engine."""

from __future__ import annotations

import contextlib
import os
import weakref
from collections.abc import AsyncGenerator, Iterable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

from . import _log, _native
from ._outputs import EngineInfo, RequestOutput, Score, Stats
from ._params import SamplingParams, params_as_json
from ._prompts import Prompt, TokenIds, encode_prompts
from ._waiting import next_output, next_output_async


class Engine:
    """A model that is ready to sample. Threads may share it, and their calls are batched together.

    `model` is a folder, or an `owner/name` on the Hugging Face Hub. docs/models.md and
    docs/cuda.md describe the settings.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        device: str = "auto",
        threads: int | None = None,
        max_num_seqs: int | None = None,
        max_num_batched_tokens: int | None = None,
        max_model_len: int | None = None,
        kv_cache_tokens: int | None = None,
        gpu_memory_utilization: float | None = None,
        decode_steps: int | None = None,
        no_graphs: bool = False,
        idle_cache_tokens: int | None = None,
    ) -> None:
        settings = {
            # A torch.device prints as its name.
            "device": str(device),
            "threads": threads,
            "max_num_seqs": max_num_seqs,
            "max_num_batched_tokens": max_num_batched_tokens,
            "max_model_len": max_model_len,
            "kv_cache_tokens": kv_cache_tokens,
            "gpu_memory_utilization": gpu_memory_utilization,
            "decode_steps": decode_steps,
            "no_graphs": no_graphs,
            "idle_cache_tokens": idle_cache_tokens,
        }
        with _log.flushing():
            self._native = _native.Engine(os.fspath(model), settings)
        # This runs at exit too, so the engine's threads end before the interpreter does.
        self._close = weakref.finalize(self, self._native.close)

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
        return EngineInfo(**self._native.info())

    @property
    def stats(self) -> Stats:
        return Stats(**self._native.stats())

    def encode(
        self,
        prompts: Iterable[Prompt],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[list[int]]:
        """The token ids that `generate` would run for each prompt."""
        encoded = encode_prompts(self._native, prompts, tools, chat_template_kwargs)
        return [list(token_ids) for token_ids in encoded]

    def generate(
        self,
        prompts: Iterable[Prompt],
        params: SamplingParams | Iterable[SamplingParams] | None = None,
        *,
        priority: int = 0,
        cache_salt: str | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **overrides: Any,
    ) -> list[RequestOutput]:
        """Samples each prompt, and returns the groups in the prompts' order.

        A prompt is token ids, a string that is taken as it is, or chat messages. `params` serves
        all prompts or has one item for each, and `overrides` replace its fields. Nothing runs
        unless every prompt is valid.
        """
        encoded = encode_prompts(self._native, prompts, tools, chat_template_kwargs)
        with self._running(encoded, params, overrides, priority, cache_salt) as batch:
            outputs = [next_output(batch) for _ in encoded]
        return sorted(outputs, key=lambda output: output.index)

    async def generate_async(
        self,
        prompts: Iterable[Prompt],
        params: SamplingParams | Iterable[SamplingParams] | None = None,
        *,
        priority: int = 0,
        cache_salt: str | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **overrides: Any,
    ) -> AsyncGenerator[RequestOutput, None]:
        """As `generate`, but yields each group as it finishes.

        The work starts with the iteration. Cancelling, closing or dropping the iterator aborts
        what is left.
        """
        encoded = encode_prompts(self._native, prompts, tools, chat_template_kwargs)
        with self._running(encoded, params, overrides, priority, cache_salt) as batch:
            for _ in encoded:
                yield await next_output_async(batch)

    def score(self, token_id_lists: Iterable[TokenIds], top_k: int = 0) -> list[Score]:
        """The raw logprob of each token from the second on, and the `top_k` likeliest there."""
        scores = []
        for output in self.generate(token_id_lists, max_tokens=0, prompt_logprobs=top_k):
            token_ids, logprobs = output.prompt_token_ids, output.prompt_logprobs or []
            if output.completions[0].finish_reason == "abort":
                raise _native.EngineError(f"prompt {output.index}: scoring was aborted")
            scores.append(Score(token_ids, logprobs, output.prompt_top_logprobs))
        return scores

    def reset_prefix_cache(self) -> None:
        """Later requests find nothing that was cached before this call."""
        self._native.reset_prefix_cache()

    @contextlib.contextmanager
    def _running(
        self,
        prompts: list[Sequence[int]],
        params: SamplingParams | Iterable[SamplingParams] | None,
        overrides: Mapping[str, Any],
        priority: int,
        cache_salt: str | None,
    ) -> Iterator[_native.Batch]:
        requests = zip(prompts, params_as_json(params, overrides, len(prompts)), strict=True)
        with _log.flushing():
            batch = self._native.submit(list(requests), priority, cache_salt)
        # A traceback can keep the batch alive, so dropping it would not be enough.
        with contextlib.closing(batch):
            yield batch
