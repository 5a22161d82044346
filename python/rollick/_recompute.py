"""Runs a trainer's model over samples, as it is or with its arithmetic or its routing changed."""

import contextlib
import functools
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from ._live_model import Base, is_model, unwrap
from ._origin import Origin
from ._outputs import Completion

HALVES = (torch.bfloat16, torch.float16)
# Rows of logits that are widened at a time.
_ROWS = 256

Routes = dict[int, Any]
"""By layer, the experts of each input token."""


@dataclass(frozen=True)
class Sample:
    prompt: list[int]
    completion: Completion
    origin: Origin

    @property
    def ids(self) -> list[int]:
        return self.prompt + self.completion.token_ids

    @property
    def params(self) -> dict[str, Any]:
        return dict(json.loads(self.origin.params_json))


@dataclass(frozen=True)
class Pass:
    """One forward pass. Each kind of logprob has a value for every sampled token, end to end."""

    trainer: Any
    """What a trainer computes."""
    in_mode: Any
    """At the temperature of the samples' logprobs mode."""
    truncated: Any
    """The same, and in `processed` mode over only the tokens that truncation keeps."""
    raw: Any
    routes: list[Routes]


class Float32(TorchFunctionMode):  # type: ignore[misc]
    """Widens the inputs of each operation, so a model computes in f32 with no copy of it."""

    def __init__(self, device: str, unrounded: dict[int, Any]) -> None:
        """`unrounded` has what stands in for some tensors, by their `id`."""
        super().__init__()
        self._device, self._unrounded = device, unrounded

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        # A parametrization, as PEFT puts on fused experts, checks that it keeps a weight's type.
        if func == torch.Tensor.dtype.__get__:
            return _widened(func(*args))
        args = [self._unrounded.get(id(one), one) for one in args]
        name = getattr(func, "__name__", "")
        # These compute nothing, or must reach the tensor itself.
        in_place = name.endswith("_") and not name.endswith("__")
        if in_place or name in ("__get__", "__set__", "__getitem__", "__setitem__", "detach"):
            return func(*args, **kwargs or {})
        args, kwargs = tree_map(_widened, (args, kwargs or {}))
        with torch.autocast(self._device, enabled=False):
            return func(*args, **kwargs)


def _widened(value: Any) -> Any:
    if isinstance(value, torch.Tensor) and value.dtype in HALVES:
        return value.float()
    return torch.float32 if isinstance(value, torch.dtype) and value in HALVES else value


def _unrounded_buffers(model: Any) -> Iterator[tuple[int, Any]]:
    """`model.to(torch.bfloat16)` also rounds what the engine derives from the config."""
    for module in model.modules():
        exact = {}
        if type(module).__name__.endswith("RotaryEmbedding") and hasattr(module, "config"):
            exact = dict(type(module)(module.config).named_buffers())
        elif hasattr(module, "scalar_embed_scale"):
            exact = {"embed_scale": torch.tensor(module.scalar_embed_scale)}
        for name, own in module.named_buffers(recurse=False):
            if name in exact:
                value = exact[name].to(own.device)
                if any(torch.equal(value.to(half).float(), own.float()) for half in HALVES):
                    yield id(own), value


def _to_call(model: Any) -> Any:
    """DDP's forward pass would wait for other ranks. PEFT's may carry the trainer's autocast."""
    own = vars(model) | vars(model).get("_modules", {})
    inner = own.get("module", own.get("_orig_mod"))
    return model if inner is None else _to_call(inner)


class Trainer:
    """`temperature` divides its logits; None is each sample's own."""

    def __init__(self, model: Any, temperature: float | None) -> None:
        if isinstance(model, Base):
            raise TypeError("give the model itself; for its base, call within disable_adapter()")
        if not is_model(model) or not hasattr(unwrap(model), "get_input_embeddings"):
            raise TypeError(f"expected a transformers model, not {type(model).__name__}")
        model = _to_call(model)
        for name, weight in model.named_parameters():
            if hasattr(weight, "ds_id") or hasattr(weight, "full_tensor"):
                raise ValueError(
                    f"{name} is sharded by ZeRO-3 or FSDP, which compare does not support; give it "
                    "a whole copy of the model"
                )
        self.model, self._temperature = model, temperature
        self._device = unwrap(model).get_input_embeddings().weight.device
        self._unrounded = dict(_unrounded_buffers(model))
        self.routers = {
            int(layer[1]): module
            for name, module in model.named_modules()
            if type(module).__name__.endswith("Router")
            and (layer := re.search(r"layers\.(\d+)\.", name))
        }

    def in_f32(self) -> Float32:
        return Float32(self._device.type, self._unrounded)

    def run(
        self, samples: list[Sample], *, f32: bool = False, routes: list[Routes] | None = None
    ) -> Pass:
        """With `routes`, the routers take those experts, and weigh them by their own logits."""
        logprobs, chosen = [], []
        with self._evaluating(), torch.no_grad(), torch.compiler.set_stance("force_eager"):
            for at, sample in enumerate(samples):
                ids = torch.tensor([sample.ids[:-1]], device=self._device)
                count = len(sample.completion.token_ids)
                with (
                    self._routing(routes[at] if routes else {}) as taken,
                    self.in_f32() if f32 else contextlib.nullcontext(),
                ):
                    output = self.model(input_ids=ids, use_cache=False, logits_to_keep=count)
                if not hasattr(output, "logits"):
                    raise TypeError(f"a {type(unwrap(self.model)).__name__} gives no logits")
                logprobs.append(self._logprobs(output.logits[0, -count:], sample))
                chosen.append(taken)
        trainer, in_mode, truncated, raw = torch.cat(logprobs, 1)
        return Pass(trainer, in_mode, truncated, raw, chosen)

    @contextlib.contextmanager
    def _evaluating(self) -> Iterator[None]:
        # Not `eval` and `train`: a model's parts may be in different modes.
        training = [module for module in self.model.modules() if module.training]
        try:
            for module in training:
                module.training = False
            yield
        finally:
            for module in training:
                module.training = True

    @contextlib.contextmanager
    def _routing(self, forced: Routes) -> Iterator[Routes]:
        taken: Routes = {}

        def route(layer: int, router: Any, _: Any, output: Any) -> Any:
            logits, weights, experts = output
            if (given := forced.get(layer)) is not None:
                wanted = given.to(experts)
                shares = logits.float().softmax(-1).gather(-1, wanted)
                if getattr(router, "norm_topk_prob", True):
                    shares /= shares.sum(-1, keepdim=True)
                # Another order of the same experts would only round differently.
                flipped = _differ(experts, wanted)[:, None]
                weights = torch.where(flipped, shares.to(weights.dtype), weights)
                experts = torch.where(flipped, wanted, experts)
            taken[layer] = experts.to("cpu", torch.int16)
            return logits, weights, experts

        with contextlib.ExitStack() as hooks:
            for layer, router in self.routers.items():
                hooks.enter_context(router.register_forward_hook(functools.partial(route, layer)))
            yield taken

    def _logprobs(self, logits: Any, sample: Sample) -> Any:
        """The four kinds of `Pass`, by token."""
        params, masks = sample.params, sample.completion.sampling_mask
        mode = params["logprobs_mode"].removesuffix("_logprobs")
        sampling = params["temperature"] if params["temperature"] > 0 else 1.0
        temperatures = self._temperature or sampling, 1.0 if mode == "raw" else sampling
        ids, parts = torch.tensor(sample.completion.token_ids, device=logits.device), []
        for start in range(0, len(ids), _ROWS):
            rows = slice(start, start + _ROWS)
            raw, picked = logits[rows].float(), ids[rows, None]
            trainer, in_mode = (raw / temperature for temperature in temperatures)
            truncated = in_mode
            if mode == "processed" and params["temperature"] > 0:
                kept = _listed(masks[rows], raw) if masks else _kept(in_mode, params)
                # Rounding may have put the sampled token just outside.
                truncated = in_mode.masked_fill(~kept.scatter(-1, picked, True), -torch.inf)
            kinds = trainer, in_mode, truncated, raw
            parts.append(torch.cat([one.log_softmax(-1).gather(-1, picked) for one in kinds], 1))
        return torch.cat(parts).T.cpu().double()


def _kept(logits: Any, params: dict[str, Any]) -> Any:
    if params["top_k"]:
        logits = TopKLogitsWarper(params["top_k"])(None, logits)
    if params["top_p"] < 1:
        logits = TopPLogitsWarper(params["top_p"])(None, logits)
    if params["min_p"]:
        logits = MinPLogitsWarper(params["min_p"])(None, logits)
    return logits > -torch.inf


def _listed(masks: list[list[int]], logits: Any) -> Any:
    kept = torch.zeros_like(logits, dtype=torch.bool)
    for row, ids in zip(kept, masks, strict=True):
        row[ids] = True
    return kept


def _differ(one: Any, other: Any) -> Any:
    return (one.sort().values != other.sort().values).any(-1)


def count_flips(own: list[Routes], given: list[Routes]) -> tuple[int, int]:
    """In how many choices of a router the two took other experts, and of how many."""
    flips = [
        _differ(mine[layer], experts)
        for mine, theirs in zip(own, given, strict=True)
        for layer, experts in theirs.items()
    ]
    return sum(int(one.sum()) for one in flips), sum(map(len, flips))
