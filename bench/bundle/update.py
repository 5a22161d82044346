"""Times whole updates from a live torch model on the engine's device, and checks each."""

import json
import random
import sys
import time
from typing import Any

import torch
from tiny_models import random_model

from rollick import Engine

from .plan import LARGE, PLANS
from .timing import wait_for

ROUNDS, TOKENS = 3, 64
# Of the error that the old weights have against the new model.
MOST_ERROR = 0.25


def redraw(model: Any) -> None:
    for weight in model.parameters():
        if weight.ndim > 1:
            weight.normal_(0, model.config.initializer_range)


def main(device: str, folder: str) -> None:
    plan = PLANS[device]
    # Not the seed of the weights in the folder.
    torch.manual_seed(1)
    model = random_model(plan.shapes[LARGE], plan.torch_device)
    ids = random.Random(0).choices(range(model.config.vocab_size), k=TOKENS)

    def error(logprobs: list[float]) -> float:
        tokens = torch.tensor([ids], device=model.device)
        every = model(tokens[:, :-1]).logits[0].float().log_softmax(-1)
        expected = every.gather(-1, tokens[0, 1:, None])[:, 0].cpu()
        return float((torch.tensor(logprobs) - expected).abs().mean())

    with Engine(folder, device=device, max_model_len=2048, kv_cache_tokens=2048) as engine:
        for _ in range(ROUNDS):
            old = engine.score([ids])[0].logprobs
            redraw(model)
            wait_for(plan.torch_device)
            start = time.perf_counter()
            engine.update_weights(model)
            # A step waits for whatever the update has left in the engine's stream.
            engine.score([ids[:2]])
            seconds = time.perf_counter() - start
            before, after = error(old), error(engine.score([ids])[0].logprobs)
            print(json.dumps({"seconds": seconds, "error before": before, "error after": after}))
            if not after < MOST_ERROR * before:
                sys.exit("after the update, the engine's logprobs are not the model's")


if __name__ == "__main__":
    main(*sys.argv[1:])
