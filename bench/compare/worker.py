"""Times one peer, in its own environment, and prints a line of JSON after each workload."""

import gc
import importlib
import json
import sys
import time
from typing import Any

from . import workloads
from .engines import Setup
from .workloads import Request


def rate(engine: Any, setup: Setup, workload: str, batches: list[list[Request]]) -> float:
    """Each batch waits for the one before it."""
    warm_up = workloads.draw(workloads.WARM_UP, setup.vocab_size)
    largest = max(batches, key=lambda batch: sum(len(request.prompt) for request in batch))
    with engine.start(setup, largest) as generate:
        workloads.check(warm_up, generate(warm_up))
        start = time.perf_counter()
        answers = [samples for batch in batches for samples in generate(batch)]
        seconds = time.perf_counter() - start
    requests = [request for batch in batches for request in batch]
    workloads.check(requests, answers)
    return workloads.counted_tokens(workload, requests, answers) / seconds


def main(settings: str, smoke: str, tail: str, *names: str) -> None:
    setup = Setup(*json.loads(settings))
    engine = importlib.import_module(setup.module)
    bf16 = hasattr(engine, "computes_in_bf16") and engine.computes_in_bf16()
    for name in names:
        if name == "tail":
            batches = [[Request(*request)] for request in json.loads(tail)]
        else:
            batches = [workloads.draw(workloads.groups(name, json.loads(smoke)), setup.vocab_size)]
        row = {"workload": name, "rate": rate(engine, setup, name, batches), "bf16": bf16}
        # A peer may have left a line unfinished.
        print("\n" + json.dumps(row), flush=True)
        gc.collect()


if __name__ == "__main__":
    main(*sys.argv[1:])
