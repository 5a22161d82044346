"""The ways in which Rollick runs."""

from typing import NamedTuple


class Variant(NamedTuple):
    precision: str
    speculation: str

    @property
    def title(self) -> str:
        suffix = {"auto": "", "lookup": ", lookup only", "off": ", no speculation"}
        return f"Rollick {self.precision}{suffix[self.speculation]}"

    @property
    def options(self) -> list[str]:
        return ["--precision", self.precision, "--speculation", self.speculation]


# In the order of their turns, which puts `fast` between its baseline and the likeliest rival.
VARIANTS = {
    "exact-off": Variant("exact", "off"),
    "exact": Variant("exact", "auto"),
    "fast-lookup": Variant("fast", "lookup"),
    "fast-off": Variant("fast", "off"),
    "fast": Variant("fast", "auto"),
}
USUAL = ["exact", "fast-off", "fast"]
