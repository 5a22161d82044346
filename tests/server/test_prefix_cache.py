"""What requests share of the KV cache."""

from api import CHAT, HELLO, request
from harness import GENERATE

BLOCK = 16


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_a_second_turn_reuses_the_first_turns_prompt_and_answer(server):
    params = {"max_tokens": 70, "allowed_token_ids": list(b"abcdef"), "seed": 0, "logprobs": 0}
    first = server.ok(CHAT, request(CHAT, cache_salt="turns", **params))
    messages = [*HELLO, first["choices"][0]["message"], {"role": "user", "content": "And then?"}]
    body = request(CHAT, messages=messages, **params)
    second = server.ok(CHAT, body | {"cache_salt": "turns"})
    cold = server.ok(CHAT, body | {"cache_salt": "cold turns"})
    # The answer's last token never went through the model.
    assert cached(second) == (first["usage"]["total_tokens"] - 1) // BLOCK * BLOCK == 80
    assert (cached(first), cached(cold)) == (0, 0)
    assert second["choices"] == cold["choices"]


def test_only_requests_with_the_same_salt_share_a_prefix(server):
    body = request(GENERATE, max_tokens=1) | {"token_ids": [*range(200, 240)]}
    salts = ["a", "b", None, "a", None]
    hits = [cached(server.ok(GENERATE, body | {"cache_salt": salt})) for salt in salts]
    # A prompt's last token always runs, for its logits.
    assert hits == [0, 0, 0, 39, 39]
