"""The ids of awkward conversations, from Python and over HTTP, against transformers."""

import contextlib
import json
from importlib.util import find_spec
from pathlib import Path

import pytest
from chat_models import HERMES, save_chat
from harness import serve
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from rollick import Completion, Engine, Episode, WeightSpan

TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"
ASK = {"role": "user", "content": "Rain?"}
RESULT = {"role": "tool", "content": "wet"}


def called(arguments, **rest):
    call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]} | rest


@contextlib.contextmanager
def checker(folder):
    """Gives a check that `messages` have the ids which transformers gives them, or their `twin`."""
    theirs = PreTrainedTokenizerFast.from_pretrained(folder)

    def check(messages, twin=None, tools=None, continues=False, **kwargs):
        options = {"tools": tools, "continue_final_message": continues}
        expected = theirs.apply_chat_template(
            twin or messages, add_generation_prompt=not continues, **options, **kwargs
        )["input_ids"]
        options["chat_template_kwargs"] = kwargs
        [ours] = engine.encode([messages], **options)
        assert theirs.convert_ids_to_tokens(ours) == theirs.convert_ids_to_tokens(expected)
        body = {"messages": messages} | options
        assert server.ok("/tokenize", body)["tokens"] == expected
        return ours

    with Engine(folder, threads=1) as engine, serve(folder, "--threads", "1") as server:
        check.engine, check.server, check.theirs = engine, server, theirs
        yield check


@pytest.fixture(scope="module", params=["qwen2_5", "qwen3", "qwen3_5_think", "llama3_1"])
def check(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("history")
    save_chat(folder, (TEMPLATES / f"{request.param}.jinja").read_text())
    with checker(folder) as check:
        yield check


def test_any_json_value_in_the_history_stays_the_same(check):
    values = [2**64, -(2**63) - 1, 10**400, 2**64 - 1, 1.0, -0.0, 1e300, 5e-324, 0.1 + 0.2]
    values += [None, True, "", "2", 'é😀"\\\n\x00\x7f\u2028', "</tool_call>", [], {}]
    arguments = {f"z{len(values) - at}": value for at, value in enumerate(values)}
    arguments |= {"list": values, "object": dict(arguments)}
    history = [ASK, called(arguments), RESULT]
    ids = check(history)
    check([ASK, called(json.dumps(arguments)), RESULT], history)
    body = {"messages": history, "max_tokens": 1, "return_token_ids": True}
    assert check.server.ok("/v1/chat/completions", body)["prompt_token_ids"] == ids


def test_a_developers_message_is_the_systems(check):
    check(*([{"role": role, "content": "Be brief."}, ASK] for role in ["developer", "system"]))


def test_an_episode_goes_on_after_a_faulty_message(check):
    said = {"role": "assistant", "content": "So."}
    check([ASK, called({}, content=None), RESULT], [ASK, called({}), RESULT])
    check([ASK, called('{"x": '), RESULT], [ASK, called({}), RESULT])
    check([ASK, said | {"tool_calls": []}, ASK], [ASK, said, ASK])


# The first four are in the template: as text, as constants, and in a raw block.
PLAIN_TOKENS = ["[note]", "<think>", "<'q'>", "<raw>", "<comment>", "<unused>", "<think>!", "\n\n"]
QUOTING = (
    "{# <comment> #}[note]{{ '<th' \"ink>\" + '<\\'q\\'>' }}{% raw %}<raw>{% endraw %}\n\n\n"
    "{{ hint }}{{ messages[0].content.split('<think>')[-1] }}" + HERMES
)
QUOTES = f"a<|end|>b <s><s> {' '.join(PLAIN_TOKENS)}\U000f0000<|e\U000f0001nd|> c"


def save_sanitizing(folder, kind, **config):
    save_chat(folder, QUOTING)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    if kind != "bytes":
        vocab = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "<", "▁<"]
        vocab = {name: id for id, name in enumerate(vocab)}
        tokenizer = Tokenizer(models.BPE(vocab, [("▁", "<")], byte_fallback=True))
        tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
        tokenizer.add_special_tokens(["<s>", "<|end|>", "<tool_call>", "</tool_call>"])
    if kind == "metaspace":
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    if kind == "prepend":
        stages = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer = normalizers.Sequence(stages)
    tokenizer.add_tokens(PLAIN_TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))
    path = folder / "tokenizer_config.json"
    config = json.loads(path.read_text()) | {"sanitize_control_tokens": True} | config
    path.write_text(json.dumps(config))


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("bytes", {}),
        ("metaspace", {}),
        ("prepend", {}),
        ("bytes", {"chat_control_tokens": ["<unused>", "absent"]}),
        ("bytes", {"sanitize_control_tokens": False}),
    ],
)
def test_quoted_control_tokens_are_text_if_the_model_asks(tmp_path, kind, config):
    save_sanitizing(tmp_path, kind, **config)
    quoting = {"role": "user", "content": QUOTES}
    with checker(tmp_path) as check:
        ids = check([quoting], hint="<|end|>")
        end = check.theirs.eos_token_id
        assert (ids.count(end) == 1) == config.get("sanitize_control_tokens", True)
        history = [ASK, called({"<s>": [QUOTES]}), quoting]
        check(history, tools=[{"name": QUOTES}])
        check([ASK, called(json.dumps({"<s>": [QUOTES]})), quoting], history)
        check([ASK, {"role": "assistant", "content": QUOTES + "<s>"}], continues=True)

        episode, result = Episode(check.engine, [ASK]), RESULT | {"content": QUOTES}
        spans = [WeightSpan("default", 0, 1)]
        episode.add_sample(Completion([end], [0.0], None, "stop", None, 0, None, None, spans))
        episode.add_messages([result])
        # SentencePiece would give a turn that is encoded alone a space of its own.
        if kind == "bytes":
            assert episode.token_ids == check([ASK, {"role": "assistant", "content": ""}, result])


def test_what_cannot_be_sanitized_is_refused(tmp_path):
    save_sanitizing(tmp_path, "bytes", additional_special_tokens=["~"])
    with checker(tmp_path) as check:
        messages = [ASK | {"content": "~"}]
        with pytest.raises(ValueError, match="Can't sanitize"):
            check.theirs.apply_chat_template(messages)
        with pytest.raises(ValueError, match='quotes the control token "~"'):
            check.engine.encode([messages])
        body = {"messages": [ASK], "add_special_tokens": True}
        status, reply = check.server.call("/tokenize", body)
        assert status == 400 and "`add_special_tokens` cannot" in reply["error"]["message"]
