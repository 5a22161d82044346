"""Has each kernel of a few steps timed, by Rollick and then by torch."""

import json
from pathlib import Path
from typing import Any

from .plan import Step
from .results import KernelTime
from .runner import Runner, json_lines, python

ROLLICK_SECONDS, TORCH_SECONDS = 30, 45


def kernel_time(kernel: Any) -> KernelTime:
    name, way = kernel["kernel"], f"{kernel['blocks']:,} blocks"
    if product := kernel["product"]:
        way = f"{name.removeprefix('matmul_')} {product['cut']}, {way}"
        kind = "experts" if product["cut"] == "routed" else "product"
        name = f"{kind} {product['inputs']:,} to {product['outputs']:,}, {product['epilogue']}"
    return KernelTime(name, way, kernel["launches"], kernel["seconds"])


def time_kernels(runner: Runner, folders: list[Path]) -> None:
    """Each folder is named for its shape."""
    plan, asked, times = runner.plan, [], []
    steps = [f"--step={json.dumps(step._asdict())}" for step in plan.steps]
    for folder in folders:
        command: list[str | Path] = [runner.bin / "rollick", "kernels", folder, *steps]
        command += ["--device", plan.device]
        stage = runner.run(f"kernels, {folder.name}", command, ROLLICK_SECONDS)
        for line in (line for line in json_lines(stage) if "step" in line):
            step, own = Step(**line["step"]), list(map(kernel_time, line["kernels"]))
            runner.results.kernels[folder.name, step] = own
            asked += [(folder.name, step, kernel) for kernel in line["kernels"]]
            times += own
        runner.record(stage)
    if not asked:
        return
    path = runner.scratch / "kernels.json"
    path.write_text(json.dumps(asked))
    command = python("bundle.counterparts", plan.device, path)
    stage = runner.run("kernels, torch's counterparts", command, TORCH_SECONDS)
    for line in json_lines(stage):
        times[line["index"]].torch_seconds = line["seconds"]
    runner.record(stage)
