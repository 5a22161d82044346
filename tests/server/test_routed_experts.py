"""Routing replay over HTTP. test_split.py and test_updates.py compare the experts too."""

import base64
import io
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from api import COMPLETIONS, ENDLESS, ROUTES, assert_refused, cached_tokens, request
from harness import GENERATE, events, wait_for
from kinds import RECORD, routed_kinds
from split import choices, prefill, wait_until_free
from tiny_models import MIXTURE, save_tiny
from transformers import AutoModelForCausalLM
from uncached import fresh
from versions import PROMPT, joined, update

START = "routed_experts_prompt_start"
a_mixture = pytest.mark.parametrize("kind", ["mixture"], indirect=True)


def experts_of(choice):
    return np.load(io.BytesIO(base64.b64decode(choice["routed_experts"], validate=True)))


def in_one_pass(server, token_ids):
    """The experts of all of `token_ids`, from a prefill that shares nothing."""
    (choice,) = choices(server, fresh(max_tokens=1) | {"token_ids": token_ids})
    return experts_of(choice)


def assert_true_to_its_tokens(server, prompt, choice):
    expected = in_one_pass(server, prompt + choice["token_ids"][:-1])
    np.testing.assert_array_equal(experts_of(choice), expected, strict=True)


@pytest.mark.parametrize(("count", "dtype"), [(256, np.uint8), (300, np.uint16)])
def test_they_are_the_choices_of_transformers_in_the_narrowest_type(start, tmp_path, count, dtype):
    save_tiny(tmp_path, **MIXTURE | {"num_experts": count, "moe_intermediate_size": 4})
    with start(RECORD, model=tmp_path) as server:
        (choice,) = server.generate(PROMPT, seed=1, max_tokens=5, ignore_eos=True)["choices"]
    ids = torch.tensor([PROMPT + choice["token_ids"][:-1]])
    output = AutoModelForCausalLM.from_pretrained(tmp_path)(ids, output_router_logits=True)
    first, last = (logits.topk(3).indices.numpy() for logits in output.router_logits)
    expected = np.stack([first, 0 * first, last], axis=1).astype(dtype)
    assert expected.max() > count - 40
    np.testing.assert_array_equal(experts_of(choice), expected, strict=True)


@routed_kinds
def test_a_group_and_a_later_turn_have_those_of_one_pass(kind):
    body = fresh(40, n=3, max_tokens=30)
    group = choices(kind.server, body)
    for choice in group:
        assert_true_to_its_tokens(kind.server, body["token_ids"], choice)
    prompt = body["token_ids"] + group[-1]["token_ids"] + [1, 2, 3]
    reply = kind.server.ok(GENERATE, body | {"token_ids": prompt})
    assert cached_tokens(reply) >= 32
    assert_true_to_its_tokens(kind.server, prompt, reply["choices"][0])


@routed_kinds
def test_preemption_changes_none(kind):
    bodies = [fresh(20 + i, n=4, max_tokens=200) for i in range(3)]
    with kind.start("--kv-cache-tokens", "768") as small, ThreadPoolExecutor() as clients:
        crowded = list(clients.map(lambda body: choices(small, body), bodies))
        wait_for(lambda: small.metrics()["vllm:num_preemptions_total"])
    assert crowded == [choices(kind.server, body) for body in bodies]


@routed_kinds
@pytest.mark.parametrize("route", ROUTES)
def test_every_route_has_them_from_an_offset_whole_or_on_the_last_chunk(kind, route):
    params = {"seed": 1, "n": 2, "max_tokens": 6, "ignore_eos": True}
    whole = choices(kind.server, request(route, **params), route)
    body = request(route, **params, **{START: 3})
    later = choices(kind.server, body, route)
    parts = [chunk["choices"][0] for chunk in kind.server.stream(route, body)]
    assert all(("routed_experts" in part) == bool(part["finish_reason"]) for part in parts)
    last = {part["index"]: part for part in parts}
    for index in range(2):
        np.testing.assert_array_equal(experts_of(later[index]), experts_of(whole[index])[3:])
        assert last[index]["routed_experts"] == later[index]["routed_experts"]


@a_mixture
def test_the_offset_may_reach_the_end_of_the_prompt_and_no_further(kind):
    (choice,) = kind.server.generate(PROMPT, max_tokens=1, **{START: 40})["choices"]
    assert experts_of(choice).shape == (0, 3, 3)
    for route in ROUTES:
        assert_refused(kind.server.call(route, request(route, **{START: 99})), 400, START, "99")


@a_mixture
def test_a_reply_that_would_repeat_too_many_is_refused(kind):
    body = {"prompt": [[1] * 5000], "n": 16_000}
    assert_refused(kind.server.call(COMPLETIONS, body), 400, "n", "routed experts")


@pytest.mark.parametrize("route", ROUTES)
def test_without_the_flag_there_are_none_and_an_offset_is_reported_as_ignored(server, route):
    for offset, ignored in (0, None), (99, START):
        with server.send(route, request(route, max_tokens=1, **{START: offset})) as connection:
            reply = connection.getresponse()
            assert reply.headers["rollick-ignored-fields"] == ignored
            assert "routed_experts" not in json.load(reply)["choices"][0]


@routed_kinds
def test_a_kept_sample_has_the_experts_that_gave_each_token(kind, trainee):
    body = request(GENERATE, logprobs=0, **ENDLESS) | {"token_ids": PROMPT, "stream": True}
    with trainee.send(GENERATE, body) as connection:
        stream = events(connection.getresponse())
        head = next(stream)
        trainee.ok("/pause?mode=keep", b"")
        assert update(trainee, kind.trained)[0] == 200
        before = trainee.metrics()["vllm:generation_tokens_total"]
        trainee.ok("/resume", b"")
        wait_for(lambda: trainee.metrics()["vllm:generation_tokens_total"] > before + 20)
        trainee.ok("/pause?mode=abort", b"")
        choice = joined([head, *stream])
    ids = PROMPT + choice["token_ids"][:-1]
    old, new = in_one_pass(kind.server, ids), in_one_pass(kind.trained_server, ids)
    cut = len(PROMPT) - 1 + choice["weight_versions"][1]["start"]
    assert (old[:cut] != new[:cut]).any() and (old[cut:] != new[cut:]).any()
    np.testing.assert_array_equal(experts_of(choice), np.concatenate([old[:cut], new[cut:]]))


@routed_kinds
def test_a_pair_that_differs_in_the_flag_fails_by_name(kind, start_kv):
    with start_kv(model=kind.folder) as plain:
        for prefiller, decoder in (plain, kind.decoder), (kind.prefiller, plain):
            assert_refused(decoder.post(prefill(prefiller, fresh())), 500, None, RECORD)
            wait_until_free(prefiller, decoder)
