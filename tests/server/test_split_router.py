"""Two prefillers and two decoders behind the stock `vllm-router`."""

import pytest
from api import ROUTES, assert_refused, ids_of
from harness import GENERATE, vllm_router
from split import alone, choices, pulled, wait_until_free, watch
from uncached import fresh


@pytest.fixture(scope="module")
def workers(start_kv, prefiller, decoder):
    with start_kv() as second_prefiller, start_kv() as second_decoder:
        yield [prefiller, second_prefiller], [decoder, second_decoder]


@pytest.fixture(scope="module")
def router(workers):
    flags = ["--vllm-pd-disaggregation"]
    flags += ["--prefill-policy", "round_robin", "--decode-policy", "round_robin"]
    for role, servers in zip(["--prefill", "--decode"], workers, strict=True):
        flags += [word for server in servers for word in (role, server.url)]
    with vllm_router(*flags) as router:
        yield router


@pytest.mark.parametrize("route", ROUTES)
def test_all_four_take_part_and_give_one_servers_bits(server, router, workers, route):
    def prefilled():
        return [worker.metrics()["vllm:prompt_tokens_total"] for worker in prefillers]

    prefillers, decoders = workers
    before, watches = prefilled(), [watch(decoder) for decoder in decoders]
    for _ in range(2):
        body = fresh(route=route) | {"model": "tiny"}
        reply = router.ok(route, body)
        assert reply["choices"] == alone(server, body, route)
    for _ in range(2):
        body = fresh(route=route) | {"model": "tiny"}
        assert ids_of(router.stream(route, body)) == alone(server, body, route)[0]["token_ids"]
    tokens = reply["usage"]["prompt_tokens"]
    assert prefilled() == [count + 2 * tokens for count in before]
    assert [risen() for risen in watches] == 2 * [pulled(2 * (tokens - 1), transfers=2)]
    wait_until_free(*prefillers, *decoders)


def test_a_group_of_samples_is_one_transfer(server, router, workers):
    body, watches = fresh(40, n=3), [watch(decoder) for decoder in workers[1]]
    assert choices(router, body) == alone(server, body)
    assert [gains for risen in watches if (gains := risen())] == [pulled(39)]


def test_the_prefillers_refusal_reaches_the_client(router):
    assert_refused(router.call(GENERATE, fresh(top_p=0)), 400, "top_p")
