"""A short soak passes, and its checks can fail."""

import contextlib
import copy
import random

import numpy as np
import pytest
from harness import serve
from soak import leaks
from soak.model import MOVING, VERSIONS, adapter_flags, save_versions
from soak.node import Node
from soak.replay import Replayer, Sample, WrongSample
from soak.run import REQUIRED, soak
from soak.traffic import Traffic

PROMPT = [*range(1, 30)]
PARAMS = {"seed": 5, "max_tokens": 8, "logprobs": 2, "ignore_eos": True}


@pytest.mark.parametrize("precision", ["exact", "fast"])
def test_a_short_soak_meets_every_fault_and_finds_nothing_wrong(precision):
    tally = soak(seconds=4, seed=0, precision=precision)
    assert all(tally[name] for name in REQUIRED)


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    root = tmp_path_factory.mktemp("soak")
    save_versions(root)
    return root


@pytest.fixture(scope="module")
def replayer(checkpoints):
    flags = adapter_flags(checkpoints)
    with serve(checkpoints / "a", *flags) as a, serve(checkpoints / "b", *flags) as b:
        yield Replayer({"a": a, "b": b})


def two_span_sample(replayer, params):
    sample = Sample(PROMPT, params)
    for version, start in [("a", 0), ("b", 4)]:
        reply = replayer.servers[version].generate(
            PROMPT + sample.ids, **params | {"max_tokens": 4}
        )
        sample.ending = None
        sample.extend(reply["choices"][0] | {"weight_versions": sample.spans})
        sample.spans.append({"version": version, "start": start, "end": start + 4})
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


def name_an_adapter(sample):
    sample.adapter = MOVING


def lose_a_span(sample):
    sample.spans.pop()


def end_early(sample):
    del sample.ids[-1], sample.logprobs[-1]
    sample.spans[1]["end"] -= 1


def change_the_finish_reason(sample):
    sample.ending = ("stop", None)


DAMAGES = [change_a_token, change_the_last_bit_of_a_logprob]
MISLABELS = [name_other_weights, name_an_adapter, move_the_update, lose_a_span]


@pytest.mark.parametrize(
    ("params", "changes", "faults"),
    [
        (PARAMS, {}, [*DAMAGES, *MISLABELS, end_early, change_the_finish_reason]),
        (PARAMS | {"presence_penalty": 1}, {}, DAMAGES + MISLABELS),
        (PARAMS, {"ending": ("abort", None)}, DAMAGES + MISLABELS),
        (PARAMS, {"ending": None, "spans": []}, DAMAGES),
    ],
    ids=["finished", "penalized", "aborted", "cut"],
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


def test_a_refusal_that_no_fault_explains_fails_the_run(checkpoints):
    node = Node("the node", checkpoints, VERSIONS[0])
    with contextlib.closing(node):
        node.server.ok("/pause", {})
        traffic = Traffic([node, node])
        with (
            pytest.raises(AssertionError, match="no fault of the node refuses"),
            traffic.flowing(random.Random(0)),
        ):
            traffic.let_pass(1)


def test_memory_may_warm_up_but_not_keep_growing():
    assert leaks.check_flat([5, 8, 9] + [10] * 9) == "10.0 MiB early, 10.0 MiB late"
    with pytest.raises(AssertionError, match="memory grew"):
        leaks.check_flat([10 + round / 2 for round in range(12)])
