"""Two servers behind the stock `vllm-router`."""

import socket
import subprocess
import sys
from pathlib import Path

import pytest
from api import COMPLETIONS, ROUTES, assert_refused, request
from harness import GENERATE, Client, wait_for


def free_ports():
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        return [str(listener.getsockname()[1]) for listener in (a, b)]


@pytest.fixture(scope="module")
def workers(start):
    with start() as first, start() as second:
        yield first, second


@pytest.fixture(scope="module")
def router(workers):
    port, metrics_port = free_ports()
    command = [Path(sys.executable).with_name("vllm-router"), "--policy", "round_robin"]
    command += ["--worker-urls", *(worker.url for worker in workers)]
    command += ["--host", "127.0.0.1", "--port", port, "--worker-startup-check-interval", "1"]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", metrics_port]
    router = Client(f"http://127.0.0.1:{port}")

    def is_up():
        assert process.poll() is None, "the router ended"
        try:
            return router.call("/v1/models")[0] == 200
        except ConnectionError:
            return False

    with subprocess.Popen(command) as process:
        try:
            wait_for(is_up)
            yield router
        finally:
            process.kill()


@pytest.mark.parametrize("route", ROUTES)
def test_both_workers_answer_through_the_router_as_they_do_directly(router, workers, route):
    def generated():
        return [worker.metrics()["vllm:generation_tokens_total"] for worker in workers]

    body = request(route, logprobs=2, seed=7, max_tokens=5, ignore_eos=True) | {"model": "tiny"}
    (direct,), before = workers[0].ok(route, body)["choices"], generated()
    for _ in range(2):
        assert router.ok(route, body)["choices"] == [direct]
    for _ in range(2):
        choices = [chunk["choices"][0] for chunk in router.stream(route, body)]
        assert [id for choice in choices for id in choice["token_ids"]] == direct["token_ids"]
        assert choices[-1]["finish_reason"] == "length"
    assert generated() == [count + 10 for count in before]


def test_trls_batches_pass_through_the_router(router, workers):
    body = {"model": "tiny", "prompt": [[1, 2], [3]], "n": 2, "seed": 0, "top_k": 5, "logprobs": 0}
    body |= {"max_tokens": 3, "return_token_ids": True, "return_tokens_as_token_ids": True}
    assert router.ok(COMPLETIONS, body)["choices"] == workers[0].ok(COMPLETIONS, body)["choices"]


def test_a_refusal_passes_through_the_router(router):
    assert_refused(router.post(request(GENERATE, top_p=0)), 400, "top_p")
