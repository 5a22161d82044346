"""Requests whose prompts no server has computed before."""

import itertools
import random

from api import request
from harness import GENERATE

serials = itertools.count()


def fresh(tokens=40, route=GENERATE, **params):
    """A seeded request whose KV is in no cache."""
    serial = next(serials)
    defaults = {"seed": serial, "max_tokens": 4, "logprobs": 2, "ignore_eos": True}
    body = request(route, **defaults | params) | {"cache_salt": str(serial)}
    if route == GENERATE:
        # A salt alone would leave the right bytes lying in reused blocks.
        body["token_ids"] = random.Random(serial).choices(range(256), k=tokens)
    return body
