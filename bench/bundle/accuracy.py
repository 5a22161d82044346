"""Holds one model to transformers in f32, as closely as transformers in bf16 comes.

Only one sequence is compared. Replay then carries the result over to every other size of step.
"""

import json
import random
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import reference
import torch
from tiny_models import random_model, randomize

from rollick import Engine

from . import replay
from .plan import PLANS, Plan
from .replay import NEW_TOKENS, TOP_P, Sampler
from .shapes import Checked

ALLOWANCE = 1.5
# The probability that may lie in only one of two nuclei. Leaving out top-p would give 0.1.
NUCLEUS_MASS = 0.02
# As a share of the spread of a router's logits.
NEAR_TIE = 0.1
ADAPTER, ADAPTER_SCALE = "adapter", 2

# A and B, by the name of their module.
Factors = dict[str, tuple[torch.Tensor, torch.Tensor]]


class Pass(NamedTuple):
    """Of transformers."""

    logprobs: torch.Tensor
    # By layer: the logits, and the router's own choice.
    routers: dict[int, tuple[torch.Tensor, torch.Tensor]]
    # Those from which the new tokens were drawn.
    logits: torch.Tensor


def random_factors(model: Any, rank: int) -> Iterator[tuple[str, tuple[Any, Any]]]:
    """They change a product by about a third, and bf16 holds them exactly."""
    for name, module in model.named_modules():
        if rank and name.endswith("_proj"):
            outputs, inputs = module.weight.shape
            a = torch.randn(rank, inputs) / inputs**0.5
            b = torch.randn(outputs, rank) / rank**0.5 / 4
            yield name, (a.bfloat16().float(), b.bfloat16().float())


def start(model: Any, factors: Factors, plan: Plan, **settings: Any) -> Sampler:
    engine = Engine.from_transformers(
        model,
        device=plan.device,
        max_num_seqs=plan.crowd,
        max_num_batched_tokens=plan.lengths[-1],
        max_model_len=plan.context + NEW_TOKENS,
        # A hybrid's states live there too.
        kv_cache_tokens=1 << 18 if "linear_attention" in kinds(model) else 4 * plan.context,
        enable_return_routed_experts=bool(reference.routers(model)),
        enable_lora=bool(factors),
        **settings,
    )
    if not factors:
        return Sampler(engine, None)
    tensors = {
        f"base_model.model.{name}.lora_{side}.weight": factor
        for name, pair in factors.items()
        for side, factor in zip("AB", pair, strict=True)
    }
    rank = len(next(iter(tensors.values())))
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": ADAPTER_SCALE * rank}
    engine.load_adapter(ADAPTER, tensors, config)
    return Sampler(engine, ADAPTER)


def kinds(model: Any) -> list[str]:
    return getattr(model.config, "layer_types", None) or []


def forward(model: Any, factors: Factors, ids: list[int], routes: Any) -> Pass:
    def adapt(a: Any, b: Any, _: Any, inputs: Any, output: Any) -> Any:
        # As PEFT does, with its factors in f32.
        return (output + ADAPTER_SCALE * (inputs[0].float() @ a.T @ b.T)).to(output.dtype)

    last = []
    keep = model.lm_head.register_forward_hook(
        lambda _, __, logits: last.append(logits[0, -NEW_TOKENS:].float().clone())
    )
    hooks = [keep]
    for name, pair in factors.items():
        a, b = (factor.to(model.device) for factor in pair)
        hooks.append(model.get_submodule(name).register_forward_hook(partial(adapt, a, b)))
    with torch.device(model.device):
        logprobs, routers = reference.logprobs(model, ids, routes)
    for hook in hooks:
        hook.remove()
    return Pass(logprobs.cpu(), routers, last[0].cpu())


def nucleus(logits: torch.Tensor) -> torch.Tensor:
    ranked, order = logits.softmax(-1).sort(descending=True)
    kept = ranked.cumsum(-1) - ranked < TOP_P
    return torch.zeros_like(kept).scatter(-1, order, kept)


def compare(what: str, ours: Any, theirs: Any, most: float | None = None) -> list[str]:
    """Prints Rollick's error and bf16's. Without `most`, bf16's sets the bound."""
    ours, theirs = float(ours), float(theirs)
    print(json.dumps({"of": what, "errors": [ours, theirs]}))
    bound = ALLOWANCE * theirs if most is None else most
    return [] if ours <= bound else [f"{what}: an error of {ours:.2e}, above {bound:.2e}"]


def accuracy_faults(
    sampler: Sampler, model: Any, checked: Checked, factors: Factors, prompt: list[int]
) -> list[str]:
    with sampler.engine:
        output = sampler.sample(prompt, prompt_logprobs=0, return_sampling_mask=True)
    sample, routes = output.completions[0], None
    assert output.prompt_logprobs and sample.sampling_mask
    ids, got = prompt + sample.token_ids, torch.tensor(output.prompt_logprobs + sample.logprobs)
    if sample.routed_experts:
        routes = torch.from_numpy(np.asarray(sample.routed_experts).astype(np.int64))
        routes = routes.to(model.device)

    rounded = forward(model, factors, ids, routes)
    # A new model: a cast would leave its constants rounded to bf16.
    wide = random_model(checked.config, model.device, torch.float32, experts_implementation="eager")
    wide.load_state_dict(model.state_dict())
    exact = forward(wide, factors, ids, routes)

    errors = [(values - exact.logprobs).abs() for values in (got, rounded.logprobs)]
    found = compare("mean logprob", errors[0].mean(), errors[1].mean())
    found += compare("worst logprob", errors[0].max(), errors[1].max())

    ours = torch.zeros_like(exact.logits, dtype=torch.bool)
    for row, kept, token in zip(ours, sample.sampling_mask, sample.token_ids, strict=True):
        row[kept] = True
        found += [] if row[token] else [f"token {token} was drawn from outside its nucleus"]
    strays = [mask ^ nucleus(exact.logits) for mask in (ours, nucleus(rounded.logits))]
    masses = [(exact.logits.softmax(-1) * stray).sum(-1).mean() for stray in strays]
    found += compare("nucleus", masses[0], masses[1], most=NUCLEUS_MASS)

    if routes is not None:
        gaps = [0.0, 0.0]
        for layer, (logits, best) in exact.routers.items():
            for side, chosen in enumerate([routes[:, layer], rounded.routers[layer][1]]):
                gap = (logits.gather(-1, chosen) - logits.gather(-1, best)).abs().max()
                gaps[side] = max(gaps[side], float(gap / logits.std()))
        # Many experts make many near ties, and an error of bf16's size turns them.
        most = max(NEAR_TIE, ALLOWANCE * gaps[1])
        found += compare("router", gaps[0], gaps[1], most=most)
    return found


def main(device: str, name: str) -> None:
    plan = PLANS[device]
    checked = plan.checked[name]
    torch.manual_seed(0)
    # The reference's convolutions would otherwise round to TF32.
    torch.backends.cudnn.enabled = False
    model = random_model(checked.config, plan.torch_device, experts_implementation="eager")
    factors = dict(random_factors(randomize(model), checked.adapter_rank))
    ids = random.Random(0).choices(range(model.config.vocab_size), k=plan.context)
    engine = partial(start, model, factors, plan)

    length = plan.context - NEW_TOKENS // 2 if checked.at_length else plan.lengths[-1]
    found = accuracy_faults(engine(), model, checked, factors, ids[:length])
    # So that they are out even if replay ends the process.
    print(*found, sep="\n")
    torch.cuda.empty_cache()
    differences = replay.faults(engine, ids, plan)
    print(*differences, sep="\n")
    sys.exit(bool(found or differences))


if __name__ == "__main__":
    main(*sys.argv[1:])
