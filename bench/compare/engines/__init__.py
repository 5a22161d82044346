"""A module for each peer. Its `start` is a context manager that loads a model for a batch.

A peer that may compute in bf16 also has `computes_in_bf16`.
"""

from collections.abc import Callable
from typing import NamedTuple

from ..workloads import Request, Sample

# Answers all the requests, and returns each one's samples.
Generate = Callable[[list[Request]], list[list[Sample]]]


class Setup(NamedTuple):
    """What a peer's process is told."""

    module: str
    # In the peer's own format.
    model: str
    vocab_size: int
    threads: int
    # The peer's program, if it is not a library.
    server: str = ""
