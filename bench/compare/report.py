"""The results as Markdown and as JSON."""

import dataclasses
import json
from collections.abc import Callable
from typing import Any

from . import targets
from .models import RANDOM
from .results import BF16, REFUSED, REPEAT_WITHIN, Results, Spread

NOTABLE_DISTURBANCE = 0.05
# How each part of a target is shown.
AIMS = {"ratio": "{:.1f}x", "speculation": "{:.2f}x by speculation", "share": "{:.0%}"}


def figure(spread: Spread | None, show: Callable[[float], str]) -> str:
    if not spread:
        return "none"
    middle, low, high = map(show, spread)
    return middle if spread.low == spread.high else f"{middle} ({low} to {high})"


def table(head: list[str], rows: list[list[str]]) -> list[str]:
    return [*(f"| {' | '.join(cells)} |" for cells in [head, ["---"] * len(head), *rows]), ""]


def rate_cell(results: Results, engine: str, workload: str) -> str:
    if engine in results.refusals:
        return REFUSED
    rate = results.rate(engine, workload)
    text = figure(rate, lambda value: f"{value:.0f}" if value >= 100 else f"{value:.1f}")
    if results.failed(engine, workload):
        return f"{text}, then failed" if rate else "failed"
    return text if rate else "not run"


def error_cells(results: Results, engine: str) -> list[str]:
    if error := results.errors.get(engine):
        return [f"{error.mean:.1e}", f"{error.worst:.1e}", str(error.tokens)]
    return ["failed" if engine in results.error_failures else "none"] * 3


def engine_table(results: Results) -> list[str]:
    head = ["engine", *(f"`{name}`" for name in results.workloads)]
    rows = [
        [engine, *(rate_cell(results, engine, name) for name in results.workloads)]
        for engine in results.engines
    ]
    if BF16 in results.errors:
        rows.append([BF16, *[""] * len(results.workloads)])
    if results.errors or results.error_failures:
        head += ["mean error", "worst error", "tokens compared"]
        rows = [[*cells, *error_cells(results, cells[0])] for cells in rows]
    return table(head, rows)


def figures(results: Results, engine: str, workload: str) -> dict[str, Spread | None]:
    """By the names of a target's parts."""
    return {
        "ratio": None if results.smoke else results.ratio(engine, workload),
        "speculation": None if results.smoke else results.speculation(engine, workload),
        "share": results.share(engine, workload),
    }


def aims(results: Results, engine: str, workload: str) -> dict[str, float]:
    variant, bf16 = results.variants[engine], results.has_bf16_rival(workload)
    target = targets.target(variant, results.model, workload, bf16)._asdict()
    if results.baseline(engine) is None:
        del target["speculation"]
    return {name: aim for name, aim in target.items() if aim is not None}


def verdict(results: Results, engine: str, workload: str) -> str:
    if not (wanted := aims(results, engine, workload)):
        return "no target"
    measured = figures(results, engine, workload)
    if results.smoke or results.failed(engine, workload):
        return "unknown"
    # A peer that failed might have been the fastest.
    if any(results.failed(peer, workload) for peer in results.peers):
        measured["ratio"] = None
    met = {name: got.median >= aim for name, aim in wanted.items() if (got := measured[name])}
    if missed := " and ".join(name for name in met if not met[name]):
        return f"no: {missed}"
    return "yes" if len(met) == len(wanted) else "unknown"


def target_row(results: Results, engine: str, workload: str) -> list[str]:
    measured, wanted = figures(results, engine, workload), aims(results, engine, workload)
    return [
        f"`{workload}`",
        engine,
        figure(measured["ratio"], "{:.2f}x".format),
        figure(measured["speculation"], "{:.2f}x".format),
        figure(measured["share"], "{:.0%}".format),
        ", ".join(AIMS[name].format(aim) for name, aim in wanted.items()) or "none",
        verdict(results, engine, workload),
    ]


def target_table(results: Results) -> list[str]:
    head = ["workload", "engine", "over the fastest peer", "over no speculation"]
    head += ["share of the limit", "targets", "met"]
    rows = [
        target_row(results, engine, name)
        for name in results.workloads
        for engine in results.variants
    ]
    return table(head, rows) if rows else []


def speed_notes(results: Results) -> list[str]:
    if not results.runs:
        return []
    rounds = max(run.round for run in results.runs)
    lines = [
        f"Rates are medians (and ranges) of {rounds} round{'s' * (rounds != 1)}. A ratio is within"
        " one round."
    ]
    if results.peers:
        lines.append(
            "Every peer that runs the model did so in the first round. Later rounds repeated a peer"
            f" on a workload only if it came within {REPEAT_WITHIN} times of the fastest peer"
            " there. No peer speculates."
        )
    if names := [f"`{name}`" for name in results.workloads if results.has_bf16_rival(name)]:
        lines.append(f"The fastest peer computes in bf16 on {', '.join(names)}.")
    if "tail" in results.workloads:
        lines.append(
            "`tail` counts the tokens that each engine made. Its limit is that of plain decoding,"
            " so a share may pass 100%."
        )
    if results.model in RANDOM:
        lines.append("Random weights give nearly flat logits, the worst case for top-p.")
    if results.smoke:
        lines.append("**A smoke test: the peers ran tiny workloads, so their rates mean nothing.**")
    worst = max(results.runs, key=lambda run: run.disturbance)
    if worst.disturbance > NOTABLE_DISTURBANCE:
        lines.append(
            f"**The machine was not quiet:** other programs took up to {worst.disturbance:.0%} of"
            f" the cores ({worst.engine}, round {worst.round})."
        )
    return lines + [
        f"**{run.engine} failed** on `{run.workload}` in round {run.round}: {run.failure}"
        for run in results.runs
        if run.failure
    ]


def error_notes(results: Results) -> list[str]:
    lines = []
    if results.errors:
        lines.append(
            "An error is that of an engine's logprobs of the tokens that it sampled, at temperature"
            " 1 without truncation, against transformers in f32 on the same tokens."
        )
    if (ours := results.bf16_tokens) and (theirs := results.errors[BF16].mean):
        ratio = results.errors[ours].mean / theirs
        line = f"{BF16} scored the tokens of {ours}, whose mean error is {ratio:.2g} times as large"
        if results.variants[ours].precision == "fast" and not results.smoke:
            outcome = "met" if ratio < targets.ERROR_RATIO else "missed"
            line += f" (target: under {targets.ERROR_RATIO}, {outcome})"
        lines.append(f"{line}.")
    return lines + [
        f"**{engine} failed** to give logprobs: {cause}"
        for engine, cause in results.error_failures.items()
    ]


def markdown(results: Results) -> str:
    notes = [*speed_notes(results), *error_notes(results)]
    if versions := ", ".join(f"{peer} {version}" for peer, version in results.peers.items()):
        notes.append(f"Peers: {versions}.")
    notes += [f"{peer} {REFUSED}: {cause}." for peer, cause in results.refusals.items()]
    notes += [f"{what} was skipped: {cause}." for what, cause in results.skipped.items()]
    unit = ", in tokens per second" * bool(results.workloads)
    lines = [f"{results.model} on {results.machine}{unit}:", ""]
    lines += [*engine_table(results), *target_table(results)]
    return "\n".join([*lines, *(f"- {note}" for note in notes), ""])


def as_json(results: Results) -> str:
    def plain(spread: Spread | None) -> dict[str, float] | None:
        return spread._asdict() if spread else None

    def standing(engine: str, workload: str) -> dict[str, Any]:
        return {
            **{name: plain(got) for name, got in figures(results, engine, workload).items()},
            "target": aims(results, engine, workload),
            "met": verdict(results, engine, workload),
        }

    summary = {
        name: {
            "rates": {engine: plain(results.rate(engine, name)) for engine in results.engines},
            "failed": [engine for engine in results.engines if results.failed(engine, name)],
            "variants": {engine: standing(engine, name) for engine in results.variants},
        }
        for name in results.workloads
    }
    return json.dumps({**dataclasses.asdict(results), "summary": summary}, indent=2) + "\n"
