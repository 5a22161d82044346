"""A short soak passes, and its checks can fail."""

import contextlib
import copy
import functools
import random
from collections import Counter

import numpy as np
import pytest
from chat_models import BOS, EOS
from harness import GENERATE
from soak import coverage, grammars, leaks
from soak.model import ADAPTERS, KINDS, MOVING, Model
from soak.node import Node
from soak.replay import WrongSample
from soak.run import quiet_servers, soak
from soak.sample import EXPERTS_START, Sample
from soak.traffic import Traffic

PROMPT = [*range(1, 30)]
PARAMS = {"seed": 5, "max_tokens": 8, "logprobs": 2, "ignore_eos": True}
LETTERS = {"regex": "[a-z]{20}"}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return functools.cache(lambda kind: Model(kind, tmp_path_factory.mktemp(kind)))


@pytest.mark.parametrize(("kind", "precision"), [("hybrid", "exact"), ("mixture", "fast")])
def test_a_short_soak_meets_every_fault_and_finds_nothing_wrong(models, kind, precision):
    tally = soak(models(kind), seconds=0, seed=0, precision=precision, gap=1)
    assert all(tally[name] for name in coverage.ALWAYS + coverage.EXPERTS)
    assert all(bool(tally[name]) == (kind == "mixture") for name in coverage.DRAFTS)


def test_each_model_must_meet_all_that_it_can(models):
    everything = coverage.ALWAYS + coverage.DRAFTS + coverage.EXPERTS
    excused = {"dense": coverage.EXPERTS, "mixture": [], "hybrid": coverage.DRAFTS}
    for kind in KINDS:
        for name in everything:
            tally = Counter(everything) - Counter([name])
            assert coverage.missing(models(kind), tally) == [name] * (name not in excused[kind])


@pytest.fixture(scope="module")
def replayer(models):
    with quiet_servers(models("hybrid"), "exact") as replayer:
        yield replayer


def two_span_sample(replayer, params):
    """Four tokens from one version and four from the next, all with the first adapter."""
    sample = Sample(PROMPT, params, [ADAPTERS[0]])
    for version, start in [("a", 0), ("b", 4)]:
        own = params | {"max_tokens": 4}
        if start:
            own[EXPERTS_START] = len(PROMPT) + start - 1
        if grammars.KEY in own:
            own[grammars.KEY] = own[grammars.KEY] | {"begun_tokens": start}
        body = {"model": ADAPTERS[0], "token_ids": PROMPT + sample.ids, "sampling_params": own}
        (choice,) = replayer.servers[version].ok(GENERATE, body)["choices"]
        sample.ending, earlier = None, sample.experts
        sample.extend(choice | {"weight_versions": sample.spans})
        sample.spans.append({"version": version, "start": start, "end": start + 4})
        sample.experts = earlier + sample.experts
    return sample


def change_a_token(sample):
    sample.ids[-1] ^= 1


def change_the_last_bit_of_a_logprob(sample):
    entry = sample.logprobs[5]
    entry["logprob"] = float(str(np.nextafter(np.float32(entry["logprob"]), np.float32(0))))


def name_other_weights(sample):
    sample.spans[1]["version"] = "a"


def move_the_update(sample):
    sample.spans[0]["end"] = sample.spans[1]["start"] = 5


def name_another_adapter(sample):
    sample.adapters = [ADAPTERS[1]]


def name_the_base(sample):
    sample.adapters = [None]


def name_an_unloaded_adapter(sample):
    sample.adapters = []


def change_an_expert_of_the_prompt(sample):
    sample.experts[0] ^= 1


def change_the_last_expert(sample):
    sample.experts[-1] ^= 1


def lose_the_experts(sample):
    sample.experts = []


def lose_a_span(sample):
    sample.spans.pop()


def end_early(sample):
    per_token = len(sample.experts) // sample.routed_before(len(sample.ids))
    del sample.ids[-1], sample.logprobs[-1], sample.experts[-per_token:]
    sample.spans[1]["end"] -= 1


def change_the_finish_reason(sample):
    sample.ending = ("stop", None)


DAMAGES = [change_a_token, change_the_last_bit_of_a_logprob]
DAMAGES += [name_another_adapter, name_the_base, name_an_unloaded_adapter]
MISLABELS = [name_other_weights, move_the_update, lose_a_span]
MISLABELS += [change_an_expert_of_the_prompt, change_the_last_expert, lose_the_experts]


@pytest.mark.parametrize(
    ("params", "changes", "faults"),
    [
        (PARAMS, {}, [*DAMAGES, *MISLABELS, end_early, change_the_finish_reason]),
        (PARAMS | {"presence_penalty": 1}, {}, DAMAGES + MISLABELS),
        (PARAMS, {"ending": ("abort", None)}, DAMAGES + MISLABELS),
        (PARAMS, {"ending": None, "spans": [], "experts": []}, DAMAGES),
        (PARAMS | {grammars.KEY: LETTERS, EXPERTS_START: 7}, {}, DAMAGES + MISLABELS),
        (PARAMS, {"adapters": ADAPTERS[::-1]}, DAMAGES + MISLABELS),
    ],
    ids=["finished", "penalized", "aborted", "cut", "constrained", "across a swap"],
)
def test_the_replay_catches_a_wrong_sample(replayer, params, changes, faults):
    sample = two_span_sample(replayer, params)
    vars(sample).update(changes)
    replayer.check(sample)
    for fault in faults:
        wrong = copy.deepcopy(sample)
        fault(wrong)
        with pytest.raises(WrongSample):
            replayer.check(wrong)


SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}


@pytest.mark.parametrize(
    ("structure", "right", "wrongs"),
    [
        ({"json": SCHEMA}, b'{"a": 1}', [b'{"a": "1"}', b"{}", b'{"a": 1']),
        ({"regex": "a+é"}, "aaé".encode(), ["aéa".encode(), b"aa\xc3", b""]),
        ({"choice": ["no", "nobody"]}, b"no", [b"nob", b"no "]),
    ],
)
def test_a_sample_that_stopped_must_match_its_grammar(replayer, structure, right, wrongs):
    assert grammars.matches(structure, [*right, EOS])
    for ids in [*([*wrong, EOS] for wrong in wrongs), [*right, BOS, EOS], [*right, 0]]:
        sample = Sample(PROMPT, PARAMS | {grammars.KEY: structure}, ids=ids, ending=("stop", None))
        with pytest.raises(WrongSample, match="does not match its grammar"):
            replayer.check(sample)


@pytest.fixture
def node(models):
    with contextlib.closing(Node("the node", models("hybrid"))) as node:
        yield node


def flow(node, answers):
    traffic = Traffic([node, node], clients=2)
    with traffic.flowing(random.Random(0)):
        traffic.let_pass(answers)
    return traffic.samples


@pytest.mark.parametrize(
    ("route", "body", "cause"),
    [
        ("/pause", {}, "no fault of the node refuses"),
        ("/v1/unload_lora_adapter", {"lora_name": MOVING}, "the node had that adapter"),
    ],
)
def test_a_refusal_that_no_fault_explains_fails_the_run(node, route, body, cause):
    node.server.ok(route, body)
    with pytest.raises(AssertionError, match=cause):
        flow(node, 100)


def test_a_server_that_keeps_a_replaced_adapter_fails_the_run(node, replayer):
    node.load_adapter(ADAPTERS[1])
    old = str(node.model.root / ADAPTERS[0])
    node.server.ok("/load_lora_adapter", {"lora_name": MOVING, "lora_path": old})
    with pytest.raises(WrongSample, match=f"^with {ADAPTERS[1]}, token 0 differs"):
        for sample in flow(node, 30):
            replayer.check(sample)


def test_memory_may_warm_up_but_not_keep_growing():
    assert leaks.check_flat([5, 8, 9] + [10] * 9) == "10.0 MiB early, 10.0 MiB late"
    with pytest.raises(AssertionError, match="memory grew"):
        leaks.check_flat([10 + round / 2 for round in range(12)])
