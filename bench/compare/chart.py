"""Draws results.json as a panel of bars for each workload, and one for the errors."""

import json
import math
import sys
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from .results import REFUSED

ACCENT, PALE, GREY = "#2563eb", "#93b4f5", "#b4bcc8"
STYLE = {
    "font.size": 9,
    # Text stays text, and the same results give the same file.
    "svg.fonttype": "none",
    "svg.hashsalt": "rollick",
}


def colour(engine: str, results: dict[str, Any]) -> str:
    if engine not in results["variants"]:
        return GREY
    _, speculation = results["variants"][engine]
    return ACCENT if speculation == "auto" else PALE


def frame(axes: Any, title: str, engines: list[str]) -> None:
    axes.set_title(title, loc="left", fontsize=10, fontweight="bold")
    axes.set(ylim=(len(engines) - 0.5, -0.5), xticks=[])
    axes.set_yticks(range(len(engines)), engines)
    axes.minorticks_off()
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def draw_rates(axes: Any, workload: str, results: dict[str, Any]) -> None:
    summary = results["summary"][workload]
    rates = summary["rates"]
    widest = max((rate["high"] for rate in rates.values() if rate), default=1)
    for row, (engine, rate) in enumerate(rates.items()):
        words = [f"{rate['median']:.0f}"] if rate else []
        standing = summary["variants"].get(engine, {})
        if ratio := standing.get("ratio"):
            words.append(f"{ratio['median']:.2f}x")
        if gain := standing.get("speculation"):
            words.append(f"spec. {gain['median']:.2f}x")
        words += ["failed"] * (engine in summary["failed"])
        words += [REFUSED] * (engine in results["refusals"])
        if rate:
            axes.barh(row, rate["median"], 0.7, color=colour(engine, results))
            axes.hlines(row, rate["low"], rate["high"], color="black", linewidth=1)
        end = rate["high"] if rate else 0
        axes.text(end + 0.02 * widest, row, ", ".join(words) or "not run", va="center")
    axes.set_xlim(0, 1.8 * widest)
    frame(axes, workload, list(rates))


def draw_errors(axes: Any, results: dict[str, Any]) -> None:
    errors, floor = results["errors"], 1e-8
    axes.set(xscale="log", xlim=(floor, 1e4))
    for row, (engine, error) in enumerate(errors.items()):
        end = max(error["mean"], floor)
        axes.barh(row, end, 0.7, color=colour(engine, results))
        axes.text(1.4 * end, row, f"{error['mean']:.1e} ({error['worst']:.1e})", va="center")
    frame(axes, "logprob error: mean (worst), log scale", list(errors))


def main(source: str, destination: str) -> None:
    results = json.loads(Path(source).read_bytes())
    panels = max(len(results["summary"]) + bool(results["errors"]), 1)
    columns = min(panels, 2)
    rows = math.ceil(panels / columns)
    height = 0.7 + 0.22 * (len(results["variants"]) + len(results["peers"]))
    matplotlib.rcParams.update(STYLE)
    figure = Figure(figsize=(11, 0.6 + height * rows), layout="constrained")
    for number, workload in enumerate(results["summary"], 1):
        draw_rates(figure.add_subplot(rows, columns, number), workload, results)
    if results["errors"]:
        draw_errors(figure.add_subplot(rows, columns, panels), results)
    what = (
        "Tokens per second (median and range), the ratio to the fastest peer, and that to the same"
        " precision without speculation (spec.)"
    )
    where = f"{Path(results['model']).name} on {results['machine']}"
    figure.supxlabel(f"{'A smoke test' if results['smoke'] else what}\n{where}", fontsize=9)
    figure.savefig(destination, metadata={"Date": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
