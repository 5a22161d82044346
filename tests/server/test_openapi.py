"""The OpenAPI document is valid, and true to the server."""

import pytest
from api import (
    ABORT,
    ADAPTER_ROUTES,
    CHAT,
    COMPLETIONS,
    CONTROL_QUERIES,
    CONTROLS,
    HELLO,
    ROUTES,
    request,
)
from harness import GENERATE
from jsonschema import Draft202012Validator, ValidationError
from openapi_spec_validator import validate
from sglang_api import SGLANG_CONTROLS, SGLANG_QUERIES
from split import ASK, KV
from uncached import fresh

FULL = {"logprobs": 2, "prompt_logprobs": 1, "max_tokens": 3, "n": 2, "stop": ["a"], "top_k": 4}
MASKED = {"max_new_tokens": 2, "top_p": 0.5, "custom_params": {"return_top_p_token_ids": True}}
SCORED = {"return_logprob": True, "logprob_start_len": [0, -1], "top_logprobs_num": 2}
EXCHANGES = [
    (GENERATE, {"token_ids": [1], "sampling_params": {"max_tokens": 1}}),
    (GENERATE, request(GENERATE, return_sampling_mask=True, **FULL) | {"return_token_ids": True}),
    (GENERATE, request(GENERATE, logit_bias={"7": 99}, stop_token_ids=[7])),
    (GENERATE, {"token_ids": []}),
    (COMPLETIONS, {"prompt": [[1], [2]]}),
    (COMPLETIONS, request(COMPLETIONS, echo=True, **FULL)),
    (CHAT, {"messages": HELLO, "max_tokens": 1}),
    (CHAT, request(CHAT, **FULL)),
    ("/tokenize", {"prompt": "a", "return_token_strs": True}),
    ("/tokenize", {"messages": HELLO}),
    ("/detokenize", {"tokens": [97]}),
    ("/v1/models", None),
    ("/version", None),
    ("/load", None),
    ("/generate", {"input_ids": [1], "sampling_params": {"max_new_tokens": 1}}),
    ("/generate", {"text": ["ab", "c"], "sampling_params": 2 * [MASKED]} | SCORED),
    *((path, None) for path in SGLANG_QUERIES),
]


@pytest.fixture(scope="module")
def document(server):
    return server.ok("/openapi.json")


def check(document, described, value):
    """Also refuses a field at the top that the document lacks."""
    schema = described["content"]["application/json"]["schema"]
    if "$ref" in schema:
        schema = schema | {"unevaluatedProperties": False}
    Draft202012Validator(schema | {"components": document["components"]}).validate(value)


def test_the_document_is_valid_and_has_every_route(document):
    validate(document)
    assert set(document["paths"]) == {path for path, _ in EXCHANGES} | {
        ABORT,
        *ADAPTER_ROUTES,
        *CONTROLS,
        *CONTROL_QUERIES,
        *SGLANG_CONTROLS,
        "/health_generate",
        "/health",
        "/metrics",
    }


@pytest.mark.parametrize(("path", "body"), EXCHANGES)
def test_real_requests_and_replies_match_it(server, document, path, body):
    operation = document["paths"][path]["post" if body else "get"]
    if body:
        check(document, operation["requestBody"], body)
    status, reply = server.call(path, body)
    check(document, operation["responses"]["200" if status == 200 else "default"], reply)


def test_routed_experts_match_it(kinds, document):
    for route in ROUTES:
        operation = document["paths"][route]["post"]
        body = request(route, max_tokens=2, routed_experts_prompt_start=1)
        check(document, operation["requestBody"], body)
        check(document, operation["responses"]["200"], kinds("mixture").server.ok(route, body))
    schemas = document["components"]["schemas"]
    assert "routed_experts" in schemas["Ending"]["properties"]
    assert "routed_experts_prompt_start" in schemas["Sampling"]["properties"]


def test_a_ticket_matches_it_going_out_and_coming_in(prefiller, decoder, document):
    operation, body = document["paths"][GENERATE]["post"], fresh()
    reply = prefiller.ok(GENERATE, body | {KV: ASK})
    check(document, operation["responses"]["200"], reply)
    check(document, operation["requestBody"], body | {KV: reply[KV]})
    decoder.ok(GENERATE, body | {KV: reply[KV]})


@pytest.mark.parametrize("route", ROUTES)
def test_chunks_match_the_schema_of_a_whole_reply(server, document, route):
    body = request(route, logprobs=1, max_tokens=2) | {"stream_options": {"include_usage": True}}
    for chunk in server.stream(route, body):
        check(document, document["paths"][route]["post"]["responses"]["200"], chunk)


@pytest.mark.parametrize("route", ROUTES)
def test_it_requires_a_prompt_as_the_server_does(document, route):
    with pytest.raises(ValidationError, match="required"):
        check(document, document["paths"][route]["post"]["requestBody"], {})
