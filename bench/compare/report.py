"""The results as Markdown and as JSON."""

import dataclasses
import json
from collections.abc import Callable

from .models import RANDOM
from .results import REFUSED, REPEAT_WITHIN, ROLLICK, Results, Spread
from .workloads import TARGETS

NOTABLE_DISTURBANCE = 0.05


def figure(spread: Spread | None, show: Callable[[float], str]) -> str:
    if not spread:
        return "none"
    middle, low, high = map(show, spread)
    return middle if spread.low == spread.high else f"{middle} ({low} to {high})"


def rate_cell(results: Results, engine: str, workload: str) -> str:
    if engine in results.refusals:
        return REFUSED
    rate = results.rate(engine, workload)
    text = figure(rate, lambda value: f"{value:.0f}" if value >= 100 else f"{value:.1f}")
    if results.failed(engine, workload):
        return f"{text}, then failed" if rate else "failed"
    return text if rate else "not run"


def verdict(results: Results, workload: str) -> str:
    ratio, share, target = results.ratio(workload), results.share(workload), TARGETS[workload]
    # A peer that failed might have been the fastest.
    failed = any(results.failed(engine, workload) for engine in [ROLLICK, *results.peers])
    if results.smoke or failed or not (ratio and share):
        return "unknown"
    met = {"ratio": ratio.median >= target.ratio, "share": share.median >= target.share}
    missed = " and ".join(name for name in met if not met[name])
    return f"no: {missed}" if missed else "yes"


def row(results: Results, workload: str) -> list[str]:
    target = TARGETS[workload]
    return [
        f"`{workload}`",
        *(rate_cell(results, engine, workload) for engine in [ROLLICK, *results.peers]),
        figure(None if results.smoke else results.ratio(workload), "{:.2f}x".format),
        figure(results.share(workload), "{:.0%}".format),
        f"{target.ratio:.1f}x, {target.share:.0%}",
        verdict(results, workload),
    ]


def notes(results: Results) -> list[str]:
    rounds = max((run.round for run in results.runs), default=0)
    lines = [
        f"Figures are medians (and ranges) of {rounds} round{'s' * (rounds != 1)}. A ratio is over"
        " the fastest peer of the same round.",
        "Every peer that runs the model did so in the first round. Later rounds repeated a peer on"
        f" a workload only if it came within {REPEAT_WITHIN} times of the fastest peer there.",
        "Peers: " + ", ".join(f"{peer} {version}" for peer, version in results.peers.items()) + ".",
    ]
    lines += [f"{peer} {REFUSED}: {cause}." for peer, cause in results.refusals.items()]
    if results.model in RANDOM:
        lines.append("Random weights give nearly flat logits, the worst case for top-p.")
    if results.smoke:
        lines.append("**A smoke test: the peers ran tiny workloads, so their rates mean nothing.**")
    worst = max(results.runs, key=lambda run: run.disturbance, default=None)
    if worst and worst.disturbance > NOTABLE_DISTURBANCE:
        lines.append(
            f"**The machine was not quiet:** other programs took up to {worst.disturbance:.0%} of"
            f" the cores ({worst.engine}, round {worst.round})."
        )
    return lines + [
        f"**{run.engine} failed** on `{run.workload}` in round {run.round}: {run.failure}"
        for run in results.runs
        if run.failure
    ]


def markdown(results: Results) -> str:
    head = ["workload", ROLLICK, *results.peers]
    head += ["over the fastest peer", "share of the limit", "targets", "met"]
    rows = [head, ["---"] * len(head), *(row(results, name) for name in results.workloads)]
    lines = [f"{results.model} on {results.machine}, in tokens per second:", ""]
    lines += [f"| {' | '.join(cells)} |" for cells in rows]
    return "\n".join([*lines, "", *(f"- {note}" for note in notes(results)), ""])


def as_json(results: Results) -> str:
    def plain(spread: Spread | None) -> dict[str, float] | None:
        return spread._asdict() if spread else None

    engines = [ROLLICK, *results.peers]
    summary = {
        name: {
            "rates": {engine: plain(results.rate(engine, name)) for engine in engines},
            "failed": [engine for engine in engines if results.failed(engine, name)],
            "ratio": plain(None if results.smoke else results.ratio(name)),
            "share": plain(results.share(name)),
            "target": TARGETS[name]._asdict(),
            "met": verdict(results, name),
        }
        for name in results.workloads
    }
    return json.dumps({**dataclasses.asdict(results), "summary": summary}, indent=2) + "\n"
