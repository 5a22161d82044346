"""Puts the engine's results in verl's `TokenOutput`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from verl.workers.rollout.replica import TokenOutput

from .._outputs import RequestOutput


def reply(output: RequestOutput, asked: Mapping[str, Any], global_steps: int | None) -> Any:
    [sample] = output.completions
    experts = sample.routed_experts
    extra = {"global_steps": global_steps, "num_cached_tokens": output.cached_tokens}
    return TokenOutput(
        token_ids=sample.token_ids,
        log_probs=sample.logprobs if asked.get("logprobs") else None,
        routed_experts=None if experts is None else np.array(experts),
        stop_reason="aborted" if sample.finish_reason == "abort" else "completed",
        extra_fields=extra | _prompt_scores(output, asked.get("prompt_logprobs") or 1),
    )


def turned_away(global_steps: int | None) -> Any:
    """This makes verl's continuing client try another replica."""
    extra = {"global_steps": global_steps}
    return TokenOutput(token_ids=[], stop_reason="aborted", extra_fields=extra)


def _prompt_scores(output: RequestOutput, width: int) -> dict[str, Any]:
    """Row `i` is about the token after token `i`. The last row is zeros."""
    if output.prompt_logprobs is None:
        return {}
    pairs = zip(output.prompt_token_ids[1:], output.prompt_logprobs, strict=False)
    rows = output.prompt_top_logprobs or [{token: logprob} for token, logprob in pairs]
    return {
        "prompt_ids": [*(list(row) for row in rows), [0] * width],
        "prompt_logprobs": [*(list(row.values()) for row in rows), [0.0] * width],
    }
