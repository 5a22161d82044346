"""DeepSpeed's rollout, with continuous batching where the model allows. It returns no logprobs."""

import contextlib
import itertools
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
from bundle.peers import SAMPLING, TOKENIZER
from deepspeed.runtime.rollout import HybridEngineRollout, RolloutRequest, SamplingConfig
from deepspeed.runtime.rollout.hybrid_engine_rollout import HybridEngineRolloutConfig
from transformers import AutoModelForCausalLM

from ..workloads import Request, Sample
from . import Generate, Setup


def generate_alike(model: Any, requests: list[Request]) -> list[list[Sample]]:
    """The requests differ only in their prompts' ids."""
    prompt, n, new_tokens, top_p, eos_ids = requests[0]
    model.generation_config.eos_token_id = list(eos_ids) or None
    config = HybridEngineRolloutConfig(continuous_cache_capacity=len(prompt) + new_tokens)
    # These paths use nothing of a training engine but its model. Neither shares a prefill.
    rollout = HybridEngineRollout(SimpleNamespace(module=model), TOKENIZER, config)
    prompts = torch.tensor([request.prompt for request in requests]).repeat_interleave(n, dim=0)
    # Continuous batching refuses linear attention, which leaves the path through `generate`.
    continuous = "linear_attention" not in (getattr(model.config, "layer_types", None) or [])
    rows = len(prompts) if continuous else None
    sampling = SamplingConfig(new_tokens, continuous_batch_size=rows, **SAMPLING | {"top_p": top_p})
    batch = rollout.generate(RolloutRequest(prompts, torch.ones_like(prompts)), sampling)
    tokens = batch.input_ids[:, len(prompt) :].tolist()
    # The other path's mask would hide a sampled padding token, and only a lone row ends early.
    if continuous:
        lengths = batch.attention_mask[:, len(prompt) :].sum(dim=1).tolist()
        tokens = [row[:length] for row, length in zip(tokens, lengths, strict=True)]
    return [list(map(Sample, tokens[first : first + n])) for first in range(0, len(tokens), n)]


@contextlib.contextmanager
def start(setup: Setup, workload: list[Request]) -> Iterator[Generate]:
    torch.set_num_threads(setup.threads)
    model: Any = AutoModelForCausalLM.from_pretrained(setup.model, dtype=torch.float32)
    model.eval()
    model.config.eos_token_id = None

    def generate(requests: list[Request]) -> list[list[Sample]]:
        # A call takes one length.
        calls = itertools.groupby(requests, lambda request: request.new_tokens)
        return [made for _, alike in calls for made in generate_alike(model, list(alike))]

    yield generate
