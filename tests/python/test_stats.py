"""The figures of `Engine.stats`, against the samples that they describe."""

import pytest
from chat_models import EOS
from harness import wait_for

from rollick import Engine, SamplingParams

PARTS = ("prefill", "decode", "preemption", "tail")


def parts_with_time(engine):
    return {part for part in PARTS if getattr(engine.stats, f"{part}_seconds") > 0}


def test_the_figures_are_those_of_the_samples(engine):
    assert (engine.stats.mean_length, engine.stats.mean_logprob) == (0, 0)
    options = {"n": 20, "seed": 1, "max_tokens": 3, "allowed_token_ids": [65, 66, EOS]}
    groups = engine.generate([[5], [6, 7]], temperature=3.0, **options)
    samples = [sample for group in groups for sample in group.completions]
    lengths = sorted(len(sample.token_ids) for sample in samples)
    cut = sum(sample.finish_reason == "length" for sample in samples)
    distinct = sum(len({tuple(one.token_ids) for one in group.completions}) for group in groups)
    assert 0 < cut < 40 and distinct < 40

    # Neither a scored prompt nor an aborted sample counts.
    engine.score([[5, 6, 7]])
    handle = engine.submit([5], max_tokens=50_000, ignore_eos=True)
    wait_for(lambda: engine.stats.generated_tokens > sum(lengths))
    handle.abort()
    wait_for(lambda: not engine.stats.running)

    stats = engine.stats
    assert (stats.finished_samples, stats.mean_length) == (40, sum(lengths) / 40)
    percentiles = [stats.median_length, stats.p95_length, stats.max_length]
    assert percentiles == [lengths[19], lengths[37], lengths[39]]
    assert (stats.cut_share, stats.duplicate_share) == (cut / 40, (40 - distinct) / 40)
    total = sum(sum(sample.logprobs) for sample in samples)
    assert stats.mean_logprob == pytest.approx(total / sum(lengths), rel=1e-12)


def test_time_goes_to_the_work_that_was_done(engine):
    assert parts_with_time(engine) == set()
    engine.generate([[5, 6, 7]], max_tokens=1)
    assert parts_with_time(engine) == {"prefill"}
    engine.generate([[5, 6, 7]], max_tokens=20, ignore_eos=True)
    assert parts_with_time(engine) == {"prefill", "decode"}
    # Paused, so that they all start together.
    engine.pause(mode="keep")
    handles = [
        engine.submit([5], SamplingParams(n=n, max_tokens=tokens, ignore_eos=True))
        for n, tokens in [(15, 2), (1, 40)]
    ]
    engine.resume()
    for handle in handles:
        handle.result()
    assert parts_with_time(engine) == {"prefill", "decode", "tail"}


def test_a_small_cache_costs_time_for_preemption(folder):
    with Engine(folder, threads=1, kv_cache_tokens=256) as engine:
        engine.generate([[5, 6]], n=8, max_tokens=100, ignore_eos=True)
        assert engine.stats.preemptions and "preemption" in parts_with_time(engine)
