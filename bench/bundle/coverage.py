"""Which paths through the kernels ran, and which should have."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

# Those that no step launches: they measure the GPU's ceilings, or take in new weights.
NOT_IN_A_STEP = {"ceilings.cu", "digest.cu", "pack.cu"}
ADAPTER = "adapter"
EPILOGUES = ["store", "add", "rotate", "silu", "gelu", ADAPTER]
# The cuts that a dense product takes in each tile. `matmul_16` is also `sliced`, but only for
# 14,721 to 16,256 outputs on an H100.
CUTS = {
    "matmul_16": ["whole", "split"],
    "matmul_64": ["whole", "split", "sliced"],
    "matmul_128": ["whole"],
    "matmul_128_sliced": ["sliced"],
}
ROUTED_TILES, ROUTED_EPILOGUES = ["matmul_16", "matmul_64", "matmul_128"], ["store", "silu"]


class Route(NamedTuple):
    """A kernel, or one way through a product's."""

    kernel: str
    cut: str = ""
    epilogue: str = ""


class Coverage(NamedTuple):
    ran: set[Route]
    required: set[Route]

    @property
    def missing(self) -> list[str]:
        return [" ".join(route).strip() for route in sorted(self.required - self.ran)]


def required(kernels: Path) -> set[Route]:
    """The names come from the sources, so a new kernel is required at once."""
    sources = (path.read_text() for path in kernels.glob("*.cu") if path.name not in NOT_IN_A_STEP)
    names = re.findall(r"^KERNEL\((\w+)", "\n".join(sources), re.MULTILINE)
    return {
        *map(Route, names),
        *(Route(tile, cut, end) for tile in CUTS for cut in CUTS[tile] for end in EPILOGUES),
        *(Route(tile, "routed", end) for tile in ROUTED_TILES for end in ROUTED_EPILOGUES),
    }


def ran(launch_log: Iterable[str]) -> set[Route]:
    routes = set()
    for variant in map(json.loads, launch_log):
        routes.add(Route(variant["kernel"]))
        if product := variant["product"]:
            epilogues = [product["epilogue"], *[ADAPTER] * product["has_adapters"]]
            routes |= {Route(variant["kernel"], product["cut"], end) for end in epilogues}
    return routes
