"""Pausing, sleeping and resetting the prefix cache over HTTP."""

import contextlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from api import (
    ABORT,
    CONTROL_QUERIES,
    CONTROLS,
    ENDLESS,
    ROUTES,
    assert_refused,
    cached_tokens,
    request,
    wait_for_requests,
    wait_for_samples,
)
from harness import GENERATE, events, wait_for
from versions import PROMPT, SEEDED, assert_true_to_its_versions, joined, sample, update

SHORT = {"token_ids": PROMPT, "sampling_params": SEEDED}
LONG = request(GENERATE, logprobs=0, **ENDLESS) | {"token_ids": PROMPT, "request_id": "long"}


@contextlib.contextmanager
def under_way(server):
    """An endless stream that has tokens. Gives a function that reads it to its end."""
    with server.send(GENERATE, LONG | {"stream": True}) as connection:
        chunks = events(connection.getresponse())
        first = next(chunks)
        yield lambda: joined([first, *chunks])


def abort(server):
    server.ok(ABORT, {"request_ids": "long"})


def generated(server):
    return server.metrics()["vllm:generation_tokens_total"]


@pytest.mark.parametrize("route", CONTROLS + CONTROL_QUERIES)
def test_a_server_without_the_flag_refuses(server, route):
    body = {} if route in CONTROLS else None
    assert_refused(server.call(route, body), 403, None, "--enable-rl-control")


def test_the_api_key_guards_them_and_web_pages_are_kept_out(start):
    key = {"Authorization": "Bearer key"}
    with start("--enable-rl-control", "--api-key", "key") as server:
        assert_refused(server.call("/pause", {}), 401, None)
        assert_refused(server.call("/pause", {}, key | {"Origin": "null"}), 403, None, "web pages")
        assert server.ok("/is_paused", None, key) == {"is_paused": False}


def test_a_bad_option_is_named_and_changes_nothing(trainee):
    for path, body, param in [
        ("/pause?mode=later", b"", "mode"),
        ("/pause?clear_cache=perhaps", b"", "clear_cache"),
        ("/pause?mode=keep", {"mode": "wait"}, "mode"),
        ("/pause", b"[", None),
        ("/sleep?level=3", b"", "level"),
        ("/sleep", {"mode": "later"}, "mode"),
        ("/wake_up?tags=cache", b"", "tags"),
    ]:
        assert_refused(trainee.call(path, body), 400, param)
    assert trainee.ok("/is_paused") == {"is_paused": False}
    assert trainee.ok("/is_sleeping") == {"is_sleeping": False}


def test_a_pause_by_default_aborts_and_refuses_until_it_is_resumed(server, trainee):
    with under_way(trainee) as read:
        for _ in range(2):
            assert trainee.ok("/pause", b"") == {"status": "paused"}
        assert read()["finish_reason"] == "abort"
    assert trainee.ok("/is_paused") == {"is_paused": True}
    for stream in False, True:
        assert_refused(trainee.post(SHORT | {"stream": stream}), 503, None, "paused")
    assert trainee.call("/health")[0] == 200
    for _ in range(2):
        assert trainee.ok("/resume", b"") == {"status": "resumed"}
    assert trainee.ok("/is_paused") == {"is_paused": False}
    assert sample(trainee) == sample(server)


@pytest.mark.parametrize("resumed", [False, True])
def test_a_pause_that_waits_answers_when_requests_end_or_it_is_called_off(trainee, resumed):
    with under_way(trainee), trainee.send("/pause?mode=wait", b"") as pause:
        wait_for(lambda: trainee.ok("/is_paused")["is_paused"])
        assert_refused(trainee.post(SHORT), 503, None, "paused")
        so_far = generated(trainee)
        wait_for(lambda: generated(trainee) > so_far + 1)
        if resumed:
            trainee.ok("/resume", b"")
        else:
            abort(trainee)
        assert pause.getresponse().status == (409 if resumed else 200)


@pytest.mark.parametrize("control", ["/pause", "/sleep"])
def test_keep_freezes_requests_and_queues_new_ones(fresh_servers, trainee, control):
    with under_way(trainee) as read:
        trainee.ok(control, {"mode": "keep"})
        so_far = generated(trainee)
        assert trainee.metrics()["vllm:kv_cache_usage_perc"] == 0
        with trainee.send(GENERATE, SHORT) as queued:
            wait_for_samples(trainee, 0, 2)
            assert generated(trainee) == so_far
            trainee.ok("/resume" if control == "/pause" else "/wake_up", b"")
            assert json.load(queued.getresponse())["choices"] == [sample(fresh_servers["default"])]
        abort(trainee)
        choice = read()
    assert len(choice["token_ids"]) > so_far
    assert_true_to_its_versions(fresh_servers, PROMPT, choice)


def test_without_clear_cache_old_kv_goes_on_and_reaches_no_other_request(
    fresh_servers, trainee, trained
):
    with under_way(trainee) as read:
        # As Python's clients write it.
        trainee.ok("/pause?mode=keep&clear_cache=False", b"")
        assert update(trainee, trained)[0] == 200
        assert trainee.metrics()["vllm:kv_cache_usage_perc"] > 0
        trainee.ok("/resume", b"")
        assert sample(trainee) == sample(fresh_servers["new"])
        abort(trainee)
        choice = read()
    scores = fresh_servers["new"].score(PROMPT + choice["token_ids"])
    assert choice["weight_versions"][-1]["version"] == "new"
    assert choice["logprobs"]["content"][-1]["logprob"] != scores[-1]


def test_a_cache_reset_does_reset_and_leaves_running_requests_alone(fresh_servers, trainee):
    with under_way(trainee) as read:
        assert cached_tokens(trainee.ok(GENERATE, SHORT)) == 39
        assert trainee.ok("/reset_prefix_cache", b"") == {"success": True}
        assert cached_tokens(trainee.ok(GENERATE, SHORT)) == 0
        abort(trainee)
        assert_true_to_its_versions(fresh_servers, PROMPT, read())


def test_a_sleep_by_default_aborts_and_keeps_the_weights(server, trainee):
    with under_way(trainee) as read:
        for _ in range(2):
            assert trainee.ok("/sleep", b"") == {"status": "sleeping", "level": 1}
        assert read()["finish_reason"] == "abort"
    assert trainee.ok("/is_sleeping") == {"is_sleeping": True}
    assert_refused(trainee.post(SHORT), 503, None, "asleep")
    for _ in range(2):
        assert trainee.ok("/wake_up", b"") == {"status": "awake"}
    reply = trainee.ok(GENERATE, SHORT)
    assert (reply["choices"], cached_tokens(reply)) == ([sample(server)], 0)


def test_after_level_2_it_serves_only_once_it_has_all_weights(fresh_servers, trainee, trained):
    assert trainee.ok("/sleep?level=2", b"") == {"status": "sleeping", "level": 2}
    assert trainee.ok("/wake_up", b"") == {"status": "awake"}
    assert_refused(trainee.post(SHORT), 503, None, "level 2")
    assert trainee.ok("/weight_info")["fingerprint"] == ""
    assert update(trainee, trained)[0] == 200
    assert sample(trainee) == sample(fresh_servers["new"])


def test_it_wakes_once_both_tags_have_been_named(fresh_servers, trainee, trained):
    trainee.ok("/sleep?level=2", b"")
    assert trainee.ok("/wake_up?tags=weights", b"") == {"status": "sleeping"}
    assert update(trainee, trained)[0] == 200
    assert trainee.ok("/wake_up", {"tags": ["kv_cache"]}) == {"status": "awake"}
    assert sample(trainee) == sample(fresh_servers["new"])
    # The next sleep forgets them.
    trainee.ok("/sleep", b"")
    assert trainee.ok("/wake_up?tags=kv_cache", b"") == {"status": "sleeping"}
    assert trainee.ok("/wake_up?tags=kv_cache&tags=weights", b"") == {"status": "awake"}


def test_the_scheduling_tag_ends_a_pause_once_the_memory_is_back(trainee):
    trainee.ok("/pause", b"")
    trainee.ok("/sleep", b"")
    assert trainee.ok("/wake_up?tags=scheduling&tags=weights", b"") == {"status": "sleeping"}
    assert trainee.ok("/wake_up?tags=kv_cache", b"") == {"status": "awake"}
    assert trainee.ok("/is_paused") == {"is_paused": True}
    trainee.ok("/wake_up?tags=scheduling", b"")
    assert trainee.post(SHORT)[0] == 200


def test_a_reset_of_running_requests_drops_their_old_kv(fresh_servers, trainee, trained):
    with under_way(trainee) as read:
        trainee.ok("/pause?mode=keep&clear_cache=false", b"")
        assert update(trainee, trained)[0] == 200
        trainee.ok("/reset_prefix_cache?reset_running_requests=true", b"")
        so_far = generated(trainee)
        trainee.ok("/resume", b"")
        wait_for(lambda: generated(trainee) > so_far)
        # It does not wait for requests to end, either.
        trainee.ok("/reset_prefix_cache?reset_running_requests=true", b"")
        abort(trainee)
        assert_true_to_its_versions(fresh_servers, PROMPT, read())


@pytest.mark.parametrize("route", ROUTES)
def test_a_request_is_aborted_by_the_id_that_it_gave_or_with_all(trainee, route):
    def endless(name):
        return trainee.send(route, request(route, **ENDLESS) | {"request_id": name})

    with endless("ep1") as first, endless("ep2") as second, endless("ep10") as third:
        wait_for_requests(trainee, 3)
        assert_refused(trainee.call("/abort_requests", {"request_id": "ep1"}), 400, "request_ids")
        assert_refused(trainee.call(ABORT, {"request_ids": "ep2", "suffix": "x"}), 400, "suffix")
        for connection, path, body in [
            (first, ABORT, {"request_ids": ["ep1"]}),
            (second, "/abort_requests", {"request_ids": ["ep2"]}),
            (third, "/abort_requests", {}),
        ]:
            left = trainee.ok("/load")["server_load"] - 1
            assert trainee.ok(path, body) in (None, {"status": "aborted", "aborted": 1})
            assert json.load(connection.getresponse())["choices"][0]["finish_reason"] == "abort"
            wait_for_requests(trainee, left)


@pytest.mark.parametrize(("stop", "go"), [("/pause", "/resume"), ("/sleep", "/wake_up")])
def test_a_stream_that_races_a_stop_gets_one_status(trainee, stop, go):
    over, statuses = threading.Event(), []

    def stream():
        while not over.is_set():
            with trainee.send(GENERATE, SHORT | {"stream": True}) as connection:
                reply = connection.getresponse()
                statuses.append(reply.status)
                assert reply.status == 503 or all("choices" in chunk for chunk in events(reply))

    with ThreadPoolExecutor(8) as pool:
        streams = [pool.submit(stream) for _ in range(8)]
        try:
            while min(map(statuses.count, (200, 503))) < 100 and not any(s.done() for s in streams):
                trainee.ok(stop, b"")
                trainee.ok(go, b"")
        finally:
            over.set()
    for each in streams:
        each.result()
