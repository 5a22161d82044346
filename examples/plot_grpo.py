"""Draws the curve.json that grpo.py writes, as an SVG on standard output."""

import json
import math
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

WIDTH, HEIGHT, TOP = 300, 200, 40
BLUE, ORANGE = "#1f62a8", "#b85400"

Points = list[tuple[float, float]]


def panel(
    title: str,
    lines: list[tuple[str, str, Points]],
    ticks: dict[float, str],
    scale: Callable[[float], float] = float,
) -> Iterator[str]:
    """`lines` have a name, a colour and points. `ticks` label the y axis and set its range."""
    last = int(max(step for _, _, points in lines for step, _ in points))
    low, high = scale(min(ticks)), scale(max(ticks))

    def x(step: float) -> float:
        return round(WIDTH * step / last, 1)

    def y(value: float) -> float:
        return round(HEIGHT * (high - scale(max(value, min(ticks)))) / (high - low), 1)

    yield f'<text y="-16" font-weight="bold">{title}</text>'
    for value, label in ticks.items():
        yield f'<path d="M0 {y(value)}h{WIDTH}" stroke="#ddd"/>'
        yield f'<text x="-8" y="{y(value) + 4}" text-anchor="end">{label}</text>'
    for tick in range(0, last + 1, max(1, last // 6)):
        yield f'<text x="{x(tick)}" y="{HEIGHT + 18}" text-anchor="middle">{tick}</text>'
    yield f'<text x="{WIDTH / 2}" y="{HEIGHT + 36}" text-anchor="middle">optimizer step</text>'
    for row, (name, colour, points) in enumerate(lines):
        path = " ".join(f"{x(step)},{y(value)}" for step, value in points)
        yield f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="1.5"/>'
        for step, value in points:
            yield f'<circle cx="{x(step)}" cy="{y(value)}" r="2.5" fill="{colour}"/>'
        place = f'x="{WIDTH}" y="{HEIGHT - 24 + 16 * row}" text-anchor="end"'
        yield f'<text {place} fill="{colour}">{name}</text>'


def draw(curve: dict[str, list[dict[str, float]]]) -> str:
    def line(part: str, key: str) -> Points:
        return [(point["step"], point[key]) for point in curve[part]]

    rewards = [
        ("training batch", ORANGE, line("train", "reward")),
        ("held out", BLUE, line("held_out", "reward")),
    ]
    gaps = [
        ("worst token", ORANGE, line("train", "gap_max")),
        ("mean", BLUE, line("train", "gap_mean")),
    ]
    worst = max(1e-3, *(point["gap_max"] for point in curve["train"]))
    decades = {10.0**power: f"1e{power}" for power in range(-8, math.ceil(math.log10(worst)) + 1)}
    panels = [
        panel("Reward", rewards, {quarter / 4: f"{quarter / 4:g}" for quarter in range(5)}),
        panel("Logprob gap between trainer and rollout", gaps, decades, math.log10),
    ]
    size = f'width="{2 * WIDTH + 140}" height="{HEIGHT + TOP + 50}"'
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">',
        f'<rect {size} fill="white"/>',
    ]
    for column, drawn in enumerate(panels):
        parts += [f'<g transform="translate({50 + column * (WIDTH + 70)} {TOP})">', *drawn, "</g>"]
    return "\n".join([*parts, "</svg>"])


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit("usage: plot_grpo.py CURVE.json > CURVE.svg")
    print(draw(json.loads(Path(sys.argv[1]).read_text())))
