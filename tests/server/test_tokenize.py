"""Text to ids, and back."""

import pytest
from api import HELLO, assert_refused
from chat_models import BOS, CONTEXT, EOS
from tiny_models import VOCAB_SIZE


@pytest.mark.parametrize(
    ("body", "tokens"),
    [
        ({"prompt": "né"}, [BOS, *"né".encode()]),
        ({"prompt": "a<|end|>", "add_special_tokens": False}, [97, EOS]),
        ({"messages": HELLO}, [BOS, *b"[user]Hello", EOS, *b"[assistant]"]),
        ({"messages": HELLO, "add_generation_prompt": False}, [BOS, *b"[user]Hello", EOS]),
    ],
)
def test_prompts_and_conversations_become_ids(server, body, tokens):
    expected = {"count": len(tokens), "max_model_len": CONTEXT, "tokens": tokens}
    assert server.ok("/tokenize", body) == expected | {"token_strs": None}


def test_a_templates_options_are_reported_as_ignored_beside_a_plain_prompt(server):
    with server.send("/tokenize", {"prompt": "a", "add_generation_prompt": True}) as connection:
        assert connection.getresponse().headers["rollick-ignored-fields"] == "add_generation_prompt"


def test_tokens_are_spelled_as_in_the_vocabulary(server):
    reply = server.ok("/tokenize", {"prompt": " a", "return_token_strs": True})
    assert reply["token_strs"] == ["<s>", "Ġ", "a"]


def test_ids_become_text_with_their_special_tokens(server):
    assert server.ok("/detokenize", {"tokens": [BOS, *"né".encode()]}) == {"prompt": "<s>né"}


def test_what_cannot_be_converted_is_refused(server):
    assert_refused(server.call("/tokenize", {"prompt": "a", "messages": HELLO}), 400, "prompt")
    assert_refused(server.call("/detokenize", {"tokens": [VOCAB_SIZE]}), 400, "tokens")
