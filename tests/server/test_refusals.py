"""Limits, bad input, and fields that take no effect."""

import json

import pytest
from api import ABORT, CHAT, COMPLETIONS, HELLO, ROUTES, assert_refused, request
from chat_models import CONTEXT
from harness import GENERATE
from tiny_models import VOCAB_SIZE


@pytest.fixture(autouse=True)
def the_next_request_works(server):
    yield
    assert server.generate([1], max_tokens=1)["usage"]["completion_tokens"] == 1


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("n", 0),
        ("n", 16_385),
        ("top_p", 0),
        ("top_k", -2),
        ("temperature", "hot"),
        ("stop", [""]),
        ("stop", ["a"] * 65),
        ("stop_token_ids", [VOCAB_SIZE]),
        ("logit_bias", {"x": 1}),
        ("prompt_logprobs", 1025),
        ("bad_words", [""]),
        ("structured_outputs", {"regex": "(a"}),
        ("structured_outputs", {"regex": 1}),
        ("structured_outputs", {"structural_tag": "{}"}),
        ("thinking_token_budget", -2),
        ("logprob_token_ids", [VOCAB_SIZE]),
        ("prompt_logprob_start", 1),
        ("structural_tag", "{}"),
        ("use_beam_search", True),
    ],
)
def test_a_bad_or_unsupported_parameter_is_named(server, route, name, value):
    assert_refused(server.call(route, request(route, **{name: value})), 400, name, name)


@pytest.mark.parametrize(
    ("route", "fields", "param"),
    [
        (GENERATE, {"token_ids": []}, "token_ids"),
        (GENERATE, {"token_ids": [-1]}, "token_ids"),
        (GENERATE, {"token_ids": [VOCAB_SIZE]}, "token_ids"),
        (GENERATE, {"token_ids": [1] * CONTEXT}, "token_ids"),
        (GENERATE, {"sampling_params": []}, "sampling_params"),
        (GENERATE, {"sampling_params": {"logprobs": 1025}}, "logprobs"),
        (GENERATE, {"sampling_params": {"prompt_logprobs": 0}, "stream": True}, "prompt_logprobs"),
        (GENERATE, {"stream_options": {"include_usage": True}}, "stream_options"),
        (GENERATE, {"output_mode": "text"}, "output_mode"),
        (GENERATE, {"cache_salt": "s" * 1025}, "cache_salt"),
        (GENERATE, {"request_id": "r" * 1025}, "request_id"),
        (COMPLETIONS, {"prompt": []}, "prompt"),
        (COMPLETIONS, {"prompt": [[1], []]}, "prompt"),
        (COMPLETIONS, {"prompt": ["a", 1]}, "prompt"),
        (COMPLETIONS, {"best_of": 2}, "best_of"),
        (CHAT, {"max_completion_tokens": 0}, "max_completion_tokens"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages"),
        (CHAT, {"verbosity": "low"}, "verbosity"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs"),
        (CHAT, {"logprobs": True, "top_logprobs": 1025}, "top_logprobs"),
        (CHAT, {"response_format": {"type": "yaml"}}, "response_format"),
        (CHAT, {"tool_choice": "required"}, "tool_choice"),
        (GENERATE, {"return_entropy": True}, "return_entropy"),
        (CHAT, {"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools"),
    ],
)
def test_a_bad_or_unsupported_field_is_named(server, route, fields, param):
    assert_refused(server.call(route, request(route) | fields), 400, param)


@pytest.mark.parametrize(
    ("route", "param"),
    [(GENERATE, "token_ids"), (COMPLETIONS, "prompt"), (CHAT, "messages"), (ABORT, "request_ids")],
)
def test_a_missing_field_is_named(server, route, param):
    assert_refused(server.call(route, {}), 400, param, "missing")


def test_what_is_no_request_is_refused_in_the_same_shape(server):
    assert_refused(server.call(GENERATE, b'{"token_ids": [1'), 400, None, "JSON")
    assert_refused(server.call(GENERATE, {}, {"Content-Type": "text/plain"}), 400, None, "Content")
    assert_refused(server.post({"token_ids": [1], "model": "other"}), 404, "model", "other")
    assert_refused(server.call("/nowhere"), 404, None, "/nowhere")
    assert_refused(server.call(GENERATE), 405, None, "GET")


def test_a_body_may_have_32_mib_and_no_more(server):
    body = json.dumps(request(GENERATE, max_tokens=1)).encode().ljust(32 << 20)
    server.ok(GENERATE, body)
    assert_refused(server.call(GENERATE, body + b" "), 413, None, "32 MiB")
    assert_refused(server.call(GENERATE, b"", {"Content-Length": str(1 << 40)}), 413, None)


def test_128_top_logprobs_are_ordinary(server):
    choice = server.ok(CHAT, request(CHAT, logprobs=128, max_tokens=1))["choices"][0]
    top = choice["logprobs"]["content"][0]["top_logprobs"]
    everything = server.ok(CHAT, request(CHAT, logprobs=-1, max_tokens=1))["choices"][0]
    entries = everything["logprobs"]["content"][0]["top_logprobs"]
    assert len({entry["token_id"] for entry in entries}) == VOCAB_SIZE
    assert top == sorted(entries, key=lambda entry: -entry["logprob"])[:128]


def ignored(server, route, body):
    with server.send(route, body) as connection:
        reply = connection.getresponse()
        assert reply.status == 200, reply.read()
        return reply.headers["rollick-ignored-fields"]


def test_values_that_ask_for_nothing_pass_unremarked(server):
    body = request(GENERATE, max_tokens=1, output_kind=2, bad_words=[]) | {"features": None}
    assert ignored(server, GENERATE, body) is None
    body = request(CHAT, max_tokens=1, user="me", response_format={"type": "text"}, best_of=1)
    assert ignored(server, CHAT, body) is None


@pytest.mark.parametrize(
    ("route", "body"),
    [
        *((route, request(route, max_tokens=1)) for route in ROUTES),
        (CHAT, request(CHAT, max_tokens=1, stream=True)),
        ("/tokenize", {"messages": HELLO}),
        ("/detokenize", {"tokens": [1]}),
        (ABORT, {"request_ids": []}),
    ],
)
def test_an_unknown_field_is_named_in_a_header(server, route, body):
    assert ignored(server, route, body | {"colour": 1, "line\nbreak": 2}) == "colour, line?break"


def test_an_unknown_field_is_logged_once(server):
    for name in ["temprature", "temprature", "afterwards"]:
        assert ignored(server, GENERATE, request(GENERATE, max_tokens=1, **{name: 1})) == name
    server.wait_for_log("afterwards")
    assert server.log.count("temprature") == 1


def test_nested_fields_that_take_no_effect_are_named_too(server):
    body = request(CHAT, max_tokens=1, stream=True, stream_options={"colour": 1})
    assert ignored(server, CHAT, body) == "stream_options.colour"


@pytest.mark.parametrize(
    ("route", "fields", "param", "cause"),
    [
        (COMPLETIONS, {"n": 16_384, "prompt_logprobs": 300}, "prompt_logprobs", "all choices"),
        (
            COMPLETIONS,
            {"prompt": ["a"] * 8, "n": 16_384, "max_tokens": 64, "logprobs": 128},
            "logprobs",
            "all choices",
        ),
        (CHAT, {"messages": [0] * (2**20 + 1)}, "messages", "commas"),
    ],
)
def test_what_would_swell_in_memory_is_refused(server, route, fields, param, cause):
    assert_refused(server.call(route, request(route) | fields), 400, param, cause)


@pytest.mark.parametrize("route", ROUTES)
def test_numbers_past_32_bits_mean_as_much_as_possible(server, route):
    params = {
        "temperature": 1e300,
        "max_tokens": 2**40,
        "allowed_token_ids": [5],
        "stop_token_ids": [5],
    }
    assert server.ok(route, request(route, **params))["choices"][0]["token_ids"] == [5]
