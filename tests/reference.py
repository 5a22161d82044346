"""Compares a server's logprobs, and its routed experts, with transformers in f32."""

import base64
import functools
import io
import re
from pathlib import Path

import numpy as np
import torch
from harness import serve
from transformers import AutoModelForCausalLM

# Router logits this close may be ranked either way, since each side rounds its own sums.
NEAR_TIE = 1e-4


def routers(model):
    """By the number of their layer."""
    return {
        int(re.search(r"layers\.(\d+)\.", name)[1]): module
        for name, module in model.named_modules()
        if type(module).__name__.endswith("Router")
    }


def logprobs(model, ids, routes=None):
    """Those of `ids` from the second on, and each router's logits and own choice.

    With `routes`, the model uses those experts, weighted by its own routers, as a trainer does.
    """
    seen = {}

    def hook(layer):
        def replace(router, _, output):
            logits, weights, chosen = output
            seen[layer] = logits.float(), chosen
            if routes is None:
                return output
            forced = logits.float().softmax(-1).gather(-1, routes[:, layer])
            if getattr(router, "norm_topk_prob", True):
                forced /= forced.sum(-1, keepdim=True)
            return logits, forced.to(weights.dtype), routes[:, layer]

        return replace

    hooks = [router.register_forward_hook(hook(layer)) for layer, router in routers(model).items()]
    ids = torch.tensor([ids])
    with torch.no_grad():
        logits = model(ids[:, :-1]).logits[0].float()
    for handle in hooks:
        handle.remove()
    return logits.log_softmax(-1).gather(-1, ids[0, 1:, None])[:, 0], seen


def roll_out(folder, prompt, new_tokens, flags=("--device", "cpu", "--precision", "exact")):
    """The prompt and a sample, their logprobs, and their routed experts if the model has any."""
    is_mixture = "num_experts_per_tok" in Path(folder, "config.json").read_text()
    with serve(folder, *flags, *["--enable-return-routed-experts"] * is_mixture) as server:
        got = server.score(prompt)
        reply = server.generate(prompt, max_tokens=new_tokens, ignore_eos=True, logprobs=0, seed=0)
    choice, routes = reply["choices"][0], None
    got += [entry["logprob"] for entry in choice["logprobs"]["content"]]
    if is_mixture:
        array = np.load(io.BytesIO(base64.b64decode(choice["routed_experts"])))
        routes = torch.from_numpy(array.astype(np.int64))
    return prompt + choice["token_ids"], torch.tensor(got), routes


def flipped_experts(routes, seen):
    """For each token and router, whether the two sides chose other experts. Only near-ties may."""
    for layer in set(range(routes.shape[1])) - set(seen):
        assert not routes[:, layer].any(), "a dense layer has zeros"
    flips = []
    for layer, (logits, chosen) in seen.items():
        ours = routes[:, layer]
        assert (logits.gather(-1, ours) - logits.gather(-1, chosen)).abs().max() <= NEAR_TIE
        flips.append((ours.sort().values != chosen.sort().values).any(-1))
    return torch.stack(flips, dim=1)


def assert_close(got, expected):
    error = (got - expected).abs()
    print(f"{len(got)} logprobs: mean error {error.mean():.1e}, worst {error.max():.1e}")
    assert error.mean() <= 1e-4
    assert error.max() <= 5e-4


def assert_matches_transformers(folder, prompt, new_tokens=40, loader=AutoModelForCausalLM):
    """Compares the scores of the prompt, and those of a sample that continues it."""
    ids, got, routes = roll_out(folder, prompt, new_tokens)
    model = loader.from_pretrained(folder, dtype=torch.float32)
    expected, seen = logprobs(model, ids, routes)
    assert_close(got, expected)
    if routes is None:
        return
    flips = flipped_experts(routes, seen)
    print(f"near-ties flipped an expert in {flips.sum()} of {flips.numel()} choices")
    # Left to its own routers, transformers must agree up to the first flip.
    agreed = int((flips.any(1).cumsum(0) == 0).sum())
    assert_close(got[:agreed], logprobs(model, ids)[0][:agreed])


def errors_beside_bf16(folder, ids, got, routes):
    """Our errors against transformers in f32, and its own in bf16. Both use `routes`, if given.

    The third result is what the routers of both saw.
    """
    # torch's grouped product refuses awkward sizes in bf16.
    load = functools.partial(AutoModelForCausalLM.from_pretrained, experts_implementation="eager")
    (expected, seen), (rounded, seen_in_bf16) = (
        logprobs(load(folder, dtype=dtype), ids, routes)
        for dtype in (torch.float32, torch.bfloat16)
    )
    ours, bf16 = ((values - expected).abs() for values in (got, rounded))
    print(f"Rollick: mean error {ours.mean():.1e}, worst {ours.max():.1e}")
    print(f"bf16: mean error {bf16.mean():.1e}, worst {bf16.max():.1e}")
    return ours, bf16, (seen, seen_in_bf16)


def assert_fast_is_far_closer_than_bf16(folder, prompt, new_tokens=40, same_experts=False):
    """Unless both references are forced to the `same_experts`, a flipped one counts as an error."""
    flags = ("--device", "cpu", "--precision", "fast")
    ids, got, routes = roll_out(folder, prompt, new_tokens, flags)
    fast, bf16, _ = errors_beside_bf16(folder, ids, got, routes if same_experts else None)
    assert fast.mean() < bf16.mean() / 5
