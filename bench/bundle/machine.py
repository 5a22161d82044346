"""Prints facts about the machine as lines of JSON, so that a crash keeps the earlier ones."""

import json
import os
import platform
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import torch

from .timing import least_seconds


def say(name: str, value: str | float) -> None:
    print(json.dumps({name: value}))


def describe_gpu() -> None:
    query = "--query-gpu=name,memory.total,compute_cap,driver_version"
    gpus = subprocess.check_output(["nvidia-smi", query, "--format=csv,noheader"], text=True)
    say("GPU, memory, capability, driver", "; ".join(gpus.splitlines()))

    # A second opinion on the ceilings that Rollick measures for itself.
    source = torch.randn(1 << 29, device="cuda")
    copy = torch.empty_like(source)
    bandwidth = 2 * source.nbytes / least_seconds(lambda: copy.copy_(source), "cuda") / 1e9
    say("gigabytes_per_second", bandwidth)
    matrix = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
    tflops = 2 * len(matrix) ** 3 / least_seconds(lambda: matrix @ matrix, "cuda") / 1e12
    say("measured by torch", f"{bandwidth:,.0f} GB/s in a copy, {tflops:,.0f} bf16 TFLOP/s")


def main(device: str) -> None:
    names = (
        line for line in Path("/proc/cpuinfo").read_text().splitlines() if "model name" in line
    )
    cpu = next(names, platform.machine()).split(": ")[-1]
    gib = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    say("host", f"{cpu}, {len(os.sched_getaffinity(0))} threads, {gib:.0f} GiB")
    say("system", f"{platform.platform()}, Python {platform.python_version()}")
    say("packages", ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers")))
    if device == "cuda":
        describe_gpu()


if __name__ == "__main__":
    main(*sys.argv[1:])
