"""Real PEFT adapters on tiny models, and their logprobs on either side."""

import random

import peft
import torch
from reference import assert_close, logprobs
from tiny_models import VOCAB_SIZE

IDS = random.Random(0).choices(range(VOCAB_SIZE), k=48)
SETTINGS = {"threads": 1, "enable_lora": True}


def train(model, seed=1):
    """Moves every factor, as many steps would. A new adapter changes nothing."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if ".lora_" in name:
                parameter.add_(torch.randn(parameter.shape, generator=generator), alpha=0.03)
    return model


def adapted(base, **settings):
    torch.manual_seed(0)
    config = peft.LoraConfig(**{"r": 3, "lora_alpha": 5, "target_modules": "all-linear"} | settings)
    return train(peft.get_peft_model(base, config)).eval()


def scores(engine, adapter=None, ids=IDS):
    return torch.tensor(engine.score([ids], adapter=adapter)[0].logprobs)


def assert_serves(engine, adapter, model):
    expected = logprobs(model, IDS)[0]
    assert_close(scores(engine, adapter), expected)
    assert (scores(engine) - expected).abs().mean() > 0.01, "the adapter is too weak to show"
