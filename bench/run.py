"""Tests and times Rollick's CUDA back end, and writes one report."""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from bundle import benchmark, checks
from bundle.plan import EMULATOR, GPU
from bundle.runner import BUNDLE, Runner

# Twice what the weights take.
ROOMY_BYTES = 40 << 30


def scratch_parent() -> str | None:
    """Memory if there is room: the weights are written once and loaded many times."""
    memory = "/dev/shm"
    roomy = os.access(memory, os.W_OK) and shutil.disk_usage(memory).free > ROOMY_BYTES
    return memory if roomy else None


def main() -> int:
    plans = {plan.device: plan for plan in (GPU, EMULATOR)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=plans, default=GPU.device)
    parser.add_argument(
        "--out",
        type=Path,
        default=".",
        metavar="DIR",
        help="the report's folder (default: the current one)",
    )
    args = parser.parse_args()
    if not (BUNDLE / "BUILD").exists():
        parser.error("this is the source; run `make gpu-bundle`, then gpu-bundle/run.py")

    # Leave by an exception, so that the children end and the weights are removed.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with (
        tempfile.TemporaryDirectory() as scratch,
        tempfile.TemporaryDirectory(dir=scratch_parent()) as weights,
        Runner(plans[args.device], args.out, Path(scratch)) as runner,
    ):
        subprocess.check_call(["tar", "-xzf", BUNDLE / "bin.tar.gz", "-C", scratch])
        bench = benchmark.Benchmark(runner, Path(weights), Path(scratch, "packages"))
        checks.describe_machine(runner)
        # What is not timed may share the machine.
        runner.together(*checks.tests(runner), bench.make_weights, bench.unpack_deepspeed)
        runner.together(*checks.sanitizers(runner))
        bench.run()
        runner.results.finished = True
    print(f"wrote {runner.report_path}")
    return int(runner.results.failed)


if __name__ == "__main__":
    sys.exit(main())
