"""What a trainer, or bad luck, does to the pair while it works."""

import random
from collections.abc import Iterator

from soak.model import VERSIONS
from soak.node import Node

EFFECTS = {"abort": ["refuses", "aborts"], "wait": ["refuses"], "keep": ["splits"]}
KINDS = ["kill", "update", *(f"{call} {mode}" for call in ("pause", "sleep") for mode in EFFECTS)]


def inflict_each(rng: random.Random, survivor: Node, victim: Node) -> Iterator[str]:
    """Each kind once, in a random order. Yields after each, so that requests pass in between."""
    for kind in rng.sample(KINDS, len(KINDS)):
        if kind == "kill":
            with victim.fault("disconnects"):
                victim.restart(survivor.version)
        else:
            node, peer = rng.sample([survivor, victim], 2)
            # Transfers fail while the two differ, so every other update brings them together.
            others = [version for version in VERSIONS if version != node.version]
            update(rng, node, peer.version if peer.version in others else rng.choice(others), kind)
        yield kind


def update(rng: random.Random, node: Node, version: str, kind: str) -> None:
    call, _, mode = kind.partition(" ")
    if call == "update":
        node.update(version)
    elif call == "pause":
        with node.fault(*EFFECTS[mode]):
            node.server.ok("/pause", {"mode": mode, "clear_cache": True})
            node.update(version)
            node.server.ok("/resume", {})
    else:
        level = rng.choice([1, 2])
        with node.fault(*EFFECTS[mode], *(["refuses"] if level == 2 else [])):
            node.server.ok("/sleep", {"mode": mode, "level": level})
            node.update(version)
            node.server.ok("/wake_up", {})
