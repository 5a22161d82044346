"""What DeepSpeed would sample with, as the engine's parameters."""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any

import torch

from .._native import derive_seed
from .._params import SamplingParams
from . import _generation_config
from ._types import RolloutRequest, SamplingConfig


def pad_id(tokenizer: Any) -> int:
    for token in (tokenizer.pad_token_id, tokenizer.eos_token_id):
        if token is not None:
            return int(token)
    raise ValueError("the tokenizer has neither a pad_token_id nor an eos_token_id")


def eos_ids(tokenizer: Any, config: Any) -> list[int]:
    found: list[Any] = []
    for ids in (tokenizer.eos_token_id, getattr(config, "eos_token_id", None)):
        found += ids if isinstance(ids, list | tuple) else [ids]
    return [token for token in found if isinstance(token, int) and token >= 0]


def shared_params(
    request: RolloutRequest,
    sampling: SamplingConfig,
    config: Any,
    *,
    as_transformers: bool,
    warn: Callable[[str], None],
) -> SamplingParams:
    """All but seeds and stop ids. `as_transformers`: DeepSpeed would call `model.generate`."""
    for name in ("max_new_tokens", "n_samples_per_prompt", "continuous_batch_size"):
        if (value := getattr(sampling, name)) is not None and value <= 0:
            raise ValueError(f"{name} must be positive, got {value}")
    greedy = sampling.temperature <= 0
    fields: dict[str, Any] = {}
    extra = _generation_config.extra_settings(config, greedy=greedy)
    if as_transformers:
        width = request.prompt_ids.size(1)
        fields = _generation_config.as_params(extra, width, sampling.max_new_tokens)
    elif extra:
        warn(
            f"generation_config sets {', '.join(extra)}, to no effect: "
            "graphs and continuous batching read only its EOS ids and its repetition penalty"
        )
    if not greedy:
        # Under a top-p of zero, transformers still keeps the best token.
        top_k, top_p = (1, 1.0) if sampling.top_p == 0 else (sampling.top_k, sampling.top_p)
        fields |= {"top_k": max(top_k, 0), "top_p": min(top_p, 1.0)}
    if isinstance(sampling.logprobs, str):
        fields["logprobs_mode"] = sampling.logprobs
    if (penalty := getattr(config, "repetition_penalty", None)) not in (None, 1):
        fields["repetition_penalty"] = penalty
        if _deepspeed_penalizes_padding(request.prompt_attention_mask != 0):
            warn(
                "Rollick exempts masked tokens from the repetition penalty, and DeepSpeed would "
                "not here, so the two can differ where the pad id is a likely token"
            )
    return SamplingParams(
        n=sampling.n_samples_per_prompt,
        max_tokens=operator.index(sampling.max_new_tokens),
        temperature=sampling.temperature,
        **fields,
    )


def each_prompts_params(
    params: SamplingParams, count: int, seed: int | None, stop_ids: list[int]
) -> list[SamplingParams]:
    if seed is None:
        # As in DeepSpeed, a greedy call leaves the generator where it was.
        seed = int(torch.randint(2**53, [], device="cpu")) if params.temperature > 0 else 0
    if not 0 <= seed < 2**64:
        raise ValueError(f"seed must be in [0, 2**64), got {seed}")
    # The engine's own EOS ids date from its start, and lack the tokenizer's.
    params = dataclasses.replace(params, ignore_eos=True, stop_token_ids=stop_ids)
    # Under one seed, copies of a prompt would give the same samples.
    return [dataclasses.replace(params, seed=derive_seed(seed, index)) for index in range(count)]


def _deepspeed_penalizes_padding(real: torch.Tensor) -> bool:
    if (real[:, :-1] & ~real[:, 1:]).any():
        return True
    return not real.all() and not _transformers_exempts_left_padding()


@functools.cache
def _transformers_exempts_left_padding() -> bool:
    from transformers import RepetitionPenaltyLogitsProcessor

    try:
        RepetitionPenaltyLogitsProcessor(2.0, prompt_ignore_length=torch.tensor([0, 1]))
    except (TypeError, ValueError):
        return False
    return True
