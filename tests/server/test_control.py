"""Pausing, sleeping and resetting the prefix cache over HTTP."""

import contextlib
import json

import pytest
from api import (
    ABORT,
    CONTROL_QUERIES,
    CONTROLS,
    ENDLESS,
    assert_refused,
    cached_tokens,
    request,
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
