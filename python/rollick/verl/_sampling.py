"""Turns the sampling parameters of verl's requests into Rollick's."""

import hashlib
from array import array
from collections import Counter
from collections.abc import Mapping
from typing import Any

from verl.workers.rollout.utils import get_vision_placeholder_token_ids

from .._params import SamplingParams
from ._settings import LOGPROBS_MODES

_FROM_CONFIG = ("temperature", "top_k", "top_p", "repetition_penalty", "ignore_eos")
_ACCEPTED = {
    *_FROM_CONFIG,
    *("min_p", "presence_penalty", "frequency_penalty", "logit_bias", "allowed_token_ids"),
    *("max_tokens", "max_new_tokens", "min_tokens", "stop", "stop_token_ids"),
    *("logprobs", "prompt_logprobs", "seed", "n", "detokenize"),
    *("structured_outputs", "bad_words"),
}
# A bias must be finite. This one leaves no mass.
_NEVER = -1e9


def unsampled_ids(model_config: Any, vocab_size: int) -> list[int]:
    """Ids that verl cannot take back: the vocabulary's padding, and image and video marks."""
    tokenizer = model_config.tokenizer
    padding = range(vocab_size if tokenizer is None else len(tokenizer), vocab_size)
    return [*padding, *get_vision_placeholder_token_ids(model_config.processor)]


def sampling_params(
    given: Mapping[str, Any], config: Any, prompt_length: int, unsampled: list[int]
) -> SamplingParams:
    if unknown := sorted(given.keys() - _ACCEPTED):
        raise ValueError(f"Rollick has no sampling parameter {', '.join(unknown)}")
    fields = {name: config.get(name) for name in _FROM_CONFIG}
    fields |= {name: value for name, value in given.items() if value is not None}
    if fields.get("n", 1) != 1:
        raise ValueError("n must be 1, since verl's reply holds one sample; set rollout.n instead")
    if fields.pop("logprobs", False) not in (False, True):
        raise ValueError("logprobs must be a boolean, since verl's reply holds no top logprobs")
    if {"max_tokens", "max_new_tokens"} <= fields.keys():
        raise ValueError("give max_tokens or max_new_tokens, not both")
    # The reply has no text either way.
    fields.pop("detokenize", None)
    # In a later turn, the earlier ones have used some of the response's room.
    room = config.response_length - max(prompt_length - config.prompt_length, 0)
    # The agent loops expect a token even when no room is left.
    fields["max_tokens"] = max(fields.pop("max_new_tokens", fields.get("max_tokens", room)), 1)
    fields["logit_bias"] = {**fields.get("logit_bias", {}), **dict.fromkeys(unsampled, _NEVER)}
    return SamplingParams(logprobs_mode=LOGPROBS_MODES[config.logprobs_mode], **fields)


class Seeds:
    """Seeds that follow from `rollout.seed` and the request's id, and differ within a group.

    The ids are random, unless `full_determinism` is set. Then a whole group may share one, so
    repeats are counted.
    """

    def __init__(self, run_seed: int, count_repeats: bool) -> None:
        self._run_seed = run_seed
        self._count_repeats = count_repeats
        self._step: int | None = None
        self._seen = Counter[int]()

    def draw(self, request_id: str, prompt_ids: list[int], step: int | None) -> int:
        repeat = 0
        if self._count_repeats:
            if step != self._step:
                self._step, self._seen = step, Counter()
            key = _digest(repr(request_id).encode() + array("q", prompt_ids).tobytes())
            repeat = self._seen[key]
            self._seen[key] += 1
        # Without the prompt, so that a sample which is aborted goes on as it would have.
        return _digest(repr((self._run_seed, request_id, step, repeat)).encode())


def _digest(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little")
