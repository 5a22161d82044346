"""The order of a run's parts. The time may end at any point, so what matters most comes first."""

from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path

from . import checks
from .benchmark import Benchmark
from .kernel_times import time_kernels
from .plan import BENCHMARKED, HYBRID, LARGE, ROLLICK
from .runner import Runner
from .shape_checks import check_shapes

PARTS = ["shapes", "tests", "kernels", "workloads", "update", "peers", "sanitizer"]
# The weights that a part loads.
SHAPES = {
    "kernels": [*BENCHMARKED, HYBRID],
    "workloads": BENCHMARKED,
    "update": [LARGE],
    "peers": BENCHMARKED,
}

Task = Callable[[], None]


def run_parts(runner: Runner, weights: Path, parts: Collection[str]) -> None:
    bench = Benchmark(runner, weights, runner.scratch / "packages")
    shapes = [s for s in runner.plan.shapes if any(s in SHAPES.get(part, []) for part in parts)]

    def of(*tasks: tuple[str, Task]) -> list[Task]:
        return [task for part, task in tasks if part in parts]

    def kernels() -> None:
        time_kernels(runner, [weights / shape for shape in bench.made(shapes)])

    runner.together(
        partial(checks.describe_machine, runner), partial(checks.compile_kernels, runner)
    )
    if any(stage.failed and stage.name == checks.COMPILE for stage in runner.results.stages):
        # Every later stage would spend its time on the same error.
        return

    # What is not timed may share the machine.
    runner.together(
        *of(("shapes", partial(check_shapes, runner)), ("peers", bench.unpack_deepspeed)),
        *of(*(("tests", test) for test in checks.tests(runner))),
        *([partial(bench.make_weights, shapes)] if shapes else []),
    )
    usual, *others = ROLLICK
    for task in of(
        ("kernels", kernels),
        ("workloads", partial(bench.workloads, [usual])),
        ("update", bench.update),
        ("peers", bench.peers_for_the_target),
        ("sanitizer", partial(runner.together, *checks.sanitizers(runner))),
        ("workloads", partial(bench.workloads, others)),
        ("peers", bench.other_peers),
    ):
        task()
