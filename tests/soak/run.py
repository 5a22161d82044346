"""Rounds of load and faults. Each ends with a replay of its samples and a search for leaks."""

import contextlib
import random
import tempfile
import time
from collections import Counter
from pathlib import Path

from harness import serve, wait_for

from soak import faults, leaks
from soak.model import VERSIONS, adapter_flags, save_versions
from soak.node import Node
from soak.replay import Replayer
from soak.traffic import Traffic

# A run without one of these has shown nothing about it.
REQUIRED = [
    *("preemptions", "transfers", "failed transfers", "prefix hits", "multi-version samples"),
    *("aborted by id", "aborted by a pause", "left", "cut by a kill", "kills"),
    *("adapter swaps", "samples with an adapter", "answered on /generate"),
    *("drafted tokens", "accepted tokens"),
]
# A short run goes on for this many rounds at most, to meet all that is required.
MAX_SHORT_ROUNDS = 30


def run_round(rng: random.Random, survivor: Node, victim: Node, replayer: Replayer) -> Counter[str]:
    traffic, tally = Traffic([survivor, victim]), Counter(rounds=1)
    with traffic.flowing(rng):
        traffic.let_pass(16)
        for kind in faults.inflict_each(rng, survivor, victim):
            tally[{"kill": "kills", "adapter": "adapter swaps"}.get(kind, "updates")] += 1
            traffic.let_pass(rng.randint(8, 40) if survivor.version == victim.version else 8)
    for sample in traffic.samples:
        replayer.check(sample)
        tally.update(samples=1, tokens=len(sample.ids))
        tally["samples with an adapter"] += sample.adapter is not None
        tally["multi-version samples"] += len(sample.spans) > 1
        tally["partly only scored"] += len(sample.spans) > 1 and sample.counts_its_output
    for node in (survivor, victim):
        leaks.wait_until_empty(node.server)
        node.faults.clear()
    return tally + traffic.tally()


def soak(seconds: float, seed: int, precision: str) -> Counter[str]:
    """Raises at the first thing that is wrong. Prints a line a round, and a summary."""
    rng, began = random.Random(seed), time.monotonic()
    with contextlib.ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        save_versions(root)
        flags = ["--device", "cpu", "--threads", "1", *adapter_flags(root)]
        flags += ["--precision", precision, "--speculation", "off"]
        quiet = {name: serve(root / name, *flags) for name in VERSIONS}
        replayer = Replayer({name: stack.enter_context(server) for name, server in quiet.items()})
        survivor, victim = (
            stack.enter_context(contextlib.closing(Node(name, root, VERSIONS[0], precision)))
            for name in ("the survivor", "the victim")
        )
        with survivor.server.send("/health") as connection:
            connection.getresponse()
            files = leaks.open_files(survivor.server) - 1

        tally, memory = Counter[str](), list[float]()
        while True:
            tally += run_round(rng, survivor, victim, replayer)
            wait_for(lambda: leaks.open_files(survivor.server) <= files)
            memory.append(leaks.resident_mib(survivor.server))
            elapsed = time.monotonic() - began
            print(f"{elapsed:5.0f} s: {tally['samples']} samples, {memory[-1]:.1f} MiB", flush=True)
            total = tally + survivor.counters() + victim.counters()
            missing = [name for name in REQUIRED if not total[name]]
            if elapsed >= seconds and (not missing or len(memory) >= MAX_SHORT_ROUNDS):
                break

    print(", ".join(f"{name}: {count}" for name, count in sorted(total.items())))
    assert not missing, f"the run had none of these: {missing}"
    print(f"memory: {leaks.check_flat(memory)}; open files: back at {files} after each round")
    print(f"seed {seed}, {len(memory)} rounds: no wrong sample, lost request or leaked block")
    return total
