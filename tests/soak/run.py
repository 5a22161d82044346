"""Rounds of load and faults. Each ends with a replay of its samples and a search for leaks."""

import contextlib
import random
import time
from collections import Counter
from collections.abc import Iterator

from harness import serve, wait_for

from soak import coverage, faults, leaks
from soak.model import VERSIONS, Model
from soak.node import Node
from soak.replay import Replayer
from soak.traffic import Traffic

# A short run goes on for this many rounds at most, to meet all that is required.
MAX_SHORT_ROUNDS = 30


@contextlib.contextmanager
def quiet_servers(model: Model, precision: str) -> Iterator[Replayer]:
    flags = [*model.flags(precision), "--speculation", "off"]
    with contextlib.ExitStack() as stack:
        servers = {name: stack.enter_context(serve(model.root / name, *flags)) for name in VERSIONS}
        yield Replayer(servers, model.experts_per_token)


def run_round(
    rng: random.Random, survivor: Node, victim: Node, replayer: Replayer, gap: int
) -> Counter[str]:
    traffic, tally = Traffic([survivor, victim]), Counter(rounds=1)
    with traffic.flowing(rng):
        traffic.let_pass(gap)
        for fault in faults.inflict_each(rng, traffic):
            tally[fault] += 1
            traffic.let_pass(gap * (rng.randint(1, 5) if survivor.version == victim.version else 1))
    for sample in traffic.samples:
        replayer.check(sample)
        tally += coverage.count(sample)
    for node in (survivor, victim):
        leaks.wait_until_empty(node.server)
        node.forget_the_past()
    return tally + traffic.tally()


def soak(model: Model, seconds: float, seed: int, precision: str, gap: int = 8) -> Counter[str]:
    """Raises at the first thing that is wrong. Prints a line a round, and a summary.

    Between two faults, it waits for one to five times `gap` answers.
    """
    rng, began = random.Random(seed), time.monotonic()
    with contextlib.ExitStack() as stack:
        replayer = stack.enter_context(quiet_servers(model, precision))
        survivor, victim = (
            stack.enter_context(contextlib.closing(Node(name, model, precision)))
            for name in ("the survivor", "the victim")
        )
        with survivor.server.send("/health") as connection:
            connection.getresponse()
            files = leaks.open_files(survivor.server) - 1

        tally, memory = Counter[str](), list[float]()
        while True:
            tally += run_round(rng, survivor, victim, replayer, gap)
            wait_for(lambda: leaks.open_files(survivor.server) <= files)
            memory.append(leaks.resident_mib(survivor.server))
            elapsed = time.monotonic() - began
            print(f"{elapsed:5.0f} s: {tally['samples']} samples, {memory[-1]:.1f} MiB", flush=True)
            total = tally + survivor.counters() + victim.counters()
            missing = coverage.missing(model, total)
            if elapsed >= seconds and (not missing or len(memory) >= MAX_SHORT_ROUNDS):
                break

    print(", ".join(f"{name}: {count}" for name, count in sorted(total.items())))
    assert not missing, f"the run had none of these: {missing}"
    print(f"memory: {leaks.check_flat(memory)}; open files: back at {files} after each round")
    print(f"seed {seed}, {len(memory)} rounds: no wrong sample, lost request or leaked block")
    return total
