"""Logs how far the rollout's logprobs are from the trainer's."""

import functools
from collections.abc import Callable
from typing import Any

import torch

# The names that TRL gives the same quantities with vLLM, so that dashboards carry over.
GAP_MEAN = "sampling/sampling_logp_difference/mean"
GAP_MAX = "sampling/sampling_logp_difference/max"


def log_gaps(trainer: Any) -> None:
    """Makes each loss compare the rollout's logprobs with those that it computes anyway."""
    compute_loss = trainer.compute_loss
    get_logprobs: Callable[..., Any] = trainer._get_per_token_logps_and_entropies
    latest: Any = None

    @functools.wraps(get_logprobs)
    def get_and_keep(*args: Any, **kwargs: Any) -> Any:
        nonlocal latest
        result = get_logprobs(*args, **kwargs)
        latest = result[0].detach()
        return result

    @functools.wraps(compute_loss)
    def compute_and_log(model: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        loss = compute_loss(model, inputs, *args, **kwargs)
        # When a batch outlives its weights, TRL keeps the logprobs that they gave.
        _log_gap(trainer, inputs, inputs.get("old_per_token_logps", latest))
        return loss

    trainer._get_per_token_logps_and_entropies = get_and_keep
    trainer.compute_loss = compute_and_log


def _log_gap(trainer: Any, inputs: dict[str, Any], logprobs: Any) -> None:
    sampled = (inputs["completion_mask"] * inputs.get("tool_mask", 1)).bool()
    gaps = (logprobs.float() - inputs["sampling_per_token_logps"]).abs().masked_fill(~sampled, 0)
    own = torch.stack([gaps.sum(), sampled.sum().float(), gaps.max()])
    totals, counts, largest = trainer.accelerator.gather(own).view(-1, 3).T.tolist()
    if sum(counts):
        metrics = trainer._metrics["train" if trainer.model.training else "eval"]
        metrics[GAP_MEAN].append(sum(totals) / sum(counts))
        # TRL logs the mean of each list, which would hide the worst batch.
        metrics[GAP_MAX] = [max(metrics[GAP_MAX] + largest)]
