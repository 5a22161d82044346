"""Runs the check of each model at real widths, and then asks whether they left a kernel out."""

from functools import partial

from . import coverage
from .results import Stage, Status
from .runner import Runner, json_lines, python

CHECK_SECONDS = 60
# Each takes up to some 15 GB of the GPU.
AT_ONCE = 3


def check_shapes(runner: Runner) -> None:
    plan, ran = runner.plan, set[coverage.Route]()
    unfinished = []

    def check(name: str) -> None:
        log = runner.scratch / f"{name}.launches"
        log.touch()
        command = python("bundle.accuracy", plan.device, name)
        env = {"ROLLICK_LAUNCH_LOG": str(log), "OMP_NUM_THREADS": "1"}
        stage = runner.run(f"shape: {name}", command, CHECK_SECONDS, env)
        with runner.editing() as results:
            results.errors[name] = {line["of"]: line["errors"] for line in json_lines(stage)}
            # A kernel counts only if its results were found right.
            if stage.status == Status.PASSED:
                ran.update(coverage.ran(log.read_text().splitlines()))
            else:
                unfinished.append(name)
        runner.record(stage)

    runner.together(*(partial(check, name) for name in plan.checked), at_once=AT_ONCE)
    found = runner.results.coverage = coverage.Coverage(ran, coverage.required(runner.kernels))
    note = f"{len(found.required) - len(found.missing)} of {len(found.required)} paths"
    if unfinished:
        note += f", without {'; '.join(unfinished)}"
    status = Status.FAILED if found.missing else Status.PASSED
    output = "\n".join(f"not checked: {route}" for route in found.missing)
    runner.record(Stage("every kernel and tile", status, output=output, note=note))
