"""Entropy, chosen ids and scores on the wire, against transformers."""

import base64
import io

import numpy as np
import pytest
import torch
from api import CHAT, COMPLETIONS, ROUTES, request
from harness import GENERATE
from transformers import AutoModelForCausalLM

CHOSEN = [97, 3]


@pytest.fixture(scope="module")
def reference(folder):
    model = AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
    return lambda ids, temperature: (
        model(torch.tensor([ids])).logits[0] / temperature
    ).log_softmax(-1)


def entropy_of(rows):
    return pytest.approx((-rows.exp() * rows).sum(-1).tolist(), abs=1e-4)


def listed(route, choice):
    """For each position, the logprobs by id."""
    if route == COMPLETIONS:
        rows = choice["logprobs"]["top_logprobs"]
        return [{int(name[9:]): own for name, own in row.items()} for row in rows]
    rows = [entry["top_logprobs"] for entry in choice["logprobs"]["content"]]
    return [{own["token_id"]: own["logprob"] for own in row} for row in rows]


@pytest.mark.parametrize("route", ROUTES)
def test_each_choice_has_its_entropy_and_the_chosen_ids(server, reference, route):
    params = {"temperature": 0.5, "logprobs_mode": "scaled", "seed": 0, "max_tokens": 4}
    body = request(route, return_entropy=True, logprob_token_ids=CHOSEN, **params)
    body |= {"return_token_ids": True} | {"return_tokens_as_token_ids": route != GENERATE or None}
    reply = server.ok(route, body)
    (choice,) = reply["choices"]
    prompt, ids = reply.get("prompt_token_ids") or choice["prompt_token_ids"], choice["token_ids"]
    rows = reference(prompt + ids, 0.5)[len(prompt) - 1 : -1]
    assert choice["entropy"] == entropy_of(rows)
    for got, row, id in zip(listed(route, choice), rows, ids, strict=True):
        assert got == pytest.approx({own: row[own].item() for own in [id, *CHOSEN]}, abs=1e-4)
    chunks = server.stream(route, body)
    assert [own for chunk in chunks for own in chunk["choices"][0]["entropy"]] == choice["entropy"]
    assert "entropy" not in server.ok(route, request(route, max_tokens=1))["choices"][0]


@pytest.mark.parametrize("route", ROUTES)
def test_a_prompt_is_scored_from_a_position_at_a_temperature(server, reference, route):
    def ask(**params):
        reply = server.ok(
            route, request(route, max_tokens=1, **params) | {"return_token_ids": True}
        )
        return reply["choices"][0] if route == COMPLETIONS else reply

    prompt = ask()["prompt_token_ids"]
    start = len(prompt) - 3
    got = ask(
        prompt_logprob_start=start,
        prompt_logprob_temperature=2,
        prompt_logprob_token_ids=[CHOSEN, [-1]],
        return_entropy=True,
    )
    rows = reference(prompt, 2)[start:-1]
    assert got["prompt_logprobs"][:-2] == got["prompt_entropy"][:-2] == [None] * (start + 1)
    assert got["prompt_entropy"][-2:] == entropy_of(rows)
    own = got["prompt_logprobs"][-1][str(prompt[-1])]["logprob"]
    assert own == pytest.approx(rows[1, prompt[-1]].item(), abs=1e-4)
    chosen = np.load(io.BytesIO(base64.b64decode(got["prompt_token_id_logprobs"])))
    np.testing.assert_allclose(chosen, [rows[0, CHOSEN].tolist(), [-np.inf] * 2], atol=1e-4)


def test_a_count_of_likeliest_ids_that_chosen_ones_replace_is_reported(server):
    body = request(CHAT, logprobs=5, logprob_token_ids=CHOSEN, max_tokens=1)
    with server.send(CHAT, body) as connection:
        assert connection.getresponse().headers["rollick-ignored-fields"] == "top_logprobs"
