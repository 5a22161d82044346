"""The bookkeeping of `make bench`: who runs when, and what is concluded. It needs no peer."""

import json
import sys
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).parent.parent / "bench"))

from compare import cache, models, peers, process, report, turns, workloads
from compare.engines import Setup
from compare.results import ROLLICK, Results, Run

FAKE_ENGINE = """
import contextlib, os

@contextlib.contextmanager
def start(setup, workload):
    if len(workload) > 1:
        os.kill(os.getpid(), 9)
    short = workload[0].n > 1
    yield lambda requests: [[r.new_tokens - (short and r in workload)] * r.n for r in requests]
"""


def measured(rates, share=0.8):
    """`rates` has each engine's by round."""
    results = Results("model", "machine", ["grpo"], {e: "1" for e in rates if e != ROLLICK})
    for engine, series in rates.items():
        for number, rate in enumerate(series, 1):
            results.runs.append(Run(number, engine, "grpo", rate, share=share))
    return results


def test_the_workloads_count_the_tokens_that_rollick_does():
    counts = {
        name: workloads.counted_tokens(name, workloads.draw(workloads.groups(name, False), 49_152))
        for name in workloads.TARGETS
    }
    assert counts == {"grpo": 4096, "ragged": 3904, "single": 128, "prefill": 1024}


def test_prompts_are_drawn_anew():
    first, second = (workloads.draw(workloads.groups("prefill", False), 49_152) for _ in range(2))
    assert first != second
    assert all(1000 <= token < 20_000 for token in first[0].prompt)


@pytest.mark.parametrize("lengths", [[], [[4]], [[4, 3]], [[5, 3]], [[4, 4], [4, 4]]])
def test_a_wrong_number_of_tokens_is_refused(lengths):
    with pytest.raises(RuntimeError):
        workloads.check([workloads.Request([1], 2, 4)], lengths)


def test_later_rounds_repeat_only_close_peers_and_turn_the_order_round(tmp_path):
    rates = {ROLLICK: {"grpo": 10, "single": 900}, "A": {"grpo": 150, "single": 30}}
    rates |= {"B": {"grpo": 99, "single": 45}, "C": {"grpo": 20, "single": 5}}
    calls = []

    def turn(engine):
        def run(names, log):
            calls.append((engine, *names))
            return ({"workload": name, "rate": rates[engine][name]} for name in names)

        return run

    results = Results("model", "machine", ["grpo", "single"], dict.fromkeys("ABC", "1"))
    for number in (1, 2):
        turns.play_round(number, {engine: turn(engine) for engine in rates}, results, tmp_path)
    assert calls[:4] == [(engine, "grpo", "single") for engine in rates]
    assert calls[4:] == [("B", "single"), ("A", "grpo", "single"), (ROLLICK, "grpo", "single")]


def test_a_ratio_is_over_the_fastest_peer_of_its_round():
    results = measured({ROLLICK: [300, 200, 330], "A": [100, 50, 110], "B": [80, 100, 132]})
    assert results.ratio("grpo") == (2.5, 2.0, 3.0)
    assert "| 2.50x (2.00x to 3.00x) | 80% | 2.0x, 75% | yes |" in report.markdown(results)


@pytest.mark.parametrize(
    ("rate", "share", "verdict"),
    [(200, 0.75, "yes"), (199, 0.8, "no: ratio"), (199, 0.7, "no: ratio and share")],
)
def test_the_verdict_names_what_was_missed(rate, share, verdict):
    assert report.verdict(measured({ROLLICK: [rate], "A": [100]}, share), "grpo") == verdict


def test_a_failed_peer_shows_with_its_cause_and_leaves_the_verdict_open():
    results = measured({ROLLICK: [300], "A": [100], "B": []})
    results.runs.append(Run(1, "B", "grpo", failure="out of memory"))
    text = report.markdown(results)
    assert "| 300 | 100 | failed |" in text
    assert "**B failed** on `grpo` in round 1: out of memory" in text
    summary = json.loads(report.as_json(results))["summary"]["grpo"]
    assert (summary["met"], summary["failed"]) == ("unknown", ["B"])


def test_a_smoke_test_claims_nothing_and_a_busy_machine_is_named():
    results = measured({ROLLICK: [300], "A": [100]})
    results.smoke, results.runs[1].disturbance = True, 0.4
    text = report.markdown(results)
    assert "3.00x" not in text and "| unknown |" in text
    assert "40% of the cores (A, round 1)" in text


def test_random_weights_come_with_a_warning():
    results = measured({ROLLICK: [300], "A": [100]})
    assert "flat logits" not in report.markdown(results)
    results.model = "random-qwen3.5-0.8B"
    assert "flat logits" in report.markdown(results)


def test_a_peer_that_stops_short_or_dies_keeps_its_other_workloads(tmp_path, monkeypatch):
    (tmp_path / "fake_engine.py").write_text(FAKE_ENGINE)
    path = f"{process.ENVIRONMENT['PYTHONPATH']}:{tmp_path}"
    monkeypatch.setitem(process.ENVIRONMENT, "PYTHONPATH", path)
    turn = turns.peer_turn(sys.executable, Setup("fake_engine", "", 256, 1), smoke=True)
    grpo, ragged, single = turn(["grpo", "ragged", "single"], tmp_path / "turn.log")
    assert "asked for 2 x 2 tokens, got [1, 1]" in grpo["failure"]
    assert "signal 9" in ragged["failure"]
    assert single["rate"] > 0


def test_a_step_is_repeated_only_if_it_was_cut_short_or_has_changed(tmp_path):
    product, made = tmp_path / "product", []

    def make():
        product.touch()
        made.append(True)
        if len(made) == 1:
            raise process.Failure("cut short")

    with pytest.raises(process.Failure):
        cache.once(product, "one", make)
    for recipe, count in [("one", 2), ("one", 2), ("two", 3)]:
        cache.once(product, recipe, make)
        assert len(made) == count


def test_a_peer_that_refuses_the_model_shows_with_its_cause_and_leaves_a_verdict():
    results = measured({ROLLICK: [300], "A": [100], "B": []})
    results.refusals["B"] = "no such family"
    text = report.markdown(results)
    assert "| 300 | 100 | does not run this model | 3.00x | 80% | 2.0x, 75% | yes |" in text
    assert "B does not run this model: no such family." in text
    assert json.loads(report.as_json(results))["refusals"] == {"B": "no such family"}


@pytest.mark.parametrize(
    ("output", "error"),
    [
        ("No conversion is registered for the model configuration NewConfig (...)", peers.Refusal),
        ("MemoryError", process.Failure),
    ],
)
def test_only_an_unknown_family_excuses_a_converter(tmp_path, monkeypatch, output, error):
    monkeypatch.setattr(cache.Cache, "programs", lambda *_: Path(sys.executable).parent)
    command = [Path(sys.executable).name, "-c", f"raise SystemExit({output!r})"]
    model = models.Model(tmp_path, "key", 256, "new")
    with pytest.raises(error, match=output.removesuffix(" (...)")):
        peers.convert(cache.Cache(tmp_path), model, "ctranslate2", lambda _: command)


@pytest.mark.parametrize(
    ("config", "environment"),
    [
        ({"model_type": "granitemoe", "vocab_size": 256}, "convert"),
        ({"model_type": "qwen3_5_text", "vocab_size": 256}, "convert-qwen3.5"),
        ({"model_type": "qwen3_5", "text_config": {"vocab_size": 256}}, "convert-qwen3.5"),
    ],
)
def test_the_family_picks_the_converters(tmp_path, config, environment):
    (tmp_path / "config.json").write_text(json.dumps(config))
    model = models.find(str(tmp_path), cache.Cache(tmp_path))
    assert (model.vocab_size, models.converters(model.family)) == (256, environment)
    assert (cache.REQUIREMENTS / f"{environment}.txt").exists()
