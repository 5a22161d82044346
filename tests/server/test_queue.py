"""Requests that wait, leave, are aborted or are not read."""

import json

import pytest
from api import (
    ABORT,
    ENDLESS,
    ROUTES,
    assert_refused,
    ended,
    request,
    wait_for_requests,
    wait_for_samples,
)
from harness import GENERATE, events, wait_for


@pytest.mark.parametrize("route", ROUTES)
def test_an_aborted_stream_ends_and_its_neighbour_goes_on(narrow, route):
    body = request(route, **ENDLESS) | {"stream": True}
    with narrow.send(route, body) as first:
        chunks = events(first.getresponse())
        chunk = next(chunks)
        with narrow.send(route, body):
            wait_for_samples(narrow, 1, 1)
            narrow.ok(ABORT, {"request_ids": ["unknown", chunk.get("id") or chunk["request_id"]]})
            assert list(chunks)[-1]["choices"][0]["finish_reason"] == "abort"
            wait_for_samples(narrow, 1, 0)
            assert ended(narrow, "abort") == 1


@pytest.mark.parametrize("id", ["mine", "generate-tokens-mine"])
def test_an_aborted_request_returns_its_tokens_so_far(narrow, id):
    body = request(GENERATE, n=2, seed=0, **ENDLESS) | {"request_id": "mine"}
    with narrow.send(GENERATE, body) as connection:
        wait_for_requests(narrow, 1)
        wait_for(lambda: narrow.metrics()["vllm:generation_tokens_total"])
        assert narrow.call(ABORT, {"request_ids": id}) == (200, None)
        begun, waiting = json.load(connection.getresponse())["choices"]
    assert [begun["finish_reason"], waiting["finish_reason"]] == ["abort", "abort"]
    again = request(GENERATE, seed=0, ignore_eos=True, max_tokens=len(begun["token_ids"]))
    assert begun["token_ids"] == narrow.ok(GENERATE, again)["choices"][0]["token_ids"]
    assert waiting["token_ids"] == []


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_aborts_all_its_samples(narrow, route, stream):
    with narrow.send(route, request(route, n=3, **ENDLESS) | {"stream": stream}):
        wait_for_samples(narrow, 1, 2)
    wait_for_samples(narrow, 0, 0)
    assert (ended(narrow, "abort"), narrow.metrics()["vllm:kv_cache_usage_perc"]) == (3, 0)


@pytest.mark.parametrize(
    ("priority", "headers"), [(-1, {}), (9, {"X-Vllm-Priority": "-1"})], ids=["field", "header"]
)
def test_a_lower_priority_passes_those_who_wait(narrow, priority, headers):
    with narrow.send(GENERATE, request(GENERATE, **ENDLESS)) as running:
        wait_for_samples(narrow, 1, 0)
        with narrow.send(GENERATE, request(GENERATE, **ENDLESS)):
            wait_for_samples(narrow, 1, 1)
            body = request(GENERATE, max_tokens=1, ignore_eos=True) | {"priority": priority}
            with narrow.send(GENERATE, body, headers) as urgent:
                wait_for(lambda: ended(narrow, "length") or narrow.ok("/load")["server_load"] == 3)
                running.close()
                assert json.load(urgent.getresponse())["choices"][0]["finish_reason"] == "length"
                assert ended(narrow, "length") == 1


def test_a_full_queue_answers_503_until_it_has_room(start):
    with start("--max-queued-samples", "4", "--max-num-seqs", "4") as server:
        assert_refused(server.post(request(GENERATE, n=5)), 400, "n", "--max-queued-samples")
        two = request(GENERATE, n=2, max_tokens=1)
        with server.send(GENERATE, request(GENERATE, n=3, **ENDLESS)):
            wait_for_samples(server, 3, 0)
            assert_refused(server.post(two), 503, None, "queue is full")
            assert_refused(server.post(two | {"stream": True}), 503, None, "queue is full")
            server.generate([1], max_tokens=1)
        wait_for_requests(server, 0)
        assert len(server.generate([1], n=4, max_tokens=1)["choices"]) == 4


def test_a_reader_that_never_reads_holds_up_nobody(start):
    # About 25 MB, which is more than the sockets hold.
    body = request(GENERATE, logprobs=128, n=20, max_tokens=128, ignore_eos=True) | {"stream": True}
    with start() as server, server.send(GENERATE, body) as connection:
        wait_for(lambda: ended(server, "length") == 20)
        server.generate([1], max_tokens=3)
        assert server.metrics()["vllm:kv_cache_usage_perc"] == 0
        assert server.ok("/load") == {"server_load": 1}
        chunks = events(connection.getresponse())
        assert sum(len(chunk["choices"][0]["token_ids"]) for chunk in chunks) == 20 * 128
