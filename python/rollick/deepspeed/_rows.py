"""Between padded tensors and the engine's lists."""

from collections.abc import Sequence

import torch

from .._outputs import Completion
from ._types import RolloutBatch, RolloutRequest


def unpadded_prompts(request: RolloutRequest) -> list[list[int]]:
    ids, real = request.prompt_ids.cpu(), request.prompt_attention_mask.cpu() != 0
    if ids.numel() == 0:
        raise ValueError(f"prompt_ids is empty: its shape is {list(ids.shape)}")
    if rows := (~real[:, -1]).nonzero().flatten().tolist():
        raise ValueError(f"prompt {rows[0]} is empty or padded on the right; pad on the left")
    return [row[keep].tolist() for row, keep in zip(ids, real, strict=True)]


def padded_batch(
    request: RolloutRequest,
    samples: Sequence[Completion],
    pad_id: int,
    *,
    continuous: bool,
    with_logprobs: bool,
) -> RolloutBatch:
    width = max(len(sample.token_ids) for sample in samples)

    def stack(rows: Sequence[Sequence[float]], fill: float, dtype: torch.dtype) -> torch.Tensor:
        full = [[*row, *[fill] * (width - len(row))] for row in rows]
        return torch.tensor(full, dtype=dtype, device=request.prompt_ids.device)

    def beside(prompts: torch.Tensor, responses: torch.Tensor) -> torch.Tensor:
        repeated = prompts.to(responses).repeat_interleave(len(samples) // len(prompts), dim=0)
        return torch.cat([repeated, responses], dim=1)

    def mask(sample: Completion) -> list[bool]:
        # Outside continuous batching, DeepSpeed hides a sampled pad id unless it ends the sample.
        visible = [continuous or token != pad_id for token in sample.token_ids]
        visible[-1] |= sample.finish_reason == "stop"
        return visible

    mask_type = request.prompt_attention_mask.dtype if continuous else torch.long
    ids = stack([sample.token_ids for sample in samples], pad_id, torch.long)
    masks = stack([mask(sample) for sample in samples], False, mask_type)
    return RolloutBatch(
        beside(request.prompt_ids, ids),
        beside(request.prompt_attention_mask, masks),
        ids.new_full([len(samples)], request.prompt_ids.size(1)),
        stack([s.logprobs for s in samples], 0, torch.float32) if with_logprobs else None,
    )
