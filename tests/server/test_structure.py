"""Constrained output on every route, through the unmodified `openai` client."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest
from api import CHAT, HELLO, ROUTES, assert_refused, ids_of, request
from chat_models import EOS, HERMES, QWEN_XML, WITH_TOOLS, save_chat
from harness import GENERATE

TEMPLATES = {
    "hermes": HERMES,
    "qwen": QWEN_XML,
    "llama": WITH_TOOLS.replace("CALL", '<|start_header_id|>"parameters"'),
    "mistral-list": WITH_TOOLS.replace("CALL", "[TOOL_CALLS]"),
    "mistral-args": WITH_TOOLS.replace("CALL", "[TOOL_CALLS][ARGS]"),
}
# What a random model needs to keep a value short.
BRIEF = {ord(" "): -100, ord("\t"): -100, ord("\r"): -100}


class Place(pydantic.BaseModel):
    north: bool


class Weather(pydantic.BaseModel):
    city: Literal["Orléans", "12"]
    days: int = pydantic.Field(ge=1, le=30)
    place: Place | None


class Time(pydantic.BaseModel):
    zones: list[Literal[1, 2]] = pydantic.Field(max_length=2)


TOOLS = [openai.pydantic_function_tool(model) for model in (Weather, Time)]
SCHEMAS = {tool["function"]["name"]: tool["function"]["parameters"] for tool in TOOLS}


def text_of(ids):
    return bytes(id for id in ids if id < 256).decode(errors="replace")


@pytest.mark.parametrize("route", ROUTES)
def test_every_route_holds_its_samples_to_a_grammar_whole_or_streamed(server, route):
    # As vLLM's own type writes it.
    structure = {"regex": "[ab]{3}é", "json": None, "_backend_was_auto": False}
    body = request(route, seed=3, max_tokens=9, structured_outputs=structure, bad_words=["aa"])
    (choice,) = server.ok(route, body)["choices"]
    assert re.fullmatch("(?!.*aa)[ab]{3}é", text_of(choice["token_ids"]))
    assert choice["finish_reason"] == "stop"
    assert ids_of(server.stream(route, body)) == choice["token_ids"]


def test_sglangs_fields_are_grammars_too(start):
    with start("--trainer", "slime") as server:
        for field in [{"regex": "7"}, {"json_schema": '{"const": 7}'}, {"ebnf": 'root ::= "7"'}]:
            reply = server.ok("/generate", {"input_ids": [1], "sampling_params": field})
            assert reply["text"].strip() == "7"


def test_a_decoder_holds_to_the_grammar_as_a_lone_server_does(server, prefiller, decoder):
    params = {"seed": 1, "structured_outputs": {"regex": "[a-z]{9}"}, "return_entropy": True}
    body = {"token_ids": [5] * 40, "sampling_params": params}
    first = {"sampling_params": params | {"max_tokens": 1, "min_tokens": 1}}
    first["kv_transfer_params"] = {"do_remote_decode": True}
    ticket = prefiller.ok(GENERATE, body | first)["kv_transfer_params"]
    reply = decoder.ok(GENERATE, body | {"kv_transfer_params": ticket})
    assert reply["choices"] == server.ok(GENERATE, body)["choices"]


def test_response_format_gives_objects_that_parse(client):
    ask = {"model": "tiny", "messages": HELLO, "n": 8, "seed": 0, "logit_bias": BRIEF}
    reply = client.chat.completions.parse(**ask, response_format=Weather, max_tokens=400)
    assert len({choice.message.parsed.model_dump_json() for choice in reply.choices}) > 4
    ask["logit_bias"] = BRIEF | {ord("}"): 100}
    reply = client.chat.completions.create(**ask, response_format={"type": "json_object"})
    assert {choice.message.content for choice in reply.choices} == {"{}"}


def test_a_refusal_names_the_field_that_the_grammar_came_from(server):
    schema = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"type": "float"}}}
    body = request(CHAT, response_format=schema)
    assert_refused(server.call(CHAT, body), 400, "response_format", "float")
    body["structured_outputs"] = {"regex": "a"}
    assert_refused(server.call(CHAT, body), 400, "structured_outputs", "response_format")
    body = request(CHAT, structured_outputs={"regex": "a"}, allowed_token_ids=[98])
    assert_refused(server.call(CHAT, body), 400, None, "leave no token")


def test_other_requests_are_served_while_a_grammar_is_compiled(start):
    # Thousands of times the work of a one-token request.
    fields = {f"f{i}": {"type": "string", "pattern": f"^a{i}[a-z]+$"} for i in range(1200)}
    schema = {"type": "object", "properties": fields, "required": [*fields]}
    slow = request(GENERATE, max_tokens=1, structured_outputs={"json": schema})
    with start() as server, ThreadPoolExecutor(10) as pool:
        # More than the server has threads to parse requests on.
        titled = [json.dumps(slow).replace("f0", f"g{i}").encode() for i in range(10)]
        compiling = [pool.submit(server.call, GENERATE, body) for body in titled]
        served = 0
        while not any(own.done() for own in compiling):
            server.generate([1], max_tokens=1)
            served += 1
    assert served > 5


@pytest.fixture(scope="module", params=TEMPLATES)
def chat(request, start, tmp_path_factory):
    folder = tmp_path_factory.mktemp("calls")
    save_chat(folder, TEMPLATES[request.param])
    with (
        start(model=folder) as server,
        openai.OpenAI(base_url=server.url + "/v1", api_key="unused") as client,
    ):

        def choices(bias=(), **fields):
            ask = {"tools": TOOLS, "n": 16, "seed": 0, "max_tokens": 600, "temperature": 3} | fields
            ask["logit_bias"] = BRIEF | {EOS: 3} | dict(bias)
            return client.chat.completions.create(model="tiny", messages=HELLO, **ask).choices

        choices.format = request.param
        yield choices


def checked_names(choice):
    functions = [call.function for call in choice.message.tool_calls or []]
    for function in functions:
        jsonschema.validate(json.loads(function.arguments), SCHEMAS[function.name])
    return tuple(function.name for function in functions)


def test_a_required_call_is_made_and_fits_its_schema(chat):
    choices = chat(tool_choice="required", bias={EOS: -100, EOS + 1: -100}, n=4)
    assert max(len(checked_names(choice)) for choice in choices) > 1
    choices = chat(tool_choice="required", parallel_tool_calls=False)
    assert {choice.finish_reason for choice in choices} == {"tool_calls"}
    assert {checked_names(choice) for choice in choices} == {("Weather",), ("Time",)}
    assert not any((choice.message.content or "").strip() for choice in choices)


def test_a_named_tool_is_called_once(chat):
    named = {"type": "function", "function": {"name": "Time"}}
    assert {checked_names(choice) for choice in chat(tool_choice=named)} == {("Time",)}
    with pytest.raises(openai.BadRequestError, match="not among the tools"):
        chat(tool_choice=named, tools=TOOLS[:1])


def test_a_strict_tool_may_be_passed_over_and_otherwise_fits(chat):
    # Lures the model into a call where one token opens it.
    choices = chat(bias={259: 12, ord("{"): 14, EOS: 12}, parallel_tool_calls=False, n=48)
    names = {checked_names(choice) for choice in choices}
    assert () in names
    assert len(names) > 1 or chat.format.startswith("mistral")
    assert not any("<tool_call>" in (choice.message.content or "") for choice in choices)


def test_with_tools_and_a_response_format_a_reply_is_a_call_or_the_object(chat):
    form = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"const": [7]}}}
    choices = chat(response_format=form, parallel_tool_calls=False, n=48)
    answers = [choice.message.content for choice in choices if not checked_names(choice)]
    assert 0 < len(answers) < len(choices)
    assert all(json.loads(answer) == [7] for answer in answers)


def test_a_keyword_that_no_grammar_can_express_is_refused_only_in_a_strict_tool(chat):
    unique = {"type": "array", "uniqueItems": True, "maxItems": 0}
    function = {"name": "f", "parameters": {"properties": {"a": unique}, "required": ["a"]}}
    ask = {"tool_choice": "required", "n": 1, "parallel_tool_calls": False}
    (choice,) = chat(tools=[{"type": "function", "function": function}], **ask)
    assert json.loads(choice.message.tool_calls[0].function.arguments) == {"a": []}
    with pytest.raises(openai.BadRequestError, match="uniqueItems") as refusal:
        chat(tools=[{"type": "function", "function": function | {"strict": True}}], **ask)
    assert refusal.value.param == "tools"
    # Where no call is forced, such a tool has always been accepted.
    chat(tools=[{"type": "function", "function": function | {"strict": True}}], max_tokens=1)


def test_arguments_fit_schemas_that_refer_to_themselves_or_combine_keywords(chat):
    small = {"type": "integer", "minimum": 1, "maximum": 3}
    properties = {
        "twin": {"type": "array", "items": {"$ref": "#"}, "maxItems": 1},
        "low": small | {"anyOf": [{"type": "integer"}]},
        "same": {"allOf": [{"$ref": "#/properties/low"}]},
        "mixed": {"anyOf": [{"const": "a b"}, {"$ref": "#/$defs/small"}, {"type": "null"}]},
    }
    schema = {"properties": properties, "required": ["low", "same", "mixed"], "type": "object"}
    schema["$defs"] = {"small": small}
    tool = {"type": "function", "function": {"name": "f", "parameters": schema, "strict": True}}
    choices = chat(tools=[tool], tool_choice="required", parallel_tool_calls=False, n=32)
    calls = [json.loads(choice.message.tool_calls[0].function.arguments) for choice in choices]
    for arguments in calls:
        jsonschema.validate(arguments, schema)
    assert any(arguments.get("twin") for arguments in calls)
    assert {type(arguments["mixed"]) for arguments in calls} == {str, int, type(None)}


def test_with_a_reasoning_parser_the_grammar_starts_after_the_thinking(start, tmp_path):
    save_chat(tmp_path, HERMES + "{{ '<think>\n' }}")
    body = request(CHAT, seed=0, structured_outputs={"choice": ["yes"]})
    with start("--reasoning-parser", "qwen3", model=tmp_path) as server:
        (choice,) = server.ok(CHAT, body | {"thinking_token_budget": 6})["choices"]
        chunks = server.stream(CHAT, body | {"thinking_token_budget": 6})
        forced = [mark for chunk in chunks for mark in chunk["choices"][0]["forced"]]
        free = server.ok(CHAT, body | {"max_tokens": 6})["choices"][0]["token_ids"]
        ended = server.ok(CHAT, body | {"reasoning_ended": True})["choices"][0]["message"]
    assert choice["message"]["content"] == ended["content"] == "yes"
    assert choice["message"]["reasoning"]
    # The prompt's newline is the first of the six.
    assert choice["forced"] == forced == [False] * 5 + [True] * 8 + [False] * 4
    assert free[:5] == choice["token_ids"][:5]


def test_a_message_that_has_begun_its_answer_cannot_think(start):
    messages = [*HELLO, {"role": "assistant", "content": "Answer: "}]
    body = request(CHAT, structured_outputs={"choice": ["yes"]}, logit_bias={ord("<"): 100})
    with start("--reasoning-parser", "qwen3") as server:
        reply = server.ok(CHAT, body | {"messages": messages, "continue_final_message": True})
    assert reply["choices"][0]["message"]["content"] == "yes"
