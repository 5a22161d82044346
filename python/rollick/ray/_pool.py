"""The pool."""

from __future__ import annotations

import asyncio
import contextlib
import json
import operator
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent import futures
from pathlib import Path
from typing import Any, Literal, NoReturn

import ray
from ray import cloudpickle

from .. import _live_model
from .._engine import PauseMode, label_of
from .._handle import RequestHandle
from .._native import EngineError, random_seed
from .._outputs import EngineInfo, RequestOutput, Stats
from .._params import SamplingParams, params_as_json, warn_of_equal_samples
from .._prompts import Chat, Prompt, listed, warn_of_finished_chats
from .._scoring import Scorer
from .._tensors import NamedTensors, on_this_stream
from . import _adapters, _weights
from ._actor import Job, Refusal, Source
from ._fleet import Fleet, Loss, outcome
from ._request import Call, PoolHandle, Request
from ._turns import Turns, every, no

_pickled: Callable[[Any], bytes] = cloudpickle.dumps

# The pool restarts actors itself, and counts on each taking its calls in order.
_OWN_OPTIONS = {
    "allow_out_of_order_execution",
    "get_if_exists",
    "lifetime",
    "max_concurrency",
    "max_restarts",
    "max_task_retries",
    "name",
}


class EnginePool(Scorer):
    """`num_actors` engines that give the results of one. Threads may share it.

    `model`, `weights` and `settings` are as for `rollick.Engine`; a folder must be on every node.
    `actor_options` go to Ray. A prompt, a change or a restart is tried again `max_retries` times,
    and no wait for an actor to start lasts over `start_timeout` seconds.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        num_actors: int,
        *,
        actor_options: Mapping[str, Any] | None = None,
        max_retries: int = 3,
        start_timeout: float = 600,
        weights: NamedTensors | Any = None,
        _files: dict[str, bytes] | None = None,
        **settings: Any,
    ) -> None:
        options = dict(actor_options or {})
        if num_actors < 1 or max_retries < 0 or not start_timeout > 0:
            raise ValueError("num_actors and start_timeout must be above 0, max_retries at least 0")
        if taken := options.keys() & _OWN_OPTIONS:
            raise ValueError(f"actor_options cannot set {', '.join(sorted(taken))}")
        if not ray.is_initialized():
            raise EngineError("call ray.init() before starting a pool")
        # An engine uses what Ray reserves for it, not all that its node has.
        device = str(settings.get("device", "auto"))
        if device == "auto":
            device = "cuda" if options.get("num_gpus") else "cpu"
        threads = settings.get("threads") or max(int(options.get("num_cpus", 1)), 1)
        options = {
            "num_cpus": threads,
            "num_gpus": int(device.partition(":")[0] == "cuda"),
        } | options
        settings |= {"threads": threads, "device": device}
        name = os.fspath(model)
        if _files is None and os.path.isdir(name):
            # An actor has another working directory.
            name = os.path.abspath(name)
        source = Source(
            name, _files, None if weights is None else _weights.store(weights), settings
        )
        self._turns = Turns(Fleet(source, num_actors, options, max_retries, start_timeout))

    @classmethod
    def from_transformers(
        cls, model: Any, tokenizer: Any = None, *, num_actors: int, **settings: Any
    ) -> EnginePool:
        """As `Engine.from_transformers`. The nodes need no files: everything goes through Ray."""
        with tempfile.TemporaryDirectory(prefix="rollick-") as folder:
            _live_model.save_configs(model, tokenizer, folder)
            paths = filter(Path.is_file, Path(folder).rglob("*"))
            files = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
        return cls(_live_model.name_of(model), num_actors, weights=model, _files=files, **settings)

    def close(self) -> None:
        """Ends the actors, after another thread's `generate`. Kept calls and handles raise."""
        fleet = self._turns.close()
        if fleet and ray.is_initialized():
            fleet.close()

    def __enter__(self) -> EnginePool:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("an EnginePool cannot be pickled or copied")

    @property
    def info(self) -> EngineInfo:
        """That of one engine."""
        return self._open().status.info

    @property
    def weight_version(self) -> str:
        return self._open().status.weight_version

    @property
    def fingerprint(self) -> str:
        return self._open().status.fingerprint

    @property
    def is_paused(self) -> bool:
        return self._open().state.pause is not None

    @property
    def is_sleeping(self) -> bool:
        return self._open().state.sleep is not None

    @property
    def adapters(self) -> dict[str, str]:
        """The digest of each loaded adapter, by its name."""
        return dict(self._open().status.adapters)

    @property
    def actors(self) -> list[Any]:
        """Ray's handles, those of replacements that are still starting included."""
        return [member.actor for member in self._open().members]

    @property
    def stats(self) -> list[Stats]:
        """Those of each actor that is serving."""
        with self._turns.look() as fleet:
            calls = [member.actor.stats.remote() for member in fleet.ready()]
        return [result for result in map(outcome, calls) if isinstance(result, Stats)]

    def encode(
        self,
        prompts: Iterable[Prompt],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
    ) -> list[list[int]]:
        """As `Engine.encode`. The tokenizer is on the actors, so this waits for one of them."""
        given, chat = listed(prompts), (tools, chat_template_kwargs, continue_final_message)
        encoded = self._ask("encode", given, chat)
        warn_of_finished_chats(given, continue_final_message)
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
        """As `Engine.generate`, except that a bad prompt is found only when its turn comes."""
        chat = tools, chat_template_kwargs, continue_final_message
        call = Call(adapter, operator.index(priority), blocks=True)
        requests = _requests(prompts, params, overrides, call, cache_salt, chat)
        try:
            self._turns.start(requests)
            outputs = [request.output for request in requests]
            done, _ = futures.wait(outputs, return_when=futures.FIRST_EXCEPTION)
            return [output.result() for output in outputs if output in done]
        finally:
            self._turns.abort(requests, drop=True)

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
        """As `Engine.submit`, except that it is the handle that raises for a bad prompt."""
        chat = tools, chat_template_kwargs, continue_final_message
        call = Call(adapter, operator.index(priority), blocks=False)
        [request] = _requests([prompt], params, overrides, call, cache_salt, chat)
        handle = PoolHandle(request, self._turns.abort)
        self._turns.start([request])
        return handle

    def update_weights(
        self, weights: NamedTensors | Any, *, version: str | int | None = None
    ) -> None:
        """As `Engine.update_weights`, on every actor or on none. Replacements get it too."""
        with self._turns.change(every) as (fleet, _):
            fleet.update(_weights.store(weights), label_of(version), _live_model.is_model(weights))

    async def update_weights_async(
        self, weights: NamedTensors | Any, *, version: str | int | None = None
    ) -> None:
        """As `Engine.update_weights_async`."""
        await asyncio.to_thread(on_this_stream(self.update_weights), weights, version=version)

    def load_adapter(
        self, name: str, source: str | os.PathLike[str] | NamedTensors | Any, config: Any = None
    ) -> str:
        """As `Engine.load_adapter`, on every actor or on none. Only the caller needs the folder."""
        with self._changing_adapter(name) as fleet:
            fleet.load_adapter(name, _adapters.store(source, config))
            return fleet.status.adapters[name]

    def unload_adapter(self, name: str) -> None:
        with self._changing_adapter(name) as fleet:
            fleet.unload_adapter(name)

    def pause(self, mode: PauseMode = "abort", clear_cache: bool = True) -> None:
        """As `Engine.pause`. `mode` says what happens to the requests that came before it."""
        with self._turns.halting(mode) as (fleet, is_kept):
            if is_kept:
                raise EngineError("a kept call cannot be waited for; let it go on, or abort it")
            fleet.pause(mode, clear_cache)

    def resume(self) -> None:
        with self._turns.change(no) as (fleet, _):
            fleet.resume()

    def sleep(self, level: Literal[1, 2] = 1, mode: PauseMode = "wait") -> None:
        """As `Engine.sleep`. Level 2 also lets go of the updates in the object store."""
        if level not in (1, 2):
            raise ValueError(f"level must be 1 or 2, got {level!r}")
        with self._turns.halting(mode) as (fleet, _):
            fleet.sleep(level, mode)

    def wake_up(self) -> None:
        with self._turns.change(no) as (fleet, _):
            fleet.wake_up()

    def _open(self) -> Fleet:
        return self._turns.fleet

    @contextlib.contextmanager
    def _changing_adapter(self, name: str) -> Iterator[Fleet]:
        """A request that no actor has yet would find another adapter, or none."""
        with self._turns.change(lambda call: call.adapter == name) as (fleet, is_kept):
            if is_kept:
                raise EngineError(f"a kept call is using adapter {name!r}; use another name")
            yield fleet

    def _encode_turn(self, opening: str, turn: str, last: int) -> list[int]:
        return list(self._ask("encode_turn", opening, turn, last))

    def _ask(self, method: str, *args: Any) -> Any:
        """Calls a method that any actor can answer."""
        for _ in range(self._open().max_retries + 1):
            with self._turns.look() as fleet:
                member = fleet.ready()[0]
                call = getattr(member.actor, method).remote(*args)
            if isinstance(result := outcome(call), Refusal):
                raise result.error
            if not isinstance(result, Loss):
                return result
            with self._turns.look() as fleet:
                if member in fleet.members:
                    fleet.replace(member, result.cause)
        raise EngineError(f"an actor was lost in each try of {method}") from result.cause


def _requests(
    prompts: Iterable[Prompt],
    params: SamplingParams | Iterable[SamplingParams] | None,
    overrides: Mapping[str, Any],
    call: Call,
    cache_salt: str | None,
    chat: Chat,
) -> list[Request]:
    # An actor may have no torch to unpickle a tensor with.
    given = listed(prompts)
    each = params_as_json(params, overrides, len(given))
    pickles = [_pickled(prompt) for prompt in given]
    options = {"priority": call.priority, "cache_salt": cache_salt, "adapter": call.adapter}
    shared = _pickled((chat, options))
    warn_of_finished_chats(given, continues=chat[2])
    warn_of_equal_samples(
        [([hash(one)], fields) for one, fields in zip(pickles, each, strict=True)]
    )
    return [
        Request(call, Job(index, _seeded(fields), prompt, shared))
        for index, (prompt, fields) in enumerate(zip(pickles, each, strict=True))
    ]


def _seeded(params_json: str) -> SamplingParams:
    """The seed is drawn here, so that a prompt which runs again gives the same bits."""
    fields = json.loads(params_json)
    if not isinstance(fields["n"], int):
        raise TypeError(f"n must be an int, not {type(fields['n']).__name__}")
    if fields["seed"] is None:
        fields["seed"] = random_seed()
    return SamplingParams(**fields)
