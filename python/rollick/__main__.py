"""The `rollick` command."""

import os
import signal
import sys

from ._groups import Receiver
from ._native import run_command


def main() -> int:
    # Undo what the interpreter did to signals: its handler would wait for Rust to return.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    args = ["rollick", *sys.argv[1:]]
    if args[1:2] != ["serve"]:
        return run_command(args, None)
    status = run_command(args, Receiver().jobs)
    # A thread may still be waiting inside torch, where the interpreter's own exit could abort.
    os._exit(status)


if __name__ == "__main__":
    sys.exit(main())
