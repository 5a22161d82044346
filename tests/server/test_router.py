"""Two servers behind the stock `vllm-router`."""

import pytest
from api import COMPLETIONS, ROUTES, assert_refused, request
from harness import GENERATE, vllm_router


@pytest.fixture(scope="module")
def workers(start):
    with start() as first, start() as second:
        yield first, second


@pytest.fixture(scope="module")
def router(workers):
    with vllm_router("--worker-urls", *(worker.url for worker in workers)) as router:
        yield router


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
