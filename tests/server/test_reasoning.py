"""Thinking, and the calls that follow it, through the unmodified `openai` client."""

import contextlib
import json
from importlib.util import find_spec
from pathlib import Path

import openai
import pytest
from api import HELLO
from chat_models import save_scripted

TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"
SCHEMA = {"type": "object", "properties": {"n": {"$ref": "#/$defs/N"}}}
SCHEMA |= {"$defs": {"N": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "f", "description": "", "parameters": SCHEMA}}]
ASK = {"model": "tiny", "messages": HELLO, "tools": TOOLS}
THOUGHT = 'Or <tool_call>{"name": "draft"}</tool_call>?'
JSON_CALL = '{"name": "f", |"arguments": {"n": "2"}}'
# By template. A bar ends a token. Qwen3.5's prompt opens the thought.
SCRIPTS = {
    "qwen3": f"<th|ink>{THOUGHT}</thi|nk>So.|<tool_call>|{JSON_CALL}|</tool_call>",
    "qwen3_5_think": f"{THOUGHT}</thi|nk>So.|<tool_call>|<function=f><parameter=n>\n2\n"
    "</parameter></function>|</tool_call>",
    "llama3_1": JSON_CALL.replace("arguments", "parameters"),
    "mistral_medium_3_5": '[TOOL_CALLS]f[AR|GS]{"n": "2"}',
}


@contextlib.contextmanager
def chat_with(start, folder, name, *flags):
    template = (TEMPLATES / f"{name}.jinja").read_text()
    save_scripted(folder, SCRIPTS[name].encode().split(b"|"), template)
    with (
        start(*flags, model=folder) as server,
        openai.OpenAI(base_url=server.url + "/v1", api_key="unused") as client,
    ):
        yield client.chat.completions


def replies(chat, **ask):
    """The message whole, and as the client joins it from a stream."""
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in chat.create(**ask, stream=True):
        state.handle_chunk(chunk)
    return [
        reply.choices[0].message for reply in (chat.create(**ask), state.get_final_completion())
    ]


def parts(message):
    calls = [(c.function.name, json.loads(c.function.arguments)) for c in message.tool_calls or []]
    return getattr(message, "reasoning", None), message.content or "", calls


CALLS = [("f", {"n": "2"})]


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think"])
def test_thinking_has_its_own_field(start, tmp_path, name):
    with chat_with(start, tmp_path, name, "--reasoning-parser", "qwen3") as chat:
        for ask, expected in [
            ({}, (THOUGHT, "So.", CALLS)),
            ({"extra_body": {"include_reasoning": False}}, (None, "So.", CALLS)),
            ({"tools": [], "stop": "So."}, (THOUGHT, "", [])),
        ]:
            assert [*map(parts, replies(chat, **ASK | ask))] == [expected] * 2


@pytest.mark.parametrize("name", SCRIPTS)
def test_without_the_flag_it_stays_in_the_content_and_the_episode_goes_on(start, tmp_path, name):
    text = SCRIPTS[name].replace("|", "")
    content = text[: text.index("So.") + 3] if "So." in text else ""
    with chat_with(start, tmp_path, name) as chat:
        whole, streamed = replies(chat, **ASK)
        assert parts(whole) == parts(streamed) == (None, content, CALLS)
        result = {"role": "tool", "tool_call_id": whole.tool_calls[0].id, "content": "4"}
        empty = {"role": "assistant", "content": "Four.", "tool_calls": []}
        history = [*HELLO, whole, result, empty, *HELLO]
        assert parts(chat.create(**ASK | {"messages": history}).choices[0].message)[2] == CALLS


def test_a_thought_that_the_prompt_began_goes_on(start, tmp_path):
    with chat_with(start, tmp_path, "qwen3_5_think", "--reasoning-parser", "qwen3") as chat:
        goes_on = {"extra_body": {"continue_final_message": True}}
        for begun, reasoning in [("<think>\nFirst", THOUGHT), ("First", None)]:
            messages = [*HELLO, {"role": "assistant", "content": begun}]
            reply = chat.create(**ASK | goes_on | {"messages": messages})
            assert parts(reply.choices[0].message)[0] == reasoning
        goes_on["extra_body"]["add_generation_prompt"] = True
        with pytest.raises(openai.BadRequestError, match="starts a new message"):
            chat.create(**ASK | goes_on)
