"""One server of the pair, across its restarts, and the faults that it has been through."""

import contextlib
import itertools
import math
import signal
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from harness import serve

from soak.model import adapter_flags

# An address that nothing else uses, so the ticket of a dead server leads to no other program.
HOST = "127.0.0.78"
FLAGS = [
    *("--device", "cpu", "--threads", "1", "--enable-rl-control"),
    # The cache holds about four samples, and a long prompt takes two steps.
    *("--kv-cache-tokens", "512", "--max-num-seqs", "16", "--max-num-batched-tokens", "64"),
    *("--host", HOST, "--kv-port", "0", "--kv-peers", HOST, "--kv-lease-seconds", "1"),
]
# Each start of a server takes the next.
SPECULATION = ("always", "always-wrong", "off", "auto", "lookup")
COUNTERS = {
    "drafted tokens": "vllm:spec_decode_num_draft_tokens_total",
    "accepted tokens": "vllm:spec_decode_num_accepted_tokens_total",
    "preemptions": "vllm:num_preemptions_total",
    "transfers": "rollick:kv_transfer_seconds_count",
    "failed transfers": "rollick:kv_transfer_failures_total",
    "expired leases": "rollick:kv_leases_expired_total",
    "prefix hits": "vllm:prefix_cache_hits_total",
}


@dataclass
class Fault:
    # Of "refuses", "aborts", "splits" and "disconnects": what it may do to a request.
    effects: set[str]
    start: float
    end: float = math.inf


class Node:
    def __init__(
        self, name: str, checkpoints: Path, version: str, precision: str = "exact"
    ) -> None:
        self.name, self.checkpoints, self.precision = name, checkpoints, precision
        self._speculation = itertools.cycle(SPECULATION)
        self.faults: list[Fault] = []
        self._past: Counter[str] = Counter()
        self._running = contextlib.ExitStack()
        self._start(version)

    def _start(self, version: str) -> None:
        flags = FLAGS + adapter_flags(self.checkpoints)
        flags += ["--precision", self.precision, "--speculation", next(self._speculation)]
        started = serve(self.checkpoints / version, *flags, "--weight-version", version)
        self.server, self.version = self._running.enter_context(started), version

    def close(self) -> None:
        """Kills the process. Raises if it had died or panicked on its own."""
        self._running.close()
        healthy = self.server.process.returncode == -signal.SIGKILL
        assert healthy and "panicked" not in self.server.log, self.server.log[-4000:]

    def restart(self, version: str) -> None:
        self._past = self.counters()
        self.close()
        self._start(version)

    def update(self, version: str, route: str = "/update_weights", key: str = "weight_dir") -> None:
        self.server.ok(route, {key: str(self.checkpoints / version), "weight_version": version})
        assert self.server.ok("/weight_info")["weight_version"] == version
        self.version = version

    def counters(self) -> Counter[str]:
        metrics = self.server.metrics()
        return self._past + Counter({name: int(metrics[key]) for name, key in COUNTERS.items()})

    @contextlib.contextmanager
    def fault(self, *effects: str) -> Iterator[None]:
        fault = Fault(set(effects), time.monotonic())
        self.faults.append(fault)
        yield
        fault.end = time.monotonic()

    def explains(self, effect: str, since: float) -> bool:
        """Whether a fault with that effect overlaps a request that began then."""
        return any(effect in fault.effects and fault.end >= since for fault in self.faults)
