"""Measures what speculation costs on random prompts, where it has little to guess."""

import argparse

from alternation import Side, speed
from compare import models, workloads


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=models.DEFAULT)
    parser.add_argument("--precision", choices=["exact", "fast"], default="fast")
    parser.add_argument(
        "--speculation",
        choices=["auto", "lookup", "off"],
        default="auto",
        help="`off` shows the method's own noise",
    )
    names = list(workloads.GROUPS)
    parser.add_argument("--workloads", nargs="+", choices=names, default=["grpo", "ragged"])
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()

    on, off = (
        Side({"precision": options.precision, "speculation": mode})
        for mode in (options.speculation, "off")
    )
    for name in options.workloads:
        print(f"{name}: {speed(options.model, name, on, off, options.rounds)}", flush=True)


if __name__ == "__main__":
    main()
