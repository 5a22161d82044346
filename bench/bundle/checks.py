"""The machine, the kernels' compilation, the project's own tests and compute-sanitizer."""

import os
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path

from .results import Stage, Status
from .runner import BUNDLE, Runner, json_lines, python

MACHINE_SECONDS, TEST_SECONDS, SANITIZER_SECONDS = 60, 120, 45
# Each test starts engines of its own, and on a GPU they all take turns.
TEST_THREADS = min(4, len(os.sched_getaffinity(0)))
COMPILE = "compile the kernels"
NEEDS_NETWORK = "test_a_real_model"
# The other unit tests use the emulator or the source tree, whatever the device.
UNIT_TESTS = ["nvrtc::", "tiling::", "update::"]
# The engine's tests that take their kind of model from the environment.
BY_MODEL = ["control::", "handoff::", "weights::"]
SANITIZED = ["ops::", "graphs::every_sampling_setting_takes_the_graph"]


def describe_machine(runner: Runner) -> None:
    stage = runner.run(
        "machine", python("bundle.machine", runner.plan.torch_device), MACHINE_SECONDS
    )
    with runner.editing() as results:
        for facts in json_lines(stage):
            if "gigabytes_per_second" in facts:
                results.torch_gigabytes_per_second = facts.pop("gigabytes_per_second")
            results.machine |= facts
    runner.record(stage)


def compile_kernels(runner: Runner) -> None:
    """Once, so that all later processes find them in the cache."""
    command: list[str | Path] = [runner.bin / "rollick", "kernels", "--device", runner.plan.device]
    stage = runner.run(COMPILE, command, MACHINE_SECONDS)
    with runner.editing() as results:
        for facts in json_lines(stage):
            results.machine["Rollick's device"] = facts["device"]
            results.machine["the NVRTC that Rollick loads"] = facts["nvrtc"] or "none"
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
        # With tiny models, torch's threads only wait for each other.
        "OMP_NUM_THREADS": "1",
    }


def tests(runner: Runner) -> list[Callable[[], None]]:
    def test(name: str, command: list[str | Path], note: str = "", **env: str) -> None:
        stage = runner.run(name, command, TEST_SECONDS, test_environment(runner) | env)
        stage.note = "; ".join(filter(None, [stage.note, note]))
        runner.record(stage)

    def pytest(path: Path) -> Callable[[], None]:
        command = python("pytest", path, "-qsrs", "--tb=short", "-pno:cacheprovider")
        note = f"`{NEEDS_NETWORK}` needs the network: left out"
        note *= NEEDS_NETWORK in path.read_text()
        return partial(test, path.name, [*command, "-k", f"not {NEEDS_NETWORK}"], note)

    by_model = libtest(runner, "engine-tests", *BY_MODEL)
    return [
        partial(test, "rollick-cuda unit tests", libtest(runner, "cuda-tests", *UNIT_TESTS)),
        partial(test, "engine tests", libtest(runner, "engine-tests")),
        *(
            partial(test, f"engine tests, {model}", by_model, ROLLICK_TEST_MODEL=model)
            for model in ("mixture", "hybrid")
        ),
        *map(pytest, sorted(BUNDLE.glob("tests/test_*.py"))),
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
