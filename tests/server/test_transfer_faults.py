"""A transfer that goes wrong gives the right tokens or an error, and frees its blocks."""

import json
import random

import pytest
from api import ABORT, assert_refused, logprobs_of
from harness import GENERATE
from split import KV, alone, choices, kv_use, prefill, pulled, wait_until_free, watch
from tiny_models import save_tiny
from uncached import fresh
from wiretap import CHECKSUM_BYTES, CLAIM_BYTES, GREETING_BYTES, dial, receive, sealed, wiretap

# 13 MB of the wide model's KV, which is more than the sockets hold.
WIDE_TOKENS, WIDE_BYTES = 401, 400 * 8 * 2 * 4 * 128 * 4


@pytest.fixture(scope="module")
def forgiving(start_kv):
    """It has the default policy."""
    with start_kv(policy=None) as server:
        yield server


@pytest.fixture(params=["fail", "recompute"])
def victim(request, prefiller, decoder, forgiving):
    """A decoder under each policy."""
    victim = decoder if request.param == "fail" else forgiving
    yield victim
    wait_until_free(prefiller, victim)


@pytest.fixture
def assert_failed(server, decoder, victim):
    """Checks the outcome of the test's one failed transfer against the policy."""
    risen, logged = watch(victim), len(victim.log)

    def assert_failed(outcome, body, cause):
        status, reply = outcome
        if victim is decoder:
            assert_refused(outcome, 500, None, cause)
        else:
            assert (status, reply["choices"]) == (200, alone(server, body))
        assert risen()["failures"] == 1
        victim.wait_for_log(rf"(?s)\A.{{{logged}}}.*a KV transfer failed[^\n]*{cause}")
        # Nothing of it may stay in the prefix cache.
        assert alone(victim, body) == alone(server, body)

    return assert_failed


@pytest.fixture(scope="module")
def wide_model(tmp_path_factory):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 8, "head_dim": 128}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 4}
    return save_tiny(tmp_path_factory.mktemp("wide"), **sizes, **heads)


def test_the_decoder_samples_from_the_bytes_that_it_pulls(server, prefiller, decoder):
    def through_tap(change):
        body = prefill(prefiller, fresh(max_tokens=1))
        with wiretap(decoder, body) as tap:
            for number, frame in enumerate(tap.take_frames()):
                tap.decoder.sendall(sealed(change(frame[:-CHECKSUM_BYTES]), number))
            return logprobs_of(tap.outcome()[1]["choices"][0]), logprobs_of(alone(server, body)[0])

    intact, expected = through_tap(lambda data: data)
    assert intact == expected
    altered, expected = through_tap(lambda data: bytes(64) + data[64:])
    assert altered != expected


@pytest.mark.parametrize("fault", ["flipped", "swapped"])
def test_a_corrupt_stream_fails_its_checksum(prefiller, victim, assert_failed, fault):
    body = prefill(prefiller, fresh())
    with wiretap(victim, body) as tap:
        first, second, third = tap.take_frames()
        flipped = bytes([third[0] ^ 1]) + third[1:]
        frames = [first, second, flipped] if fault == "flipped" else [first, third, second]
        tap.decoder.sendall(b"".join(frames))
        assert_failed(tap.outcome(), body, "checksum")


def test_a_stream_that_lacks_its_last_byte_fails(prefiller, victim, assert_failed):
    body = prefill(prefiller, fresh())
    with wiretap(victim, body) as tap:
        tap.decoder.sendall(b"".join(tap.take_frames())[:-1])
        tap.decoder.close()
        assert_failed(tap.outcome(), body, "eof")


@pytest.mark.parametrize(
    ("greeting", "cause"), [(b"RLKV\2\0\0\0", "version 2"), (b"HTTP/1.1", "does not speak")]
)
def test_a_prefiller_of_another_protocol_is_named(
    prefiller, victim, assert_failed, greeting, cause
):
    body = prefill(prefiller, fresh())
    with wiretap(victim, body) as tap:
        tap.prefiller.sendall(receive(tap.decoder, CLAIM_BYTES))
        tap.decoder.sendall(greeting + receive(tap.prefiller, GREETING_BYTES + 1)[8:])
        assert_failed(tap.outcome(), body, cause)


def test_a_ticket_works_once(prefiller, victim, assert_failed):
    body = prefill(prefiller, fresh())
    victim.ok(GENERATE, body)
    victim.ok("/reset_prefix_cache", {})
    assert_failed(victim.post(body), body, "used before")


def test_a_ticket_for_another_prompt_fails(prefiller, victim, assert_failed):
    body = prefill(prefiller, fresh())
    body["token_ids"][20] ^= 1
    assert_failed(victim.post(body), body, "differ in the prompt")


def test_a_ticket_for_another_salt_fails(prefiller, victim, assert_failed):
    body = prefill(prefiller, fresh()) | {"cache_salt": None}
    assert_failed(victim.post(body), body, "differ in cache_salt")


def test_kv_from_other_weights_is_not_taken(start_kv, trained, victim, assert_failed):
    with start_kv() as prefiller:
        prefiller.ok("/update_weights", {"weight_dir": str(trained), "weight_version": "default"})
        body = prefill(prefiller, fresh())
        assert_failed(victim.post(body), body, "differ in their weights")
        wait_until_free(prefiller)


def test_kv_of_another_layout_is_not_taken(start_kv, wide_model, victim, assert_failed):
    with start_kv(model=wide_model) as prefiller:
        body = prefill(prefiller, fresh(5))
        assert_failed(victim.post(body), body, "differ in KV layout")
        wait_until_free(prefiller)


def test_a_failure_ends_a_stream_with_an_error(prefiller, decoder):
    (event,) = decoder.stream(GENERATE, prefill(prefiller, fresh()) | {"cache_salt": None})
    assert_refused((500, event), 500, None, "cache_salt")


@pytest.mark.parametrize("fault", ["killed", "updated", "none"])
def test_a_prefiller_that_goes_in_mid_transfer_leaves_the_bits_as_they_are(
    start_kv, wide_model, fault
):
    with (
        start_kv(model=wide_model) as prefiller,
        start_kv(model=wide_model, policy="recompute") as decoder,
    ):
        body, risen = prefill(prefiller, fresh(WIDE_TOKENS)), watch(decoder)
        expected = alone(prefiller, body)
        with wiretap(decoder, body) as tap:
            tap.pass_read()
            tap.decoder.sendall(receive(tap.prefiller, 1 << 20))
            if fault == "killed":
                prefiller.process.kill()
                prefiller.process.wait()
            elif fault == "updated":
                prefiller.ok("/update_weights", {"weight_dir": str(wide_model)})
                assert kv_use(prefiller) == 0
            whole = (1 << 20) + tap.pass_rest() > WIDE_BYTES
            assert tap.outcome()[1]["choices"] == expected
        assert whole == (fault == "none")
        assert risen() == (pulled(400) if whole else {"asked": 400, "failures": 1})
        wait_until_free(decoder)


def test_other_requests_go_on_while_a_transfer_stalls(server, prefiller, decoder):
    body = prefill(prefiller, fresh())
    with wiretap(decoder, body) as tap:
        first, *rest = tap.take_frames()
        tap.decoder.sendall(first)
        # Also the same prompt, which must not find the half-filled blocks.
        for other in fresh(), prefill(prefiller, fresh()), body | {KV: None}:
            assert choices(decoder, other) == alone(server, other)
        tap.decoder.sendall(b"".join(rest))
        assert tap.outcome()[1]["choices"] == alone(server, body)
    wait_until_free(prefiller, decoder)


@pytest.mark.parametrize("stage", ["claim", "frames"])
def test_a_stalled_transfer_times_out(server, start_kv, prefiller, stage):
    with start_kv("--kv-timeout-seconds", "1", policy="recompute") as decoder:
        body, risen = prefill(prefiller, fresh(40)), watch(decoder)
        with wiretap(decoder, body) as tap:
            if stage == "claim":
                tap.prefiller.sendall(receive(tap.decoder, CLAIM_BYTES))
            else:
                tap.decoder.sendall(tap.take_frames()[0])
            assert tap.outcome()[1]["choices"] == alone(server, body)
        assert risen() == {"asked": 39, "failures": 1}
        decoder.wait_for_log("silent for too long")
        wait_until_free(prefiller, decoder)


@pytest.mark.parametrize("leaves", [False, True], ids=["aborted", "left"])
def test_an_abort_during_a_transfer_hangs_up_and_is_no_failure(server, prefiller, decoder, leaves):
    body, risen = prefill(prefiller, fresh(40, n=2)) | {"request_id": "cut"}, watch(decoder)
    with wiretap(decoder, body) as tap:
        tap.decoder.sendall(tap.take_frames()[0])
        if leaves:
            tap.http.close()
        else:
            decoder.ok(ABORT, {"request_ids": "cut"})
            ends = [(c["finish_reason"], c["token_ids"]) for c in tap.outcome()[1]["choices"]]
            assert ends == 2 * [("abort", [])]
        assert receive(tap.decoder, 1) == b""
    wait_until_free(prefiller, decoder)
    assert risen() == {"asked": 39}
    assert alone(decoder, body) == alone(server, body)


def test_an_update_of_the_decoder_calls_off_its_transfer(
    fresh_servers, start_kv, prefiller, trained
):
    body = prefill(prefiller, fresh())
    with start_kv() as decoder, wiretap(decoder, body) as tap:
        tap.decoder.sendall(tap.take_frames()[0])
        decoder.ok("/pause", {"mode": "keep"})
        decoder.ok("/update_weights", {"weight_dir": str(trained), "weight_version": "new"})
        assert receive(tap.decoder, 1) == b""
        decoder.ok("/resume", {})
        assert tap.outcome()[1]["choices"] == alone(fresh_servers["new"], body)
        wait_until_free(prefiller, decoder)


def test_garbage_on_the_kv_port_gets_no_kv_and_costs_no_lease(server, prefiller, decoder):
    body, noise = prefill(prefiller, fresh()), random.Random(0).randbytes(36)
    for garbage, answer in [
        (json.dumps(body[KV]).encode(), b""),
        (b"RLKV\2\0\0\0" + noise, b""),
        (b"RLKV\1\0\0\0" + noise, b"\1"),
        (b"RLKV\1\0\0\0" + noise[:32] + b"\xff" * 4, b"\1"),
    ]:
        with dial(body[KV]) as connection:
            greeting = receive(connection, GREETING_BYTES)
            assert greeting == b"RLKV\1\0\0\0" + (3_600_000).to_bytes(4, "little")
            connection.sendall(garbage)
            assert receive(connection, 100) == answer
    prefiller.wait_for_log("version 2 of the KV protocol")
    # A connection that says nothing holds up no other.
    with dial(body[KV]):
        assert choices(decoder, body) == alone(server, body)


def test_a_read_past_the_last_block_gets_no_kv(prefiller, decoder):
    with wiretap(decoder, prefill(prefiller, fresh())) as tap:
        tap.pass_claim()
        tap.prefiller.sendall(receive(tap.decoder, 161) + b"\xff" * 4)
        assert receive(tap.prefiller, 100) == b"\0"
    wait_until_free(prefiller, decoder)
    assert "panicked" not in prefiller.log
