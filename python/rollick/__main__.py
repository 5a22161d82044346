"""The `rollick` command."""

import signal
import sys

from ._native import run_command


def main() -> int:
    # Undo what the interpreter did to signals: its handler would wait for Rust to return.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    return run_command(["rollick", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
