"""The token route's requests and replies."""

import pytest
from api import CHAT, COMPLETIONS, ROUTES, assert_refused, logprobs_of, request
from chat_models import EOS, SECOND_EOS
from harness import GENERATE
from tiny_models import save_tiny


def test_token_ids_alone_are_a_whole_request(server):
    reply = server.ok(GENERATE, {"token_ids": [1, 5, 9]})
    (choice,) = reply["choices"]
    count = len(choice["token_ids"])
    assert (choice["finish_reason"], choice["logprobs"]) == ("stop", None)
    assert choice["token_ids"][-1] in (EOS, SECOND_EOS)
    assert choice["weight_versions"] == [{"version": "default", "start": 0, "end": count}]
    assert (reply["model"], reply["usage"]["total_tokens"]) == ("tiny", 3 + count)


@pytest.mark.parametrize("route", ROUTES)
def test_generation_config_sets_no_sampling_default(server, route):
    choices = server.ok(route, request(route, n=8, max_tokens=4, min_tokens=4, seed=3))["choices"]
    assert len({tuple(choice["token_ids"]) for choice in choices}) == 8
    assert all(len(choice["token_ids"]) == 4 for choice in choices)


def test_a_choice_replays_alone_from_its_seed(server):
    params = {"max_tokens": 9, "logprobs": 2, "top_p": 0.9, "logit_bias": {"7": 1.5}}
    choice = server.generate([4, 5], n=3, **params)["choices"][2]
    (again,) = server.generate([4, 5], seed=choice["seed"], **params)["choices"]
    assert again == choice | {"index": 0}


def test_the_real_token_leads_its_logprobs(server):
    params = {"logprobs": 2, "prompt_logprobs": 2, "top_k": 9, "return_sampling_mask": True}
    reply = server.generate([4, 300, 17], max_tokens=6, seed=0, **params)
    assert reply["prompt_logprobs"][0] is None
    assert [next(iter(entry)) for entry in reply["prompt_logprobs"][1:]] == ["300", "17"]
    (choice,) = reply["choices"]
    steps = choice["token_ids"], choice["logprobs"]["content"], choice["sampling_mask"]
    for token, entry, mask in zip(*steps, strict=True):
        assert (entry["token_id"], entry["token"]) == (token, f"token_id:{token}")
        assert entry["top_logprobs"][0]["token_id"] == token
        assert len(entry["top_logprobs"]) == (2 if entry["rank"] <= 2 else 3)
        assert token in mask and len(mask) == 9


def test_the_prompt_is_returned_on_request(server):
    body = request(GENERATE, max_tokens=1)
    assert server.ok(GENERATE, body)["prompt_token_ids"] is None
    reply = server.ok(GENERATE, body | {"return_token_ids": True})
    assert reply["prompt_token_ids"] == list(b"Hello")


def test_flags_choose_processed_logprobs_and_masks_for_every_request(start):
    with start("--logprobs-mode", "processed", "--return-sampling-mask") as server:
        (choice,) = server.generate([1], max_tokens=1, logprobs=0, top_k=1)["choices"]
        assert (logprobs_of(choice), choice["sampling_mask"]) == ([0], [choice["token_ids"]])
        assert server.generate([1], max_tokens=1)["choices"][0]["sampling_mask"] is None


@pytest.mark.parametrize(
    ("route", "key", "prefix"),
    [
        (GENERATE, "request_id", "generate-tokens-"),
        (COMPLETIONS, "id", "cmpl-"),
        (CHAT, "id", "chatcmpl-"),
    ],
)
def test_the_header_overrides_the_request_id_and_without_either_it_is_fresh(
    server, route, key, prefix
):
    body = request(route, max_tokens=1)
    assert server.ok(route, body)[key] != server.ok(route, body)[key]
    body["request_id"] = "mine"
    assert server.ok(route, body)[key] == prefix + "mine"
    assert server.ok(route, body, {"X-Request-Id": "proxy"})[key] == prefix + "proxy"


def test_a_model_without_a_tokenizer_serves_ids_and_refuses_text(start, tmp_path):
    with start(model=save_tiny(tmp_path)) as server:
        body = {"prompt": [1, 5], "max_tokens": 1, "logprobs": 0, "allowed_token_ids": [9]}
        (choice,) = server.ok(COMPLETIONS, body)["choices"]
        assert (choice["text"], choice["logprobs"]["tokens"]) == ("", ["token_id:9"])
        assert_refused(server.call(COMPLETIONS, {"prompt": "a"}), 400, "prompt", "tokenizer")
        assert_refused(server.post(request(GENERATE, stop="a")), 400, "stop", "tokenizer")
