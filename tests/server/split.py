"""The two calls of a prefill/decode split, and what the counters say of them."""

import itertools
import random

from api import request
from harness import GENERATE, wait_for

KV = "kv_transfer_params"
# As routers write it.
ASK = {"do_remote_decode": True, "do_remote_prefill": False} | dict.fromkeys(
    ["remote_engine_id", "remote_block_ids", "remote_host", "remote_port"]
)
COUNTERS = {
    "asked": "vllm:external_prefix_cache_queries_total",
    "pulled": "vllm:external_prefix_cache_hits_total",
    "transfers": "rollick:kv_transfer_seconds_count",
    "failures": "rollick:kv_transfer_failures_total",
    "expired": "rollick:kv_leases_expired_total",
}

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


def prefill(prefiller, body, route=GENERATE):
    """`body` with a ticket."""
    return body | {KV: prefiller.ok(route, body | {KV: ASK})[KV]}


def choices(server, body, route=GENERATE):
    return server.ok(route, body)["choices"]


def alone(server, body, route=GENERATE):
    """The choices of one server that does all the work."""
    return choices(server, body | {KV: None}, route)


def watch(server):
    """A function that gives the counters that have risen since this call, and by how much."""
    before = server.metrics()

    def risen():
        now = server.metrics()
        gains = {name: now[metric] - before[metric] for name, metric in COUNTERS.items()}
        return {name: gain for name, gain in gains.items() if gain}

    return risen


def pulled(tokens, transfers=1):
    """What `watch` sees of transfers that work."""
    return {"asked": tokens, "pulled": tokens, "transfers": transfers} if tokens else {}


def kv_use(server):
    return server.metrics()["vllm:kv_cache_usage_perc"]


def wait_until_free(*servers):
    wait_for(lambda: not any(map(kv_use, servers)))
