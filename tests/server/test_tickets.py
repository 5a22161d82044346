"""Tickets that a server refuses at once, and the hosts that it will dial."""

import socket
import subprocess

import pytest
from api import ROUTES, assert_refused, request
from harness import BINARY, GENERATE
from split import ASK, KV, alone, choices, prefill, pulled, wait_until_free, watch
from uncached import fresh


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.2", 0)) as listener:
        listener.setblocking(False)
        yield listener


@pytest.fixture
def ticket(listener):
    """Well formed, and for the test's own listener."""
    host, port = listener.getsockname()
    ids = {"remote_block_ids": [[0]], "remote_engine_id": "e", "remote_request_id": "r"}
    return {"do_remote_prefill": True, "remote_host": host, "remote_port": port} | ids


@pytest.mark.parametrize("route", ROUTES)
def test_a_server_without_a_kv_port_names_the_flag(server, ticket, route):
    for params in ASK, ticket:
        assert_refused(server.call(route, request(route) | {KV: params}), 400, KV, "--kv-port")


def test_it_names_the_flag_for_extra_args_too(server):
    assert_refused(server.post(request(GENERATE, extra_args={KV: ASK})), 400, KV, "--kv-port")


@pytest.mark.parametrize("params", [None, {}, {"do_remote_decode": False}])
def test_parameters_that_ask_for_nothing_need_no_kv_port(server, params):
    assert server.ok(GENERATE, fresh() | {KV: params})[KV] is None


@pytest.mark.parametrize("key", ["do_remote_prefill", "remote_request_id", "remote_port"])
def test_a_ticket_that_lacks_a_key_is_refused(decoder, ticket, key):
    del ticket[key]
    assert_refused(decoder.post(fresh() | {KV: ticket}), 400, KV, key)


def test_a_ticket_cannot_be_streamed(prefiller):
    assert_refused(prefiller.post(fresh() | {KV: ASK, "stream": True}), 400, KV, "stream")


def test_a_decoder_dials_only_its_peers(server, start_kv, decoder, listener, ticket):
    with start_kv("--kv-peers", "127.0.0.3") as guarded:
        for host in "127.0.0.2", "localhost", "::ffff:127.0.0.2":
            body = fresh() | {KV: ticket | {"remote_host": host}}
            assert_refused(guarded.post(body), 400, KV, "--kv-peers")
        # This one is on the list, and its dial comes after any that the refusals began.
        body = prefill(decoder, fresh())
        assert choices(guarded, body) == alone(server, body)
    with pytest.raises(BlockingIOError):
        listener.accept()


def test_kv_host_is_the_address_in_tickets(start_kv, decoder):
    with start_kv("--kv-host", "localhost") as named:
        body, risen = prefill(named, fresh(40)), watch(decoder)
        assert body[KV]["remote_host"] == "localhost"
        decoder.ok(GENERATE, body)
        assert risen() == pulled(39)


def test_the_kv_port_listens_on_the_host_alone(prefiller, decoder):
    body = prefill(prefiller, fresh())
    with socket.socket() as probe:
        # A listener on every address would have taken this one too.
        probe.bind(("127.0.0.4", body[KV]["remote_port"]))
    decoder.ok(GENERATE, body)


def test_a_kv_flag_without_a_kv_port_is_an_error(folder):
    command = [BINARY, "serve", folder, "--port", "0", "--kv-lease-seconds", "5"]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 2 and "--kv-port" in run.stderr


def test_a_ticket_cannot_be_derived_from_another_or_from_the_requests_id(prefiller, decoder):
    body = fresh() | {"request_id": "chosen"}
    first, second = prefill(prefiller, body), prefill(prefiller, body)
    assert first[KV]["remote_request_id"] != second[KV]["remote_request_id"]
    for guess in "chosen", "generate-tokens-chosen":
        guessed = body | {KV: first[KV] | {"remote_request_id": guess}}
        assert_refused(decoder.post(guessed), 500, None, "lease")
    assert choices(decoder, first) == choices(decoder, second)
    wait_until_free(prefiller, decoder)
