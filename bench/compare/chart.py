"""Draws results.json as a panel of bars for each workload."""

import json
import math
import sys
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from .results import REFUSED, ROLLICK

ACCENT, GREY = "#2563eb", "#b4bcc8"
STYLE = {
    "font.size": 9,
    # Text stays text, and the same results give the same file.
    "svg.fonttype": "none",
    "svg.hashsalt": "rollick",
}


def draw_panel(axes: Any, workload: str, summary: dict[str, Any], refusals: list[str]) -> None:
    rates = summary["rates"]
    widest = max((rate["high"] for rate in rates.values() if rate), default=1)
    for row, (engine, rate) in enumerate(rates.items()):
        words = [f"{rate['median']:.0f}"] if rate else []
        words += ["failed"] * (engine in summary["failed"])
        words += [REFUSED] * (engine in refusals)
        if rate:
            axes.barh(row, rate["median"], 0.7, color=ACCENT if engine == ROLLICK else GREY)
            axes.hlines(row, rate["low"], rate["high"], color="black", linewidth=1)
        end = rate["high"] if rate else 0
        axes.text(end + 0.02 * widest, row, ", ".join(words) or "not run", va="center")
    lead = f": {summary['ratio']['median']:.2f}x the fastest peer" if summary["ratio"] else ""
    axes.set_title(workload + lead, loc="left", fontsize=10, fontweight="bold")
    axes.set(xlim=(0, 1.15 * widest), ylim=(len(rates) - 0.5, -0.5), xticks=[])
    axes.set_yticks(range(len(rates)), list(rates))
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def main(source: str, destination: str) -> None:
    results = json.loads(Path(source).read_bytes())
    panels = results["summary"]
    columns = min(len(panels), 2)
    rows = math.ceil(len(panels) / columns)
    matplotlib.rcParams.update(STYLE)
    figure = Figure(figsize=(8, 0.4 + 1.9 * rows), layout="constrained")
    for number, (workload, summary) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, number)
        draw_panel(axes, workload, summary, list(results["refusals"]))
    what = "A smoke test" if results["smoke"] else "Tokens per second (median and range)"
    figure.supxlabel(f"{what}: {Path(results['model']).name} on {results['machine']}", fontsize=9)
    figure.savefig(destination, metadata={"Date": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
