"""Pieces of Markdown."""

from collections.abc import Iterable, Sequence


def block(lines: Iterable[str]) -> str:
    return "\n".join(["````text", *lines, "````"])


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(cells: Sequence[str]) -> str:
        return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"

    return "\n".join(map(line, [header, ["---"] * len(header), *rows]))
