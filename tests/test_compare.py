"""The bookkeeping of `make bench`: who runs when, and what is concluded. It needs no peer."""

import json
import sys
from pathlib import Path

import pytest
from compare import accuracy, cache, models, peers, process, report, texts, turns, workloads
from compare.engines import Setup, llama_cpp
from compare.results import BF16, Error, Results, Run
from compare.rollouts import Rollick
from compare.variants import VARIANTS
from compare.workloads import Request, Sample

EXACT, FAST, PLAIN = (VARIANTS[name].title for name in ("exact", "fast", "fast-off"))
BY_TITLE = {variant.title: variant for variant in VARIANTS.values()}
SMALL, MEDIUM = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M"))

FAKE_ENGINE = """
import contextlib, os
from compare.workloads import Sample

@contextlib.contextmanager
def start(setup, workload):
    if len(workload) > 1:
        os.kill(os.getpid(), 9)
    short = workload[0].n > 1

    def answer(r):
        length = 3 if r.eos_ids else r.new_tokens - (short and r in workload)
        return [Sample([7] * length, [-1.0] * length)] * r.n

    def generate(requests):
        assert len(requests) == 1
        return list(map(answer, requests))

    yield generate
"""


@pytest.fixture
def fake_peer(tmp_path, monkeypatch):
    (tmp_path / "fake_engine.py").write_text(FAKE_ENGINE)
    path = f"{process.ENVIRONMENT['PYTHONPATH']}:{tmp_path}"
    monkeypatch.setitem(process.ENVIRONMENT, "PYTHONPATH", path)
    return sys.executable, Setup("fake_engine", "", 256, 1)


def measured(rates, share=0.8, model="model", workload="grpo", bf16=()):
    """`rates` has each engine's by round."""
    variants = {engine: BY_TITLE[engine] for engine in rates if engine in BY_TITLE}
    versions = {engine: "1" for engine in rates if engine not in variants}
    results = Results(model, "machine", [workload], variants, versions)
    for engine, series in rates.items():
        for number, rate in enumerate(series, 1):
            run = Run(number, engine, workload, rate, share=share, bf16=engine in bf16)
            results.runs.append(run)
    return results


@pytest.mark.parametrize(
    ("name", "count"),
    [("grpo", 4096), ("ragged", 3904), ("long", 16_384), ("single", 128), ("prefill", 1024)],
)
def test_the_workloads_count_the_tokens_that_rollick_does(name, count):
    requests = workloads.draw(workloads.groups(name, False), 49_152)
    answers = [[Sample([0] * request.new_tokens)] * request.n for request in requests]
    assert workloads.counted_tokens(name, requests, answers) == count


def test_prompts_are_drawn_anew():
    first, second = (workloads.draw(workloads.groups("prefill", False), 49_152) for _ in range(2))
    assert first != second
    assert all(1000 <= token < 20_000 for token in first[0].prompt)


@pytest.mark.parametrize("lengths", [[], [[4]], [[4, 3]], [[5, 3]], [[4, 4], [4, 4]]])
def test_a_wrong_number_of_tokens_is_refused(lengths):
    with pytest.raises(RuntimeError):
        workloads.check([Request([1], 2, 4)], [[Sample([0] * n) for n in row] for row in lengths])


def test_later_rounds_repeat_only_close_peers_and_turn_the_order_round(tmp_path):
    rates = {EXACT: {"grpo": 10, "single": 900}, "A": {"grpo": 150, "single": 30}}
    rates |= {"B": {"grpo": 99, "single": 45}, "C": {"grpo": 20, "single": 5}}
    calls = []

    def turn(engine):
        def run(names, log):
            calls.append((engine, *names))
            return ({"workload": name, "rate": rates[engine][name]} for name in names)

        return run

    results = Results(
        "model", "machine", ["grpo", "single"], {EXACT: BY_TITLE[EXACT]}, dict.fromkeys("ABC", "1")
    )
    for number in (1, 2):
        turns.play_round(number, {engine: turn(engine) for engine in rates}, results, tmp_path)
    assert calls[:4] == [(engine, "grpo", "single") for engine in rates]
    assert calls[4:] == [("B", "single"), ("A", "grpo", "single"), (EXACT, "grpo", "single")]


def test_a_ratio_is_over_the_fastest_peer_of_its_round():
    results = measured({EXACT: [300, 200, 330], "A": [100, 50, 110], "B": [80, 100, 132]})
    assert results.ratio(EXACT, "grpo") == (2.5, 2.0, 3.0)
    assert "| 2.50x (2.00x to 3.00x) | none | 80% | 2.0x, 75% | yes |" in report.markdown(results)


@pytest.mark.parametrize(
    ("rate", "share", "verdict"),
    [(200, 0.75, "yes"), (199, 0.8, "no: ratio"), (199, 0.7, "no: ratio and share")],
)
def test_the_verdict_names_what_was_missed(rate, share, verdict):
    assert report.verdict(measured({EXACT: [rate], "A": [100]}, share), EXACT, "grpo") == verdict


def test_a_failed_peer_shows_with_its_cause_and_leaves_the_verdict_open():
    results = measured({EXACT: [300], "A": [100], "B": []})
    results.runs.append(Run(1, "B", "grpo", failure="out of memory"))
    text = report.markdown(results)
    assert "| A | 100 |\n| B | failed |" in text
    assert "**B failed** on `grpo` in round 1: out of memory" in text
    summary = json.loads(report.as_json(results))["summary"]["grpo"]
    assert (summary["variants"][EXACT]["met"], summary["failed"]) == ("unknown", ["B"])


def test_a_smoke_test_claims_nothing_and_a_busy_machine_is_named():
    results = measured({EXACT: [300], "A": [100]})
    results.smoke, results.runs[1].disturbance = True, 0.4
    text = report.markdown(results)
    assert "3.00x" not in text and "| unknown |" in text
    assert "40% of the cores (A, round 1)" in text


def test_random_weights_come_with_a_warning():
    results = measured({EXACT: [300], "A": [100]})
    assert "flat logits" not in report.markdown(results)
    results.model = "random-qwen3.5-0.8B"
    assert "flat logits" in report.markdown(results)


def test_a_peer_that_stops_short_or_dies_keeps_its_other_workloads(tmp_path, fake_peer):
    turn = turns.peer_turn(*fake_peer, smoke=True)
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
    results = measured({EXACT: [300], "A": [100], "B": []})
    results.refusals["B"] = "no such family"
    text = report.markdown(results)
    assert "| B | does not run this model |" in text
    assert "| 3.00x | none | 80% | 2.0x, 75% | yes |" in text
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


@pytest.mark.parametrize(
    ("model", "workload", "bf16", "aims"),
    [
        (SMALL, "long", [], {"ratio": 3.0, "speculation": 0.97}),
        (SMALL, "prefill", ["A"], {"ratio": 1.1, "speculation": 0.97}),
        (SMALL, "prefill", ["B"], {"ratio": 1.7, "speculation": 0.97}),
        (MEDIUM, "grpo", ["A"], {"ratio": 2.0, "speculation": 0.97}),
        (MEDIUM, "tail", [], {"speculation": 1.5}),
        ("other", "grpo", [], {"speculation": 0.97}),
    ],
)
def test_the_targets_of_fast_follow_the_model_and_the_fastest_peer(model, workload, bf16, aims):
    rates = {PLAIN: [300], FAST: [300], "A": [100], "B": [90]}
    results = measured(rates, model=model, workload=workload, bf16=bf16)
    assert report.aims(results, FAST, workload) == aims
    assert report.verdict(results, PLAIN, workload) == "no target"


def test_speculation_is_judged_against_the_same_precision_in_the_same_round():
    rates = {EXACT: [200, 100], PLAIN: [400, 200], FAST: [360, 190], "A": [100, 50]}
    results = measured(rates, model=SMALL)
    assert results.speculation(FAST, "grpo") == pytest.approx((0.925, 0.9, 0.95))
    assert results.speculation(EXACT, "grpo") is None
    assert report.verdict(results, EXACT, "grpo") == "yes"
    assert report.verdict(results, FAST, "grpo") == "no: speculation"


def test_without_peers_only_speculation_is_judged():
    rates = {PLAIN: [100], FAST: [150]}
    assert report.verdict(measured(rates, model=MEDIUM, workload="tail"), FAST, "tail") == "yes"
    assert report.verdict(measured(rates, model=MEDIUM), FAST, "grpo") == "unknown"


def test_a_sample_may_end_at_eos_but_not_go_on_after_it():
    requests, short = [Request([1], 1, 4, eos_ids=[2])], [[Sample([5, 2])]]
    workloads.check(requests, short)
    assert workloads.counted_tokens("tail", requests, short) == 2
    for tokens in ([], [2, 5], [5] * 5):
        with pytest.raises(RuntimeError):
            workloads.check(requests, [[Sample(tokens)]])


def test_a_peer_gets_the_problems_one_at_a_time(tmp_path, fake_peer):
    problems = [Request([1] * length, 1, 512, eos_ids=[2]) for length in (3, 5)]
    (row,) = turns.peer_turn(*fake_peer, False, problems)(["tail"], tmp_path / "turn.log")
    assert "rate" in row, row


@pytest.mark.parametrize(
    ("files", "eos_ids", "cause"),
    [
        (["tokenizer.json"], [2], "no chat template"),
        (["chat_template.jinja"], [2], "no tokenizer"),
        (["tokenizer.json", "chat_template.jinja"], [], "no EOS"),
    ],
)
def test_tail_names_what_a_model_lacks(tmp_path, monkeypatch, files, eos_ids, cause):
    for name in files:
        (tmp_path / name).touch()
    rollout = {"prompt_token_ids": [1], "eos_token_ids": eos_ids}
    monkeypatch.setattr(Rollick, "generate", lambda *_: [rollout])
    with pytest.raises(texts.Unfit, match=cause):
        texts.tail(Rollick(Path("rollick"), tmp_path, 1), False, tmp_path / "log")


def test_llama_cpp_keeps_only_logprobs_that_are_in_step_with_their_tokens():
    entries = [{"id": token, "logprob": -float(token)} for token in (5, 8, 8)]
    reply = {"tokens": [5, 6, 8, 8], "completion_probabilities": entries}
    assert llama_cpp.sample(reply) == ([5, 6, 8, 8], [-5.0])


def test_each_engine_is_compared_on_its_own_tokens(tmp_path, monkeypatch, fake_peer):
    def score(rollick, work, log):
        assert (len(work["float32"]), work["bfloat16"]) == (2, [([1], [3, 4])])
        truth = [[-float(token) for token in tokens] for _, tokens in work["float32"]]
        return {"float32": truth, "bfloat16": [[-5.0, -6.0]]}

    monkeypatch.setattr(accuracy, "score", score)
    samplers = dict.fromkeys([PLAIN, FAST], lambda *_: [Sample([3, 4], [-3.5, -4.0])])
    samplers |= {"A": accuracy.peer_sampler(*fake_peer), "B": lambda *_: [Sample([3])]}
    results = measured({PLAIN: [300], FAST: [300], "A": [100], "B": [100]})
    accuracy.measure(None, samplers, [Request([1], 1, 4, 1.0, [2])], results, tmp_path)
    assert (results.errors["A"], results.errors[BF16]) == (Error(6, 6, 3), Error(2, 2, 2))
    text = report.markdown(results)
    assert "| Rollick fast | 300 | 2.5e-01 | 5.0e-01 | 2 |" in text
    assert "0.12 times as large (target: under 0.2, met)" in text
    assert "**B failed** to give logprobs" in text
