"""Random requests for the token route."""

import random
from typing import Any

from chat_models import BOS
from tiny_models import VOCAB_SIZE

from soak import grammars
from soak.model import ADAPTERS, MOVING
from soak.sample import EXPERTS_START

PREFIXES = [
    random.Random(length).choices(range(VOCAB_SIZE), k=length) for length in (16, 33, 48, 70)
]
# These could leave a grammar no token, or end its sample elsewhere than at a match.
AGAINST_GRAMMARS = {"allowed_token_ids", "stop_token_ids", "ignore_eos"}


def draw_request(rng: random.Random) -> dict[str, Any]:
    options: dict[str, Any] = {
        "n": rng.randint(2, 4),
        "temperature": rng.choice([0, 0.3, 0.8, 1.7]),
        "top_k": rng.randint(1, 50),
        "top_p": rng.uniform(0.3, 1),
        "min_p": rng.uniform(0, 0.2),
        "repetition_penalty": rng.uniform(0.8, 1.5),
        "logit_bias": {str(rng.randrange(VOCAB_SIZE)): rng.uniform(-5, 5)},
        "allowed_token_ids": rng.sample(range(VOCAB_SIZE), 60),
        "stop_token_ids": rng.sample(range(BOS), 3),
        "min_tokens": rng.randint(1, 8),
        "ignore_eos": True,
        "logprobs_mode": rng.choice(["processed", "scaled"]),
    }
    params = {name: value for name, value in options.items() if rng.random() < 0.3}
    if rng.random() < 0.25:
        params = {name: value for name, value in params.items() if name not in AGAINST_GRAMMARS}
        params[grammars.KEY] = grammars.draw(rng)
    # After an update these can only be checked by scoring, which gives raw logprobs.
    if "logprobs_mode" not in params and rng.random() < 0.15:
        params[rng.choice(["presence_penalty", "frequency_penalty"])] = rng.uniform(-1, 2)
    params["seed"], params["max_tokens"] = rng.getrandbits(48), rng.randint(8, 80)
    params["logprobs"] = rng.choice([0, 0, 2])
    prefix = rng.choice([[], [], *PREFIXES])
    own = rng.choices(
        range(VOCAB_SIZE), k=rng.choice([0, 1, 15, 40]) if prefix else rng.randint(1, 120)
    )
    if rng.random() < 0.3:
        params[EXPERTS_START] = rng.randint(0, len(prefix + own))
    return {
        "model": rng.choice([None, None, None, *ADAPTERS, MOVING, MOVING]),
        "token_ids": prefix + own,
        "sampling_params": params,
        "stream": rng.random() < 0.5,
        "priority": rng.choice([0, 0, 0, -1, 1]),
        "cache_salt": rng.choice([None, None, None, "other"]),
        "request_id": f"{rng.getrandbits(64):x}",
    }
