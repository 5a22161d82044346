"""Tests and times Rollick's CUDA back end, and writes one report."""

import argparse
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from bundle.plan import GPU, PLANS
from bundle.runner import BUNDLE, Runner
from bundle.schedule import PARTS, run_parts

# The weights take 31 GiB.
ROOMY_BYTES = 40 << 30


def scratch_parent() -> str | None:
    """Memory if there is room: the weights are written once and loaded many times."""
    memory = "/dev/shm"
    roomy = os.access(memory, os.W_OK) and shutil.disk_usage(memory).free > ROOMY_BYTES
    return memory if roomy else None


def unpack(folder: Path) -> None:
    folder.mkdir()
    subprocess.check_call(["tar", "-xzf", BUNDLE / "bin.tar.gz", "-C", folder])
    # The package holds the whole command, so the bundle spares itself a second copy.
    command = folder / "rollick"
    command.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m rollick "$@"\n')
    command.chmod(0o755)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=PLANS, default=GPU.device)
    parser.add_argument(
        "--out",
        type=Path,
        default=".",
        metavar="DIR",
        help="the report's folder (default: the current one)",
    )
    parser.add_argument(
        "--only",
        nargs="+",
        choices=PARTS,
        default=PARTS,
        metavar="PART",
        help=f"run only these of: {', '.join(PARTS)}",
    )
    parser.add_argument(
        "--kernels",
        type=lambda path: Path(path).resolve(),
        nargs="?",
        const=BUNDLE / "kernels",
        metavar="DIR",
        help="compile the kernels in this folder (default: the bundle's kernels/)",
    )
    args = parser.parse_args()
    if args.kernels and args.device != GPU.device:
        parser.error("--kernels needs a GPU: the emulator's kernels are part of its build")
    if args.kernels and not (args.kernels / "prelude.cuh").exists():
        parser.error(f"--kernels needs a folder like the bundle's kernels/, not {args.kernels}")
    if not (BUNDLE / "BUILD").exists():
        parser.error("this is the source; run `make gpu-bundle`, then gpu-bundle/run.py")
    return args


def main() -> int:
    args = parse_arguments()
    # Leave by an exception, so that the children end and the weights are removed.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with (
        tempfile.TemporaryDirectory() as scratch,
        tempfile.TemporaryDirectory(dir=scratch_parent()) as weights,
        Runner(PLANS[args.device], args.out, Path(scratch), args.kernels) as runner,
    ):
        runner.results.machine |= {
            "Rollick": (BUNDLE / "BUILD").read_text(),
            "kernels": f"those in {args.kernels}" if args.kernels else "the build's",
            "parts": ", ".join(args.only),
        }
        unpack(runner.bin)
        run_parts(runner, Path(weights), args.only)
        runner.results.finished = True
    print(f"wrote {runner.report_path}")
    return int(runner.results.failed)


if __name__ == "__main__":
    sys.exit(main())
