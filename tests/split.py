"""The two calls of a prefill/decode split, and what the counters say of them."""

from collections.abc import Callable
from typing import Any

from harness import GENERATE, Client, wait_for

Body = dict[str, Any]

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


def prefill(prefiller: Client, body: Body, route: str = GENERATE) -> Body:
    """`body` with a ticket."""
    return body | {KV: prefiller.ok(route, body | {KV: ASK})[KV]}


def choices(server: Client, body: Body, route: str = GENERATE) -> Any:
    return server.ok(route, body)["choices"]


def alone(server: Client, body: Body, route: str = GENERATE) -> Any:
    """The choices of one server that does all the work."""
    return choices(server, body | {KV: None}, route)


def watch(server: Client, counters: dict[str, str] = COUNTERS) -> Callable[[], dict[str, float]]:
    """A function that gives the counters that have risen since this call, and by how much."""
    before = server.metrics()

    def risen() -> dict[str, float]:
        now = server.metrics()
        gains = {name: now[metric] - before[metric] for name, metric in counters.items()}
        return {name: gain for name, gain in gains.items() if gain}

    return risen


def pulled(tokens: int, transfers: int = 1) -> dict[str, int]:
    """What `watch` sees of transfers that work."""
    return {"asked": tokens, "pulled": tokens, "transfers": transfers} if tokens else {}


def kv_use(server: Client) -> float:
    return server.metrics()["vllm:kv_cache_usage_perc"]


def wait_until_free(*servers: Client) -> None:
    wait_for(lambda: not any(map(kv_use, servers)))
