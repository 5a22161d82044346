"""The stages that are not the benchmark: the machine, the tests and compute-sanitizer."""

import os
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path

from .results import Stage, Status
from .runner import BUNDLE, Runner, json_lines, python

MACHINE_SECONDS, TEST_SECONDS, SANITIZER_SECONDS = 60, 110, 45
# Each test starts engines of its own, and on a GPU they all take turns.
TEST_THREADS = min(4, len(os.sched_getaffinity(0)))
NEEDS_NETWORK = "test_a_real_model"
SANITIZED = ["ops::", "graphs::every_sampling_setting_takes_the_graph"]


def describe_machine(runner: Runner) -> None:
    stage = runner.run(
        "machine", python("bundle.machine", runner.plan.torch_device), MACHINE_SECONDS
    )
    results = runner.results
    results.machine["Rollick"] = (BUNDLE / "BUILD").read_text()
    for facts in json_lines(stage):
        if "gigabytes_per_second" in facts:
            results.torch_gigabytes_per_second = facts.pop("gigabytes_per_second")
        results.machine |= facts
    runner.record(stage)


def libtest(runner: Runner, binary: str, *filters: str) -> list[str | Path]:
    # Without capture, a run that times out still shows the failures so far.
    return [runner.bin / binary, "--nocapture", f"--test-threads={TEST_THREADS}", *filters]


def test_environment(runner: Runner) -> dict[str, str]:
    return {
        "ROLLICK_BINARY": str(runner.bin / "rollick"),
        "ROLLICK_TEST_DEVICE": runner.plan.device,
        "ROLLICK_REQUIRE_NVRTC": "1",
        # Other packages' plugins cost seconds to import.
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }


def tests(runner: Runner) -> list[Callable[[], None]]:
    def test(name: str, command: list[str | Path], note: str = "") -> None:
        stage = runner.run(name, command, TEST_SECONDS, test_environment(runner))
        stage.note = "; ".join(filter(None, [stage.note, note]))
        runner.record(stage)

    pytest = python("pytest", "tests/test_cuda.py", "-qsrs", "--tb=short", "-pno:cacheprovider")
    pytest += ["-k", f"not {NEEDS_NETWORK}"]
    return [
        partial(test, "rollick-cuda unit tests", libtest(runner, "cuda-tests")),
        partial(test, "engine tests", libtest(runner, "engine-tests")),
        partial(test, "test_cuda.py", pytest, f"`{NEEDS_NETWORK}` needs the network: left out"),
    ]


def sanitizers(runner: Runner) -> list[Callable[[], None]]:
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    sanitizer = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)

    def check(tool: str) -> None:
        name = f"compute-sanitizer {tool}"
        if not runner.plan.on_gpu or not sanitizer:
            why = "it is not installed" if runner.plan.on_gpu else "it needs a GPU"
            return runner.record(Stage(name, Status.SKIPPED, note=why))
        command: list[str | Path] = [sanitizer, "--tool", tool, "--error-exitcode", "9"]
        command += ["--print-limit", "10", *libtest(runner, "engine-tests", *SANITIZED)]
        stage = runner.run(name, command, SANITIZER_SECONDS, test_environment(runner))
        if "Device not supported" in stage.output:
            stage = Stage(name, Status.SKIPPED, stage.seconds, note="it refuses this device")
        runner.record(stage)

    return [partial(check, tool) for tool in ("memcheck", "racecheck")]
