"""Random requests for the token route."""

import random
from typing import Any

from soak.model import ADAPTERS, MOVING, VOCAB

PREFIXES = [random.Random(length).choices(range(VOCAB), k=length) for length in (16, 33, 48, 70)]


def draw_request(rng: random.Random) -> dict[str, Any]:
    options: dict[str, Any] = {
        "n": rng.randint(2, 4),
        "temperature": rng.choice([0, 0.3, 0.8, 1.7]),
        "top_k": rng.randint(1, 50),
        "top_p": rng.uniform(0.3, 1),
        "min_p": rng.uniform(0, 0.2),
        "repetition_penalty": rng.uniform(0.8, 1.5),
        "logit_bias": {str(rng.randrange(VOCAB)): rng.uniform(-5, 5)},
        "allowed_token_ids": rng.sample(range(VOCAB), 60),
        "stop_token_ids": rng.sample(range(VOCAB), 3),
        "min_tokens": rng.randint(1, 8),
        "ignore_eos": True,
        "logprobs_mode": rng.choice(["processed", "scaled"]),
    }
    params = {name: value for name, value in options.items() if rng.random() < 0.3}
    # After an update these can only be checked by scoring, which gives raw logprobs.
    if "logprobs_mode" not in params and rng.random() < 0.15:
        params[rng.choice(["presence_penalty", "frequency_penalty"])] = rng.uniform(-1, 2)
    params["seed"], params["max_tokens"] = rng.getrandbits(48), rng.randint(8, 80)
    params["logprobs"] = rng.choice([0, 0, 2])
    prefix = rng.choice([[], [], *PREFIXES])
    own = rng.choices(range(VOCAB), k=rng.choice([0, 1, 15, 40]) if prefix else rng.randint(1, 120))
    return {
        "model": rng.choice([None, None, None, *ADAPTERS, MOVING]),
        "token_ids": prefix + own,
        "sampling_params": params,
        "stream": rng.random() < 0.5,
        "priority": rng.choice([0, 0, 0, -1, 1]),
        "cache_salt": rng.choice([None, None, None, "other"]),
        "request_id": f"{rng.getrandbits(64):x}",
    }
