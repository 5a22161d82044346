"""The example that trains with a tool, dynamic sampling and aborts."""

import asyncio
import copy
from collections import defaultdict
from statistics import fmean
from types import SimpleNamespace

import pytest
import tool_episodes
import torch
from tool_episodes import LONG_STEPS

from rollick import Engine


@pytest.fixture(scope="module")
def run():
    """A whole run, with every attempt that it began and every version of its weights."""
    seen = SimpleNamespace(attempts=[], weights={}, cuts=[])
    new_groups = tool_episodes.new_groups

    def watched_groups(*args):
        for group in new_groups(*args):
            seen.attempts += group
            yield group

    class Watched(Engine):
        @classmethod
        def from_transformers(cls, model, tokenizer, **settings):
            seen.first = copy.deepcopy(model)
            seen.weights["0"] = seen.first.state_dict()
            return super().from_transformers(model, tokenizer, **settings)

        def update_weights(self, model, *, version):
            seen.weights[str(version)] = copy.deepcopy(model.state_dict())
            super().update_weights(model, version=version)
            seen.generated_tokens = self.stats.generated_tokens
            if version <= LONG_STEPS:
                seen.cuts += seen.attempts[0].handle.result().completions

    threads = torch.get_num_threads()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tool_episodes, "new_groups", watched_groups)
        patch.setattr(tool_episodes, "Engine", Watched)
        torch.set_num_threads(1)
        seen.rewards = asyncio.run(tool_episodes.train(steps=40, seed=0))
    torch.set_num_threads(threads)
    return seen


def test_the_reward_rises(run):
    assert run.rewards[0] < 0.2
    # Aborts make each run differ. One that has learned just the call for three keys gets 0.47.
    assert fmean(run.rewards[-5:]) > 0.3


def test_no_sampled_token_is_lost(run):
    assert sum(sum(attempt.episode.loss_mask) for attempt in run.attempts) == run.generated_tokens


def test_a_sample_that_is_aborted_in_mid_turn_goes_on_after_the_update(run):
    straggler = run.attempts[0]
    assert [sample.finish_reason for sample in run.cuts] == ["abort"] * LONG_STEPS
    ids, spans = straggler.episode.token_ids, straggler.episode.weight_versions
    for step, sample in enumerate(run.cuts):
        span, following = spans[step : step + 2]
        assert sample.token_ids and sample.token_ids == ids[span.start : span.end]
        assert (span.version, following.version) == (str(step), str(step + 1))
        # Nothing comes between them, so they are one turn.
        assert following.start == span.end
    assert straggler.is_done


def test_each_span_replays_on_its_weights(run):
    by_version = defaultdict(list)
    for attempt in run.attempts:
        for span in attempt.episode.weight_versions:
            by_version[span.version].append((attempt.episode, attempt.seed, span))
    assert len(by_version) == len(run.rewards)
    with Engine.from_transformers(run.first, device="cpu", threads=1) as engine:
        for version, spans in by_version.items():
            engine.update_weights(run.weights[version])
            handles = [
                engine.submit(
                    episode.token_ids[: at.start],
                    seed=seed,
                    max_tokens=at.end - at.start,
                    ignore_eos=True,
                )
                for episode, seed, at in spans
            ]
            for [again], (episode, _, at) in zip(handles, spans, strict=True):
                assert again.token_ids == episode.token_ids[at.start : at.end]
                assert again.logprobs == episode.logprobs[at.start : at.end]
