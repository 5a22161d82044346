"""One server of the pair, across its restarts, and the faults that it has been through."""

import contextlib
import itertools
import math
import signal
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import split
from harness import serve

from soak.model import ADAPTERS, MOVING, VERSIONS, Model

# An address that nothing else uses, so the ticket of a dead server leads to no other program.
HOST = "127.0.0.78"
FLAGS = [
    "--enable-rl-control",
    # The cache holds about four samples, and a long prompt takes two steps.
    *("--kv-cache-tokens", "512", "--max-num-seqs", "16", "--max-num-batched-tokens", "64"),
    *("--host", HOST, "--kv-port", "0", "--kv-peers", HOST),
    # Two full servers may wait for each other for 20 terms.
    *("--kv-lease-seconds", "0.25"),
]
LOAD_ROUTES = ("/v1/load_lora_adapter", "/load_lora_adapter", "/skyrl/v1/load_lora_adapter")
# Each start of a server takes the next.
SPECULATION = ("always", "always-wrong", "off", "auto", "lookup")
COUNTERS = {
    "drafted tokens": "vllm:spec_decode_num_draft_tokens_total",
    "accepted tokens": "vllm:spec_decode_num_accepted_tokens_total",
    "preemptions": "vllm:num_preemptions_total",
    "transfers": split.COUNTERS["transfers"],
    "failed transfers": split.COUNTERS["failures"],
    "expired leases": split.COUNTERS["expired"],
    "prefix hits": "vllm:prefix_cache_hits_total",
}


@dataclass
class Fault:
    # Of "refuses", "aborts", "splits" and "disconnects": what it may do to a request.
    effects: set[str]
    start: float
    end: float = math.inf


@dataclass
class Binding:
    # What the name `MOVING` means, or None while it is unloaded.
    adapter: str | None
    end: float = math.inf


class Node:
    def __init__(self, name: str, model: Model, precision: str = "exact") -> None:
        self.name, self.model, self.precision = name, model, precision
        self._speculation = itertools.cycle(SPECULATION)
        self._faults: list[Fault] = []
        self._bindings = [Binding(ADAPTERS[0])]
        self._past: Counter[str] = Counter()
        self._running = contextlib.ExitStack()
        self._start(VERSIONS[0])

    def _start(self, version: str) -> None:
        root, flags = self.model.root, FLAGS + self.model.flags(self.precision)
        flags += [f"--lora-modules={MOVING}={root}/{self.adapter}"]
        flags += ["--speculation", next(self._speculation), "--weight-version", version]
        self.server = self._running.enter_context(serve(root / version, *flags))
        self.version = version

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
        self.server.ok(route, {key: str(self.model.root / version), "weight_version": version})
        assert self.server.ok("/weight_info")["weight_version"] == version
        self.version = version

    @property
    def adapter(self) -> str | None:
        return self._bindings[-1].adapter

    def load_adapter(self, adapter: str, route: str = LOAD_ROUTES[0]) -> None:
        body = {"lora_name": MOVING, "lora_path": str(self.model.root / adapter)}
        # The other routes always replace.
        inplace = {"load_inplace": self.adapter is not None} if route == LOAD_ROUTES[0] else {}
        with self._binding(adapter):
            self.server.ok(route, body | inplace)

    def unload_adapter(self) -> None:
        with self._binding(None):
            self.server.ok("/v1/unload_lora_adapter", {"lora_name": MOVING})

    @contextlib.contextmanager
    def _binding(self, adapter: str | None) -> Iterator[None]:
        """During the call, the name may have its old meaning or its new one."""
        old = self._bindings[-1]
        self._bindings.append(Binding(adapter))
        yield
        old.end = time.monotonic()

    def meanings(self, since: float) -> set[str | None]:
        """All that `MOVING` may have meant to a request that began then."""
        return {binding.adapter for binding in self._bindings if binding.end >= since}

    def forget_the_past(self) -> None:
        del self._faults[:], self._bindings[:-1]

    def is_busy(self) -> bool:
        return self.server.metrics()["vllm:num_requests_running"] > 1

    def counters(self) -> Counter[str]:
        metrics = self.server.metrics()
        return self._past + Counter({name: int(metrics[key]) for name, key in COUNTERS.items()})

    @contextlib.contextmanager
    def fault(self, *effects: str) -> Iterator[None]:
        fault = Fault(set(effects), time.monotonic())
        self._faults.append(fault)
        yield
        fault.end = time.monotonic()

    def explains(self, effect: str, since: float) -> bool:
        """Whether a fault with that effect overlaps a request that began then."""
        return any(effect in fault.effects and fault.end >= since for fault in self._faults)
