"""Sampling parameters."""

import dataclasses
import functools
import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

from ._log import logger

# Those of vLLM, verl and rollout files.
_OTHER_WAYS_TO_SAY_OFF: list[tuple[str, int | None, Callable[[], object]]] = [
    ("top_k", -1, int),
    ("thinking_token_budget", -1, lambda: None),
    ("logit_bias", None, dict),
    ("bad_words", None, tuple),
    ("logprob_token_ids", None, tuple),
]


@dataclasses.dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to sample. The defaults draw from the model's unmodified distribution.

    docs/sampling.md gives each field's meaning and range. The engine checks them, since some
    ranges depend on the model.
    """

    n: int = 1
    seed: int | None = None
    max_tokens: int | None = None
    min_tokens: int = 0
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    logit_bias: Mapping[int, float] = dataclasses.field(default_factory=dict, hash=False)
    allowed_token_ids: Sequence[int] | None = None
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    logprobs_mode: Literal["raw", "processed", "scaled"] = "raw"
    return_sampling_mask: bool = False
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    routed_experts_prompt_start: int = 0
    structured_outputs: Mapping[str, Any] | None = dataclasses.field(default=None, hash=False)
    bad_words: Sequence[str] = ()
    thinking_token_budget: int | None = None
    return_entropy: bool = False
    logprob_token_ids: Sequence[int] = ()
    prompt_logprob_start: int = 0
    prompt_logprob_temperature: float = 1.0
    prompt_logprob_token_ids: Sequence[Sequence[int]] | None = None

    def __post_init__(self) -> None:
        # Plain copies, so that equal settings compare equal and the caller's lists may change.
        for name, value in vars(self).items():
            is_lone = name in ("stop", "bad_words") and isinstance(value, str)
            object.__setattr__(self, name, (value,) if is_lone else _plain(name, value))
        for name, spelling, off in _OTHER_WAYS_TO_SAY_OFF:
            if getattr(self, name) == spelling:
                object.__setattr__(self, name, off())


def _plain(name: str, value: Any) -> Any:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"{name} must be finite, got {value}")
    if value is None or isinstance(value, str | int | float):
        return value
    if name == "structured_outputs" and hasattr(value, "model_json_schema"):
        # A pydantic model stands for its schema.
        value = value.model_json_schema()
    if isinstance(value, Mapping):
        return {_plain(name, key): _plain(name, item) for key, item in value.items()}
    if isinstance(value, Iterable):
        return tuple(_plain(name, item) for item in value)
    raise TypeError(f"{name} cannot hold a {type(value).__name__}")


def params_as_json(
    params: SamplingParams | Iterable[SamplingParams] | None,
    overrides: Mapping[str, Any],
    count: int,
) -> list[str]:
    """The parameters of each of `count` prompts, as the native module takes them."""

    def encode(one: object) -> str:
        if not isinstance(one, SamplingParams):
            raise TypeError(f"params must be SamplingParams, not {type(one).__name__}")
        return json.dumps(vars(dataclasses.replace(one, **overrides) if overrides else one))

    if isinstance(params, Mapping) or not isinstance(params, Iterable):
        return [encode(SamplingParams() if params is None else params)] * count
    encoded = [encode(one) for one in params]
    if len(encoded) != count:
        raise ValueError(f"there are {len(encoded)} params for {count} prompts")
    return encoded


def warn_of_equal_samples(requests: Sequence[tuple[Sequence[int], str]]) -> None:
    """Trainers repeat a prompt to get a group, and one seed would leave it with no variance."""

    @functools.cache
    def is_seeded_draw(params: str) -> bool:
        fields = json.loads(params)
        draws = fields["temperature"] and fields["top_k"] != 1 and fields["max_tokens"] != 0
        return fields["seed"] is not None and bool(draws)

    firsts: dict[tuple[tuple[int, ...], str], int] = {}
    for index, (prompt, params) in enumerate(requests):
        first = (
            firsts.setdefault((tuple(prompt), params), index) if is_seeded_draw(params) else index
        )
        if first != index:
            logger.warning(
                "prompts %d and %d are the same and have one seed, so their samples will be equal; "
                "for a group, give the prompt once with n",
                first,
                index,
            )
            return
