"""Times one peer, in its own environment, and prints a line of JSON after each workload."""

import gc
import importlib
import json
import sys
import time

from . import workloads
from .engines import Setup


def rate(setup: Setup, workload: str, smoke: bool) -> float:
    engine = importlib.import_module(setup.module)
    requests = workloads.draw(workloads.groups(workload, smoke), setup.vocab_size)
    warm_up = workloads.draw(workloads.WARM_UP, setup.vocab_size)
    with engine.start(setup, requests) as generate:
        workloads.check(warm_up, generate(warm_up))
        start = time.perf_counter()
        lengths = generate(requests)
        seconds = time.perf_counter() - start
    workloads.check(requests, lengths)
    return workloads.counted_tokens(workload, requests) / seconds


def main(setup: str, smoke: str, *names: str) -> None:
    for name in names:
        measured = rate(Setup(*json.loads(setup)), name, json.loads(smoke))
        # A peer may have left a line unfinished.
        print("\n" + json.dumps({"workload": name, "rate": measured}), flush=True)
        gc.collect()


if __name__ == "__main__":
    main(*sys.argv[1:])
