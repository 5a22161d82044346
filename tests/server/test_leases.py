"""How long a prefiller keeps a prompt's KV."""

import contextlib
import json

import pytest
from api import ABORT, COMPLETIONS, ENDLESS, assert_refused, request, wait_for_samples
from harness import GENERATE, wait_for
from split import ASK, KV, alone, choices, kv_use, prefill, pulled, wait_until_free, watch
from uncached import fresh
from wiretap import wiretap

# A machine that stalls for a lease's length loses it rightly, so a test then tries a longer one.
LEASE_SECONDS = ["2", "8", "32"]


@pytest.fixture(scope="module")
def one_slot(start_kv):
    with start_kv("--max-num-seqs", "1") as server:
        yield server


@contextlib.contextmanager
def occupied(server):
    with server.send(GENERATE, request(GENERATE, **ENDLESS)):
        wait_for_samples(server, 1, 0)
        yield


def test_a_lease_holds_the_prompts_blocks_until_they_are_read(start_kv, decoder):
    with start_kv("--kv-cache-tokens", "160") as prefiller:
        body = prefill(prefiller, fresh(40, max_tokens=30))
        assert kv_use(prefiller) == 0.3
        decoder.ok(GENERATE, body)
        wait_until_free(prefiller, decoder)


def test_leased_blocks_outlast_other_traffic_and_a_cache_reset(server, start_kv, decoder):
    with start_kv("--kv-cache-tokens", "160") as prefiller:
        body = prefill(prefiller, fresh(40))
        prefiller.ok("/reset_prefix_cache", {})
        for _ in range(2):
            prefiller.ok(GENERATE, fresh(100))
        assert choices(decoder, body) == alone(server, body)


def test_a_full_local_hit_releases_the_lease_unread(prefiller, decoder):
    body = prefill(prefiller, fresh())
    expected, risen = alone(decoder, body), watch(decoder)
    assert choices(decoder, body) == expected
    wait_until_free(prefiller, decoder)
    assert risen() == {}


@pytest.mark.parametrize(
    ("fields", "status"),
    [
        ({"sampling_params": {"top_p": 0}}, 400),
        ({"sampling_params": {"n": "two"}}, 400),
        ({"sampling_params": {"bad_words": [""]}}, 400),
        ({"token_ids": [1 << 20]}, 400),
        ({"model": "other"}, 404),
    ],
)
def test_a_refusal_releases_the_lease(prefiller, decoder, fields, status):
    assert decoder.post(prefill(prefiller, fresh()) | fields)[0] == status
    wait_until_free(prefiller)


def test_a_ticket_for_more_prompts_is_refused_and_all_are_released(prefiller, decoder):
    body = fresh(route=COMPLETIONS) | {"prompt": ["One", "Two"]}
    body = prefill(prefiller, body, COMPLETIONS) | {"prompt": "One"}
    assert_refused(decoder.call(COMPLETIONS, body), 400, KV, "2 prompts")
    wait_until_free(prefiller)


def test_a_paused_decoder_releases_the_lease(start_kv, prefiller):
    with start_kv() as decoder:
        decoder.ok("/pause", {})
        assert_refused(decoder.post(prefill(prefiller, fresh())), 503, None, "paused")
        wait_until_free(prefiller)


@pytest.mark.parametrize("leaves", [False, True], ids=["aborted", "left"])
def test_a_request_that_ends_in_the_queue_releases_the_lease(prefiller, one_slot, leaves):
    body = prefill(prefiller, fresh()) | {"request_id": "queued"}
    with occupied(one_slot), one_slot.send(GENERATE, body) as connection:
        wait_for_samples(one_slot, 1, 1)
        assert kv_use(prefiller) > 0
        if leaves:
            connection.close()
        else:
            one_slot.ok(ABORT, {"request_ids": "queued"})
            assert json.load(connection.getresponse())["choices"][0]["finish_reason"] == "abort"
        wait_until_free(prefiller)
    wait_until_free(one_slot)


def test_an_aborted_prefill_gives_no_ticket(prefiller):
    body = fresh(**ENDLESS) | {KV: ASK, "request_id": "prefill"}
    with prefiller.send(GENERATE, body) as connection:
        wait_for_samples(prefiller, 1, 0)
        prefiller.ok(ABORT, {"request_ids": "prefill"})
        reply = json.load(connection.getresponse())
    assert (reply["choices"][0]["finish_reason"], reply[KV]) == ("abort", None)
    wait_until_free(prefiller)


def test_a_client_that_leaves_during_a_prefill_frees_every_prompt(prefiller):
    # The first prompt ends and is leased while the second is still being computed.
    body = fresh(route=COMPLETIONS, max_tokens=1) | {"prompt": [[1] * 40, [2] * 90_000], KV: ASK}
    finished = 'vllm:request_success_total{finished_reason="length"}'
    before = prefiller.metrics()[finished]
    with prefiller.send(COMPLETIONS, body):
        wait_for(lambda: prefiller.metrics()[finished] > before)
    wait_until_free(prefiller)
    assert prefiller.metrics()[finished] == before + 1


def test_an_expired_lease_frees_an_idle_server_and_its_reused_blocks_are_not_sent(
    start_kv, decoder
):
    with start_kv("--kv-lease-seconds", "0.1", "--kv-cache-tokens", "64") as prefiller:
        risen, body = watch(prefiller), prefill(prefiller, fresh(40))
        wait_for(lambda: risen() == {"expired": 1})
        wait_until_free(prefiller)
        prefill(prefiller, fresh(60))
        assert_refused(decoder.post(body), 500, None, "expired")
        wait_until_free(prefiller, decoder)


def test_a_decoder_renews_while_its_queue_is_full(server, start_kv, one_slot):
    def outlives_a_younger_lease(seconds):
        with (
            start_kv("--kv-lease-seconds", seconds) as prefiller,
            contextlib.ExitStack() as blocker,
        ):
            expiries, risen = watch(prefiller), watch(one_slot)
            blocker.enter_context(occupied(one_slot))
            body = prefill(prefiller, fresh(40))
            with one_slot.send(GENERATE, body) as connection:
                wait_for(lambda: expiries() or one_slot.metrics()["vllm:num_requests_waiting"])
                # A younger lease that nobody renews is the clock.
                prefill(prefiller, fresh())
                wait_for(expiries)
                blocker.close()
                reply = json.load(connection.getresponse())
            if "choices" not in reply:
                assert "lease" in reply["error"]["message"]
                return False
            assert reply["choices"] == alone(server, body)
            assert (expiries(), risen()) == ({"expired": 1}, pulled(39))
            return True

    assert any(map(outlives_a_younger_lease, LEASE_SECONDS))


def test_renewals_do_not_keep_a_lease_for_ever(start_kv, one_slot):
    with start_kv("--kv-lease-seconds", "0.1") as prefiller, occupied(one_slot):
        risen = watch(prefiller)
        with one_slot.send(GENERATE, prefill(prefiller, fresh())):
            wait_for(lambda: risen() == {"expired": 1})
            wait_until_free(prefiller)
    wait_until_free(one_slot)


def test_a_lease_expires_when_its_decoder_falls_silent(start_kv, decoder):
    with start_kv("--kv-lease-seconds", "0.5") as prefiller:
        risen = watch(prefiller)
        with wiretap(decoder, prefill(prefiller, fresh())) as tap:
            tap.pass_claim()
            wait_for(lambda: risen() == {"expired": 1})
            wait_until_free(prefiller)


@pytest.mark.parametrize("control", ["/update_weights", "/sleep"])
def test_an_update_or_a_sleep_drops_the_leases(start_kv, decoder, folder, control):
    with start_kv() as prefiller:
        body = prefill(prefiller, fresh())
        # The same weights again, so that the fingerprints would agree.
        prefiller.ok(control, {"weight_dir": str(folder)} if "weights" in control else {})
        assert kv_use(prefiller) == 0
        prefiller.ok("/wake_up", {})
        assert_refused(decoder.post(body), 500, None, "lease")
        decoder.ok(GENERATE, prefill(prefiller, fresh()))
        wait_until_free(prefiller, decoder)
