"""Hands the Rust side's log records to `logging`."""

import contextlib
import logging
from collections.abc import Iterator

from ._native import take_log

logger = logging.getLogger("rollick")


def flush() -> None:
    for level, message in take_log():
        logger.log(level, "%s", message)


@contextlib.contextmanager
def flushing() -> Iterator[None]:
    """Also on an error, whose cause the records may hold."""
    try:
        yield
    finally:
        flush()
