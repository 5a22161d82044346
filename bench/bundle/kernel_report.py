"""The report's sections on the kernels: their errors, which of them ran, and their times."""

from collections.abc import Iterator

from .coverage import EPILOGUES, Coverage, Route
from .markdown import table
from .results import KernelTime, Results

ERRORS = ["mean logprob", "worst logprob", "nucleus", "router"]
ACCURACY = """\
Errors against transformers in f32: Rollick's, and in brackets those of transformers in bf16.
`nucleus` is the probability that only one side's top-p keeps. `router` is the worst gap between a
chosen expert's logit and the right one's, over the spread of the logits."""

CUTS = """\
What ran in the checks that passed. A `whole` product has one slice of inputs, a `sliced` one sums
several in one block, a `split` one gives each a block, and a `routed` one is the experts'."""

TIMES = """\
Microseconds for all of a step's launches of a kernel, and in brackets for torch's counterpart. A
column is a decode step of so many rows at so long a context, or a prefill. torch's products have no
norm and no epilogue. Its attention includes `merge_segments`, and shares no group's prompt."""


def sections(results: Results) -> Iterator[str]:
    if results.errors:
        yield from ["## Accuracy", ACCURACY, errors(results)]
    if results.coverage:
        yield from ["## Kernels that were checked", CUTS, *coverage(results.coverage)]
    if results.kernels:
        yield from ["## Times of kernels", TIMES]
    for shape in dict.fromkeys(shape for shape, _ in results.kernels):
        yield from [f"### {shape}", times(results, shape)]


def errors(results: Results) -> str:
    def row(name: str) -> list[str]:
        found = results.errors[name]
        return [
            name,
            *("{:.1e} ({:.1e})".format(*found[of]) if of in found else "" for of in ERRORS),
        ]

    names = [name for name in results.plan.checked if name in results.errors]
    return table(["model", *ERRORS], map(row, names))


def coverage(found: Coverage) -> list[str]:
    def mark(route: Route) -> str:
        return "ran" if route in found.ran else "**no**" if route in found.required else ""

    routes = sorted(found.ran | found.required)
    tiles = dict.fromkeys((route.kernel, route.cut) for route in routes if route.cut)
    rows = [[*tile, *(mark(Route(*tile, end)) for end in EPILOGUES)] for tile in tiles]
    names = [f"`{route.kernel}`: {mark(route)}" for route in routes if not route.cut]
    return [", ".join(names) + ".", table(["tile", "cut", *EPILOGUES], rows)]


def times(results: Results, shape: str) -> str:
    steps = {step: kernels for (own, step), kernels in results.kernels.items() if own == shape}

    def cell(time: KernelTime) -> str:
        theirs = "" if time.torch_seconds is None else f" ({1e6 * time.torch_seconds:,.0f})"
        return f"**{1e6 * time.seconds:,.0f}**{theirs}<br>{time.launches} of {time.way}"

    def row(name: str) -> list[str]:
        columns = ([cell(time) for time in step if time.name == name] for step in steps.values())
        return [name, *map("<br>".join, columns)]

    names = dict.fromkeys(time.name for step in steps.values() for time in step)
    sums = [f"**{1e6 * sum(time.seconds for time in step):,.0f}**" for step in steps.values()]
    return table(["kernel", *(step.label for step in steps)], [*map(row, names), ["sum", *sums]])
