"""Tool calls, through the unmodified `openai` client."""

import contextlib
import json

import openai
import pytest
from api import HELLO
from chat_models import HERMES, OTHER_TOOLS, QWEN_XML, save_scripted

PROPERTIES = {"city": {"type": "string"}, "days": {"type": "integer"}}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": {"properties": PROPERTIES}}}
    for name in ["weather", "time"]
]
CALLS = [("weather", {"city": "Orléans", "days": 3}), ("time", {"city": "12"})]
# The first call's tags are special tokens, and the second's are cut into ordinary ones.
SCRIPTS = {
    HERMES: b'Looking.|<tool_call>|\n{"name": "wea|ther", "arguments": {"city": "Orl\xc3|\xa9ans", '
    b'"days": 3}}\n|</tool_call>|\n<tool|_call>{"name": "time", "arguments": {"city": "12"}}</|'
    b"tool_call>",
    QWEN_XML: b"Looking.|<tool_call>|\n<function=wea|ther>\n<parameter=city>\nOrl\xc3|\xa9ans\n"
    b"</parameter>\n<parameter=days>\n3\n</parameter>\n</function>\n|</tool_call>|\n<tool|_call>"
    b"<function=time><parameter=city>\n12\n</parameter></function></|tool_call>",
    OTHER_TOOLS: b"Looking.",
}
ASK = {"model": "tiny", "messages": HELLO, "tools": TOOLS}


@contextlib.contextmanager
def chat_with(start, folder, template):
    save_scripted(folder, SCRIPTS[template].split(b"|"), template)
    with (
        start(model=folder) as server,
        openai.OpenAI(base_url=server.url + "/v1", api_key="unused") as client,
    ):
        yield server, client.chat.completions


@pytest.fixture(scope="module", params=[HERMES, QWEN_XML], ids=["hermes", "qwen"])
def chat(request, start, tmp_path_factory):
    with chat_with(start, tmp_path_factory.mktemp("tools"), request.param) as (_, chat):
        yield chat


def calls_of(choice):
    functions = [call.function for call in choice.message.tool_calls or []]
    return [(function.name, json.loads(function.arguments)) for function in functions]


@pytest.mark.parametrize("streams", [False, True])
def test_calls_are_returned_apart_from_the_text(chat, streams):
    if streams:
        chunks = chat.create(**ASK, n=2, stream=True)
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in chunks:
            state.handle_chunk(chunk)
        choices = state.get_final_completion().choices
    else:
        choices = chat.create(**ASK, n=2).choices
    for choice in choices:
        assert (choice.message.content, choice.finish_reason) == ("Looking.", "tool_calls")
        assert calls_of(choice) == CALLS
    assert len({call.id for choice in choices for call in choice.message.tool_calls}) == 4


def test_without_parallel_calls_only_the_first_is_returned(chat):
    assert calls_of(chat.create(**ASK, parallel_tool_calls=False).choices[0]) == CALLS[:1]


def test_a_call_that_a_stop_string_ends_is_whole(chat):
    (choice,) = chat.create(**ASK, stop="</tool_call>").choices
    assert (choice.finish_reason, calls_of(choice)) == ("tool_calls", CALLS[:1])


def test_a_call_that_eos_ends_is_whole(start, tmp_path):
    save_scripted(tmp_path, [b"<tool_call>", b'{"name": "time"}'], HERMES)
    with start(model=tmp_path) as server:
        (choice,) = server.ok("/v1/chat/completions", ASK)["choices"]
    assert [call["function"]["name"] for call in choice["message"]["tool_calls"]] == ["time"]


def test_a_call_that_is_cut_short_stays_text(chat):
    (choice,) = chat.create(**ASK, max_tokens=3).choices
    assert (choice.finish_reason, calls_of(choice)) == ("length", [])
    assert choice.message.content.startswith("Looking.<tool_call>\n")


def test_calls_can_be_turned_off(chat):
    (choice,) = chat.create(**ASK, tool_choice="none").choices
    assert (choice.finish_reason, calls_of(choice)) == ("stop", [])


def test_a_returned_call_goes_back_into_the_template_as_an_object(start, tmp_path):
    with chat_with(start, tmp_path, HERMES) as (server, chat):
        message = chat.create(**ASK).choices[0].message
        result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Rain"}
        turn = ASK | {"messages": [*HELLO, message, result]}
        reply = chat.create(**turn, extra_body={"return_token_ids": True})
        prompt = server.ok("/detokenize", {"tokens": reply.prompt_token_ids})["prompt"]
    assert '"arguments": {"city": "Orléans", "days": 3}' in prompt
    assert prompt.endswith("[tool]Rain<|end|>[assistant]")


def test_tools_are_refused_by_name_for_another_template(start, tmp_path):
    with chat_with(start, tmp_path, OTHER_TOOLS) as (_, chat):
        with pytest.raises(openai.BadRequestError) as refusal:
            chat.create(**ASK)
        assert refusal.value.param == "tools"
        assert chat.create(**ASK | {"tools": []}).choices[0].message.content == "Looking."
