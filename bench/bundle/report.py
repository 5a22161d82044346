"""The results as Markdown."""

import math
import re
import statistics
from collections.abc import Iterable, Sequence

from . import kernel_report
from .markdown import block, table
from .plan import (
    BANDWIDTH_TARGET,
    BENCHMARKED,
    DEEPSPEED,
    DENSE,
    LARGE,
    ROLLICK,
    SPEEDUP_TARGET,
    SPEEDUP_WORKLOAD,
    UPDATE_TARGET_SECONDS,
    Job,
    peers_of,
)
from .results import Results, Stage

NOT_RUN = "not run"
EXCERPT_LINES = 40
REMARKS = re.compile(r"(?:SKIPPED |\bskipped: ).*")
# The last word of libtest, pytest and compute-sanitizer.
SUMMARIES = re.compile(
    r"(?<=^test result: ).*?(?=; \d+ measured)|^\d+ (?:passed|failed).*(?= in )|\w+ SUMMARY: .*",
    re.MULTILINE,
)

NO_GPU = """\
**This was no GPU run.** The kernels ran on the emulator and the peers on the CPU, and tiny models
stood in for the shapes that are named here. It shows that the bundle works: its speeds mean
nothing, and it judges no target. `single-long` and `grpo-large` are left out as too slow, and
DeepSpeed's graph paths need a GPU."""

METHOD = """\
Figures are tokens a second, from one timed run each; `prefill` counts prompt tokens, and the others
new ones. Every engine has the same random bf16 weights, and samples at temperature 1 with top-p
0.95, no top-k and no EOS. **Random weights give nearly flat logits, the worst case for top-p.**

Loading and graph capture are outside the time. Only Rollick also returns logprobs. A peer takes one
length a call, so its `ragged` is the faster of two layouts: a call for each length, or one call
padded to the longest, in which only the tokens asked for count. DeepSpeed runs without its injected
kernels and shared prefill. Ratios and shares are those of Rollick's fastest way; a `*` marks a
ratio to an incomplete set of peers."""


def render(results: Results) -> str:
    parts = ["# Rollick's CUDA back end"]
    if not results.plan.on_gpu:
        parts.append(NO_GPU)
    parts.append(outcome(results))
    if results.plan.on_gpu:
        parts += ["## Targets", targets(results)]
    parts += ["## Machine", table(["part", "found"], results.machine.items())]
    parts += ["## Stages", stages(results.stages)]
    if lines := [line for stage in results.stages for line in REMARKS.findall(stage.output)]:
        parts += ["The tests remarked:", block(lines)]
    parts += kernel_report.sections(results)
    if results.rates or results.excuses:
        parts += ["## Workloads", METHOD]
        for shape in BENCHMARKED:
            parts += [f"### {shape}", *benchmark(results, shape)]
    if results.update_seconds:
        times = ", ".join(f"{seconds:.3f}" for seconds in results.update_seconds)
        parts += ["## Updates", f"All the {LARGE} shape's weights, from a live model: {times} s."]
    for stage in results.stages:
        if stage.failed:
            parts += [f"## {stage.status}: {stage.name}", excerpt(stage.output)]
    return "\n\n".join(parts) + "\n"


def outcome(results: Results) -> str:
    failed = [stage.name for stage in results.stages if stage.failed]
    state = "The run took" if results.finished else "**The run has not finished**, after"
    verdict = f"**Failed:** {'; '.join(failed)}." if failed else "No stage failed."
    return f"{state} {results.seconds:.0f} s. {verdict}"


def targets(results: Results) -> str:
    rows = [
        [
            f"`{SPEEDUP_WORKLOAD}`, {shape}: {SPEEDUP_TARGET:.0f}x DeepSpeed's best sampled path",
            ratio(results, shape, list(DEEPSPEED), SPEEDUP_WORKLOAD),
            results.speedup_verdict(shape, SPEEDUP_WORKLOAD),
        ]
        for shape in DENSE
    ]
    share, updates = results.bandwidth_share(), results.update_seconds
    of = f"of {results.gigabytes_per_second:,.0f} GB/s"
    rows += [
        [
            f"`single`, {LARGE}: {BANDWIDTH_TARGET:.0%} of memory bandwidth",
            NOT_RUN if share is None else f"{floor(share, 3):.1%} {of}",
            results.bandwidth_verdict(),
        ],
        [
            f"an update, {LARGE}: under {UPDATE_TARGET_SECONDS:.0f} s",
            f"{floor(statistics.median(updates), 3):.3f} s" if updates else NOT_RUN,
            results.update_verdict(),
        ],
    ]
    return table(["target", "measured", "verdict"], rows)


def stages(stages: Iterable[Stage]) -> str:
    def row(stage: Stage) -> list[str]:
        notes = filter(None, [*SUMMARIES.findall(stage.output), stage.note])
        return [stage.name, stage.status, f"{stage.seconds:.0f}", "; ".join(notes)]

    return table(["stage", "result", "seconds", "notes"], map(row, stages))


def benchmark(results: Results, shape: str) -> list[str]:
    peers, rivals = peers_of(shape), {"DeepSpeed's best": list(DEEPSPEED)} if shape in DENSE else {}
    rivals["the best peer"] = peers

    def rate(job: Job) -> str:
        if job in results.rates:
            return f"{results.rates[job]:,.0f}"
        return results.excuses.get(job, NOT_RUN)

    def column(workload: str) -> list[str]:
        cells = [rate(Job(shape, engine, workload)) for engine in (*ROLLICK, *peers)]
        cells += [ratio(results, shape, engines, workload) for engines in rivals.values()]
        if not (best := results.best(shape, ROLLICK, workload)):
            return [*cells, NOT_RUN, NOT_RUN]
        limit = results.limits[best].rate
        return [*cells, f"{limit:,.0f}", f"{results.rates[best] / limit:.0%}"]

    labels = [*ROLLICK, *peers, *(f"**Rollick / {name}**" for name in rivals)]
    labels += ["the limit", "**Rollick's share of it**"]
    workloads = results.plan.workloads
    rows = zip(labels, *map(column, workloads), strict=True)
    parts = [table(["engine", *(f"`{workload}`" for workload in workloads)], rows)]
    ceilings = {
        job.engine: f"{limit.gflops:,.0f} GFLOP/s and {limit.gigabytes_per_second:,.1f} GB/s"
        for job, limit in results.limits.items()
        if job.shape == shape
    }
    if ceilings:
        readings = "; ".join(ceilings.values())
        parts.append(f"The ceilings of Rollick's runs, for `mma.sync` and reads: {readings}.")
    return parts


def ratio(results: Results, shape: str, peers: Sequence[str], workload: str) -> str:
    speedup = results.speedup(shape, peers, workload)
    if speedup is None:
        return NOT_RUN
    return f"{floor(speedup, 2):.2f}x" + ("" if results.all_ran(shape, peers, workload) else "*")


def floor(value: float, digits: int) -> float:
    """A near miss must not print as the target."""
    scale: int = 10**digits
    return math.floor(value * scale + 1e-9) / scale


def excerpt(output: str) -> str:
    lines = [line[:300] for line in output.splitlines() if line.strip()]
    earlier, last = lines[:-EXCERPT_LINES], lines[-EXCERPT_LINES:]
    # A test's panic is printed when it happens, and may lie far from the end.
    panics = [earlier[at : at + 3] for at, line in enumerate(earlier) if " panicked at " in line]
    return block([*(line for panic in panics[:10] for line in [*panic, "..."]), *last])
