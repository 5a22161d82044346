"""Checks that a token's bits depend on nothing but its own sequence."""

from collections.abc import Callable
from typing import Any, NamedTuple

from rollick import Completion, Engine, RequestOutput

from .plan import Plan

NEW_TOKENS, GROUP, TOP_P = 24, 8, 0.9


class Sampler(NamedTuple):
    engine: Engine
    adapter: str | None

    def sample(self, prompt: list[int], **params: Any) -> RequestOutput:
        """With the whole prompt computed anew."""
        self.engine.reset_prefix_cache()
        usual = {"seed": 0, "max_tokens": NEW_TOKENS, "top_p": TOP_P, "ignore_eos": True}
        params = usual | params
        return self.engine.generate([prompt], adapter=self.adapter, **params)[0]

    def score(self, ids: list[int]) -> list[float]:
        self.engine.reset_prefix_cache()
        return self.engine.score([ids], adapter=self.adapter)[0].logprobs


def difference(what: str, got: list[float], expected: list[float]) -> list[str]:
    places = [at for at, pair in enumerate(zip(got, expected, strict=True)) if pair[0] != pair[1]]
    if not places:
        return []
    at = places[0]
    return [f"{what}: {len(places)} of {len(got)} differ; at {at}, {got[at]} is not {expected[at]}"]


def sample_difference(what: str, got: Completion, expected: Completion) -> list[str]:
    ids = difference(f"{what}, ids", [*got.token_ids], [*expected.token_ids])
    return ids + difference(f"{what}, logprobs", got.logprobs, expected.logprobs)


def faults(start: Callable[..., Sampler], ids: list[int], plan: Plan) -> list[str]:
    """`start` takes an engine's settings, and `ids` are as many as the plan's context."""
    sampler, found = start(), []
    long_prompt = ids[: plan.context - NEW_TOKENS // 2]
    groups = {"long group": (long_prompt, GROUP), "crowd": (ids[: plan.lengths[1]], plan.crowd)}
    lasts = {}
    with sampler.engine as engine:
        scores = sampler.score(ids)
        for length in plan.lengths:
            own = sampler.score(ids[:length])
            found += difference(f"a step of {length} rows", own, scores[: length - 1])
        for name, (prompt, n) in groups.items():
            last = lasts[name] = sampler.sample(prompt, n=n).completions[-1]
            alone = sampler.sample(prompt, seed=last.seed).completions[0]
            found += sample_difference(f"alone, against in a {name}", alone, last)
            scored = sampler.score(prompt + last.token_ids)[-NEW_TOKENS:]
            found += difference(f"scored, against in a {name}", scored, last.logprobs)
        if not engine.stats.graph_steps:
            found.append("no step ran as a graph")

    eager = start(no_graphs=True)
    with eager.engine as engine:
        for name, (prompt, n) in groups.items():
            last = eager.sample(prompt, n=n).completions[-1]
            found += sample_difference(f"a {name}, eager against in graphs", last, lasts[name])
        if engine.stats.graph_steps:
            found.append("a step ran as a graph in spite of no_graphs")
    return found
