"""A module for each peer. Its `start` is a context manager that loads a model for a workload."""

from collections.abc import Callable
from typing import NamedTuple

from ..workloads import Request

# Answers all the requests, and returns the lengths of each one's samples.
Generate = Callable[[list[Request]], list[list[int]]]


class Setup(NamedTuple):
    """What a peer's process is told."""

    module: str
    # In the peer's own format.
    model: str
    vocab_size: int
    threads: int
    # The peer's program, if it is not a library.
    server: str = ""
