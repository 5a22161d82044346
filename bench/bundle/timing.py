"""Times torch's work with the host's clock, as `rollick kernels` does."""

import time
from collections.abc import Callable

import torch

LEAST_SECONDS, MOST_REPEATS, READINGS = 0.005, 64, 3

Work = Callable[[], object]


def wait_for(device: str) -> None:
    if device == "cuda":
        torch.cuda.synchronize()


def least_seconds(work: Work, device: str) -> float:
    times, repeats, readings = [], 1, 0
    while readings < READINGS:
        wait_for(device)
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        wait_for(device)
        seconds = time.perf_counter() - start
        times.append(seconds / repeats)
        if seconds < LEAST_SECONDS and repeats < MOST_REPEATS:
            repeats *= 2
        else:
            readings += 1
    return min(times)


def as_graph(work: Work, device: str) -> Work:
    """So that Python's time for each launch does not count."""
    # A library plans and allocates at its first call, which a capture would refuse.
    work()
    if device != "cuda":
        return work
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    replay: Work = graph.replay
    return replay
