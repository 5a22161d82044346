"""Samples from one peer, in its own environment, and prints the samples as a line of JSON."""

import importlib
import json
import sys

from .engines import Setup
from .workloads import Request, check


def main(settings: str, batch: str) -> None:
    setup = Setup(*json.loads(settings))
    requests = [Request(*request) for request in json.loads(batch)]
    with importlib.import_module(setup.module).start(setup, requests) as generate:
        answers = generate(requests)
    check(requests, answers)
    # A peer may have left a line unfinished.
    print("\n" + json.dumps({"samples": [sample for (sample,) in answers]}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
