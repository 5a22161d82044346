"""The HTTP routes, on a real process."""

import json
import socket
import subprocess
from urllib.parse import urlparse

import pytest
from harness import BINARY, serve
from tiny_models import VOCAB_SIZE, save_tiny


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = save_tiny(tmp_path_factory.mktemp("model"), max_position_embeddings=100_000)
    config = {"eos_token_id": [2, 3], "do_sample": True, "top_k": 1, "max_new_tokens": 1}
    (folder / "generation_config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with serve(folder, "--max-num-seqs", "1") as server:
        yield server


def test_health(server):
    assert server.call("/health") == (200, None)


def test_token_ids_alone_are_a_whole_request(server):
    status, reply = server.post({"token_ids": [1, 5, 9]})
    (choice,) = reply["choices"]
    assert (status, choice["finish_reason"], choice["logprobs"]) == (200, "stop", None)
    assert choice["token_ids"][-1] in (2, 3)
    assert reply["usage"]["total_tokens"] == 3 + len(choice["token_ids"])


def test_generation_config_sets_no_sampling_default(server):
    choices = server.generate([1], n=8, max_tokens=4, min_tokens=4, seed=3)["choices"]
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


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        ({"token_ids": [VOCAB_SIZE]}, 400, "outside the vocabulary"),
        ({"token_ids": [-1]}, 400, "token_ids"),
        ({"model": "other"}, 404, "other"),
        ({"stream": True}, 400, "stream"),
        ({"sampling_params": {"top_p": 0}}, 400, "top_p"),
        ({"sampling_params": {"temperature": 1e300}}, 400, "temperature"),
        ({"sampling_params": {"bad_words": ["a"]}}, 400, "bad_words"),
        ({"sampling_params": {"allowed_token_ids": [2, 3], "min_tokens": 1}}, 400, "min_tokens"),
    ],
)
def test_a_bad_request_is_refused_with_the_cause(server, body, status, cause):
    got, reply = server.post({"token_ids": [1]} | body)
    assert got == reply["error"]["code"] == status
    assert cause in reply["error"]["message"]


def test_a_client_that_leaves_frees_its_place(server):
    body = json.dumps({"token_ids": [1], "sampling_params": {"n": 1000, "ignore_eos": True}})
    head = "POST /inference/v1/generate HTTP/1.1\r\nHost: test\r\nContent-Type: application/json"
    url = urlparse(server.url)
    with socket.create_connection((url.hostname, url.port), timeout=0.3) as client:
        client.sendall(f"{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
        with pytest.raises(TimeoutError):
            client.recv(1)
    # The server runs one sample at a time, and the first request would take days.
    assert server.generate([1], max_tokens=1)["usage"]["completion_tokens"] == 1


def test_a_port_in_use_is_named(server, folder):
    port = str(urlparse(server.url).port)
    run = subprocess.run([BINARY, "serve", folder, "--port", port], capture_output=True, text=True)
    assert run.returncode == 2
    assert f"cannot listen on 127.0.0.1:{port}" in run.stderr
