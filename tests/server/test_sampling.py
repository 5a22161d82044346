"""Sampling and text at the edges, where other engines have gone wrong."""

import math

import pytest
import torch
from api import CHAT, COMPLETIONS, ROUTES, assert_refused, logprobs_of, request
from chat_models import BOS, EOS, SECOND_EOS
from harness import GENERATE
from tiny_models import VOCAB_SIZE
from transformers import AutoModelForCausalLM


@torch.no_grad()
def test_processed_logprobs_are_transformers_logits_over_the_temperature_and_mask(server, folder):
    model = AutoModelForCausalLM.from_pretrained(folder)
    for truncation in [{}, {"top_p": 0.8, "return_sampling_mask": True}]:
        params = {"temperature": 0.6, "logprobs_mode": "processed", "logprobs": 0} | truncation
        (choice,) = server.generate([4, 5], seed=0, max_tokens=6, **params)["choices"]
        ids = choice["token_ids"]
        logits = model(torch.tensor([[4, 5, *ids]])).logits[0, 1:-1] / 0.6
        masks = choice["sampling_mask"] if truncation else [[*range(VOCAB_SIZE)]] * len(ids)
        steps = zip(logits, masks, ids, strict=True)
        expected = [row[mask].log_softmax(0)[mask.index(id)].item() for row, mask, id in steps]
        assert logprobs_of(choice) == pytest.approx(expected, abs=1e-4)


def test_two_fresh_servers_without_a_seed_give_different_samples(start):
    samples = []
    for _ in range(2):
        with start() as server:
            samples += server.generate([1], max_tokens=32, ignore_eos=True)["choices"]
    assert samples[0]["token_ids"] != samples[1]["token_ids"]


@pytest.mark.parametrize("route", ROUTES)
def test_an_id_that_the_tokenizer_lacks_is_emitted_and_accepted_back(server, route):
    last = VOCAB_SIZE - 1
    body = request(route, logprobs=1, max_tokens=2, allowed_token_ids=[last], stop="x")
    ids = server.ok(route, body)["choices"][0]["token_ids"]
    assert ids == [last, last]
    assert server.ok("/detokenize", {"tokens": [*ids, 97]}) == {"prompt": "a"}
    reply = server.ok(COMPLETIONS, {"prompt": ids, "echo": True, "logprobs": 0, "max_tokens": 0})
    assert reply["choices"][0]["logprobs"]["token_logprobs"] == [None, *server.score(ids)]


@pytest.mark.parametrize("route", ROUTES)
def test_filters_that_leave_no_token_are_refused(server, route):
    body = request(route, allowed_token_ids=[EOS, SECOND_EOS], min_tokens=1)
    assert_refused(server.call(route, body), 400, "min_tokens")


FLOATS = [
    "temperature",
    "top_p",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
]
INTEGERS = ["n", "seed", "top_k", "max_tokens", "min_tokens", "logprobs", "prompt_logprobs"]


@pytest.mark.parametrize("name", [*FLOATS, *INTEGERS, "logit_bias"])
def test_an_extreme_value_gives_finite_logprobs_or_is_refused_by_name(server, name):
    values = [
        -1e300,
        -3e38,
        -(2**63),
        -2,
        -1,
        0,
        1e-45,
        1e-300,
        2**32,
        2**64 - 1,
        2**64,
        3e38,
        1e300,
    ]
    for value in values:
        params = {"max_tokens": 2, "logprobs": 2, "logprobs_mode": "processed"}
        params[name] = {"7": value} if name == "logit_bias" else value
        status, reply = outcome = server.post(request(GENERATE, **params))
        if status != 200:
            assert_refused(outcome, 400, name)
        else:
            for entry in reply["choices"][0]["logprobs"]["content"]:
                assert all(-math.inf < top["logprob"] <= 0 for top in entry["top_logprobs"])
                assert entry["logprob"] > -9999


def test_any_finite_temperature_and_several_greedy_samples_are_allowed(server):
    assert server.generate([1], temperature=50, max_tokens=1)["usage"]["completion_tokens"] == 1
    choices = server.generate([1], temperature=0, n=3, max_tokens=1, logprobs=0)["choices"]
    assert [choice["logprobs"]["content"][0]["rank"] for choice in choices] == [1, 1, 1]


@pytest.mark.parametrize("route", ROUTES)
def test_without_a_limit_a_sample_runs_to_the_context_limit(start, route):
    with start("--max-model-len", "64") as server:
        reply = server.ok(route, request(route, max_tokens=None, ignore_eos=True))
    assert (reply["usage"]["total_tokens"], reply["choices"][0]["finish_reason"]) == (64, "length")


@pytest.mark.parametrize(("eos", "stop_reason"), [(EOS, None), (SECOND_EOS, SECOND_EOS)])
def test_either_eos_id_of_the_models_files_stops_unless_told_not_to(server, eos, stop_reason):
    def sample(**params):
        params |= {"logit_bias": {eos: 100}, "max_tokens": 4, "logprobs": 0, "seed": 0}
        return server.generate([1], **params)["choices"][0]

    choice = sample()
    assert (choice["token_ids"], choice["stop_reason"]) == ([eos], stop_reason)
    assert logprobs_of(choice) == server.score([1, eos])
    assert sample(ignore_eos=True)["token_ids"] == [eos] * 4
    assert sample(min_tokens=2)["token_ids"].index(eos) == 2


def test_tokens_with_the_same_text_keep_their_own_logprobs(server):
    # Each of these bytes is no character by itself.
    ids = [0x80, 0x81, 0x82]
    params = {"logprobs_mode": "processed", "max_tokens": 1, "n": 32, "seed": 0}
    params |= {"temperature": 2, "allowed_token_ids": ids}
    chat = server.ok(CHAT, request(CHAT, logprobs=3, **params))
    body = request(COMPLETIONS, logprobs=3, prompt=chat["prompt_token_ids"], **params)
    choices = server.ok(COMPLETIONS, body)["choices"]
    assert {choice["token_ids"][0] for choice in choices} == set(ids)
    for listed, mapped in zip(chat["choices"], choices, strict=True):
        (entry,) = listed["logprobs"]["content"]
        by_byte = {top["bytes"][0]: top["logprob"] for top in entry["top_logprobs"]}
        assert set(by_byte) == set(ids)
        assert mapped["logprobs"]["top_logprobs"] == [{"\ufffd": by_byte[mapped["token_ids"][0]]}]


def test_text_that_a_template_rendered_elsewhere_gets_one_bos(server):
    reply = server.ok(COMPLETIONS, request(COMPLETIONS, prompt=["<s>a", "a"], max_tokens=1))
    assert [choice["prompt_token_ids"] for choice in reply["choices"]] == [[BOS, 97]] * 2
