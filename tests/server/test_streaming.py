"""A stream, joined, equals the whole reply."""

import pytest
from api import CHAT, COMPLETIONS, ROUTES, assert_refused, request
from chat_models import EOS, save_scripted
from harness import GENERATE
from safetensors.torch import load_file, save_file

USAGE = {"stream_options": {"include_usage": True}}
# Each chunk repeats these, and the rest of it adds to what came before.
CONSTANT = {"index", "seed"}


def extend(whole, part):
    for key, value in part.items():
        if whole.get(key) is None:
            whole[key] = value
        elif key in CONSTANT:
            assert value == whole[key]
        elif isinstance(value, dict):
            extend(whole[key], value)
        elif value is not None:
            whole[key] += value


def assert_stream_equals_whole(server, route, body):
    """Returns the whole reply's choices. The salts keep cached tokens out of the usage."""
    whole = server.ok(route, body | {"cache_salt": f"whole {route} {body}"})
    *chunks, last = server.stream(route, body | USAGE | {"cache_salt": f"stream {route} {body}"})
    choices = [{} for _ in whole["choices"]]
    for chunk in chunks:
        (part,) = chunk["choices"]
        if "delta" in part:
            part["message"] = part.pop("delta")
        assert choices[part["index"]].get("finish_reason") is None
        assert chunk["usage"] is None
        extend(choices[part["index"]], part)
    assert choices == whole["choices"]
    assert (last["choices"], last["usage"]) == ([], whole["usage"])
    assert chunks[0].get("prompt_token_ids") == whole.get("prompt_token_ids")
    return whole["choices"]


def text_of(choice):
    return choice["text"] if "text" in choice else choice["message"]["content"]


@pytest.mark.parametrize("route", ROUTES)
def test_random_bytes_that_end_in_every_way(server, route):
    allowed = [*"abé€".encode(), 97, EOS]
    params = {"allowed_token_ids": allowed, "stop": ["ab", "é"], "temperature": 9, "seed": 0}
    body = request(route, logprobs=3, n=32, max_tokens=10, **params) | {"return_token_ids": True}
    choices = assert_stream_equals_whole(server, route, body)
    endings = {(choice["finish_reason"], choice["stop_reason"]) for choice in choices}
    assert endings == {("length", None), ("stop", None), ("stop", "ab"), ("stop", "é")}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("params", "text", "tokens", "stop_reason"),
    [
        ({}, "Un café, 5 €. Merci", 8, None),
        ({"stop": "€. M"}, "Un café, 5 ", 6, "€. M"),
        ({"stop": ["x", "é,"], "include_stop_str_in_output": True}, "Un café,", 3, "é,"),
        ({"stop": [" caf", "a"]}, "Un c", 2, "a"),
        ({"stop": ["café!", "Merci!"]}, "Un café, 5 €. Merci", 8, None),
        ({"max_tokens": 5}, "Un café, 5 \ufffd", 5, None),
        ({"stop_token_ids": [0x82]}, "Un café, 5 \ufffd", 5, 0x82),
    ],
)
def test_split_characters_and_stops_inside_tokens(
    speaker, route, params, text, tokens, stop_reason
):
    body = request(route, logprobs=1, n=2, seed=0, **params)
    for choice in assert_stream_equals_whole(speaker, route, body):
        assert (choice["token_ids"], choice["stop_reason"]) == (
            speaker.script[:tokens],
            stop_reason,
        )
        assert route == GENERATE or text_of(choice) == text


def test_several_echoed_prompts(server):
    body = request(COMPLETIONS, n=2, seed=0, max_tokens=4, echo=True, prompt=["one", "two"])
    choices = assert_stream_equals_whole(server, COMPLETIONS, body)
    assert [choice["text"][:3] for choice in choices] == ["one", "one", "two", "two"]


def test_sampling_masks(server):
    body = request(GENERATE, seed=0, max_tokens=4, top_k=2, return_sampling_mask=True)
    (choice,) = assert_stream_equals_whole(server, GENERATE, body)
    assert [len(mask) for mask in choice["sampling_mask"]] == [2] * 4


def test_usage_comes_only_on_request_and_may_come_with_every_chunk(start):
    body = request(CHAT, max_tokens=3, ignore_eos=True)
    # Without drafts, each token has its own chunk, after the one with the role.
    with start("--speculation", "off") as server:
        assert [chunk["usage"] for chunk in server.stream(CHAT, body)] == [None] * 4
        body["stream_options"] = {"include_usage": True, "continuous_usage_stats": True}
        counts = [chunk["usage"]["completion_tokens"] for chunk in server.stream(CHAT, body)]
    assert counts == [0, 1, 2, 3, 3]


def test_a_failure_midway_ends_a_stream_with_the_whole_replys_error(start, tmp_path):
    script = save_scripted(tmp_path, [b"One", b" two"])
    weights = load_file(tmp_path / "model.safetensors")
    weights["model.embed_tokens.weight"][script[1]] = float("nan")
    save_file(weights, tmp_path / "model.safetensors")
    with start(model=tmp_path) as server:
        outcome = server.call(COMPLETIONS, request(COMPLETIONS))
        assert_refused(outcome, 500, None, "not finite")
        *chunks, last = server.stream(COMPLETIONS, request(COMPLETIONS))
        assert "".join(text_of(chunk["choices"][0]) for chunk in chunks) == "One two"
        assert last == outcome[1]
        assert server.generate([1], max_tokens=1)["choices"][0]["token_ids"] == script[:1]


def test_a_stop_string_in_the_middle_of_a_launch_ends_the_sample_there(start, tmp_path):
    pieces = [f"w{number} ".encode() for number in range(12)]
    script = save_scripted(tmp_path, pieces, head_dim=64, num_hidden_layers=1)
    body = request(COMPLETIONS, logprobs=2, n=2, seed=0, stop="3 w")
    replies, launched = [], []
    for steps in ["1", "8"]:
        flags = ["--device", "cuda-emulator", "--decode-steps", steps, "--max-num-seqs", "2"]
        with start(*flags, "--kv-cache-tokens", "256", model=tmp_path) as server:
            assert server.ok(COMPLETIONS, body)["usage"]["completion_tokens"] == 10
            launched.append(server.metrics()["rollick:graph_steps_total"])
            replies.append(assert_stream_equals_whole(server, COMPLETIONS, body))
    assert launched[0] < 8 <= launched[1], "only the longer launch runs far past the stop"
    assert replies[0] == replies[1]
    assert [(c["text"], c["token_ids"]) for c in replies[1]] == [("w0 w1 w2 w", script[:5])] * 2
