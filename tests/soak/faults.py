"""What a trainer, or bad luck, does to the pair while it works."""

import random
from collections.abc import Iterator

from soak.model import ADAPTERS, MOVING, VERSIONS
from soak.node import LOAD_ROUTES, Node
from soak.traffic import Traffic

EFFECTS = {"abort": ["refuses", "aborts"], "wait": ["refuses"], "keep": ["splits"]}
SGLANG_EFFECTS = {"abort": EFFECTS["abort"], "retract": EFFECTS["keep"]}
KINDS = [
    *("kill", "update", "swap", "unload", "release"),
    *(f"{call} {mode}" for call in ("pause", "sleep") for mode in EFFECTS),
    *(f"pause_generation {mode}" for mode in SGLANG_EFFECTS),
]


def inflict_each(rng: random.Random, traffic: Traffic) -> Iterator[str]:
    """Each kind once, in a random order. Yields what to count, and requests pass meanwhile."""
    survivor, victim = traffic.nodes
    for kind in rng.sample(KINDS, len(KINDS)):
        if kind == "kill":
            with victim.fault("disconnects"):
                victim.restart(survivor.version)
            yield "kills"
        elif kind == "swap":
            # Transfers for that name fail while the two differ.
            for node in rng.sample([survivor, victim], 2):
                other = next(name for name in ADAPTERS if name != node.adapter)
                with traffic.crowding(MOVING):
                    node.load_adapter(other, rng.choice(LOAD_ROUTES))
                yield "adapter swaps"
        elif kind == "unload":
            with traffic.crowding(MOVING):
                for node in (survivor, victim):
                    node.unload_adapter()
                traffic.wait_for(lambda: "refused for its adapter" in traffic.outcomes)
            yield "adapter unloads"
            adapter = rng.choice(ADAPTERS)
            for node in (survivor, victim):
                node.load_adapter(adapter, rng.choice(LOAD_ROUTES))
            yield "adapter loads"
        else:
            node, peer = rng.sample([survivor, victim], 2)
            # Transfers fail while the two differ, so every other update brings them together.
            others = [version for version in VERSIONS if version != node.version]
            traffic.wait_for(node.is_busy)
            update(rng, node, peer.version if peer.version in others else rng.choice(others), kind)
            yield "updates"


def update(rng: random.Random, node: Node, version: str, kind: str) -> None:
    call, _, mode = kind.partition(" ")
    if call == "update":
        node.update(version)
    elif call == "pause":
        with node.fault(*EFFECTS[mode]):
            node.server.ok("/pause", {"mode": mode, "clear_cache": True})
            node.update(version)
            node.server.ok("/resume", {})
    elif call == "pause_generation":
        with node.fault(*SGLANG_EFFECTS[mode]):
            node.server.ok("/pause_generation", {"mode": mode})
            node.server.ok("/flush_cache")
            node.update(version, "/update_weights_from_disk", "model_path")
            node.server.ok("/continue_generation", {})
    elif call == "release":
        with node.fault("splits"):
            node.server.ok("/release_memory_occupation", {})
            node.update(version, "/update_weights_from_disk", "model_path")
            node.server.ok("/resume_memory_occupation", {})
    else:
        level = rng.choice([1, 2])
        with node.fault(*EFFECTS[mode], *(["refuses"] if level == 2 else [])):
            node.server.ok("/sleep", {"mode": mode, "level": level})
            node.update(version)
            node.server.ok("/wake_up", {})
