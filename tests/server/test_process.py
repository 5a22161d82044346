"""Listening and shutting down."""

import json
import signal
import subprocess
from urllib.parse import urlparse

import pytest
from api import ENDLESS, ended, request, wait_for_requests, wait_for_samples
from harness import BINARY, GENERATE, PATIENCE, events, wait_for
from split import alone, choices, prefill, pulled, watch
from uncached import fresh


def test_it_listens_on_loopback_and_names_a_port_in_use(server, folder):
    url = urlparse(server.url)
    assert url.hostname == "127.0.0.1"
    for flags in (["--port"], ["--port", "0", "--kv-port"]):
        command = [BINARY, "serve", folder, *flags, str(url.port)]
        run = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
        [line] = run.stderr.splitlines()
        assert run.returncode == 2 and f"127.0.0.1:{url.port}" in line and "in use" in line


def refuses_connections(server):
    try:
        server.call("/health")
    except ConnectionError as error:
        return isinstance(error, ConnectionRefusedError)


def test_sigterm_lets_requests_finish_and_takes_no_more(start):
    with (
        start("--max-num-seqs", "1", "--shutdown-timeout", "9999") as server,
        server.send("/health") as idle,
        server.send(GENERATE, request(GENERATE, **ENDLESS)) as blocker,
    ):
        idle.getresponse().read()
        wait_for_samples(server, 1, 0)
        with server.send(GENERATE, request(GENERATE, max_tokens=20, ignore_eos=True)) as last:
            wait_for_samples(server, 1, 1)
            server.process.terminate()
            wait_for(lambda: refuses_connections(server))
            blocker.close()
            (choice,) = json.load(last.getresponse())["choices"]
            assert (len(choice["token_ids"]), choice["finish_reason"]) == (20, "length")
            assert server.process.wait(PATIENCE) == 0


def test_a_client_that_does_not_read_cannot_keep_the_process_alive(start):
    body = request(GENERATE, logprobs=128, n=20, max_tokens=128, ignore_eos=True) | {"stream": True}
    with start("--shutdown-timeout", "0") as server, server.send(GENERATE, body):
        wait_for(lambda: ended(server, "length") == 20)
        server.process.terminate()
        assert server.process.wait(PATIENCE) == 0
        server.wait_for_log("aborting 1 requests")


@pytest.mark.parametrize(("timeout", "second_signal"), [("1", False), ("9999", True)])
def test_the_timeout_or_a_second_signal_aborts_what_still_runs(start, timeout, second_signal):
    body = request(GENERATE, **ENDLESS)
    with (
        start("--shutdown-timeout", timeout) as server,
        server.send(GENERATE, body) as whole,
        server.send(GENERATE, body | {"stream": True}) as stream,
    ):
        wait_for_requests(server, 2)
        wait_for(lambda: server.metrics()["vllm:time_to_first_token_seconds_count"] == 2)
        server.process.terminate()
        server.wait_for_log(f"2 requests have {timeout} s to finish")
        if second_signal:
            server.process.send_signal(signal.SIGINT)
        assert list(events(stream.getresponse()))[-1]["choices"][0]["finish_reason"] == "abort"
        (choice,) = json.load(whole.getresponse())["choices"]
        assert choice["finish_reason"] == "abort" and choice["token_ids"]
        assert server.process.wait(PATIENCE) == 0


@pytest.mark.parametrize("control", ["/pause?mode=keep", "/sleep?mode=keep"])
def test_sigterm_aborts_at_once_what_only_a_control_call_could_finish(start, control):
    with (
        start("--enable-rl-control", "--shutdown-timeout", "9999") as server,
        server.send(GENERATE, request(GENERATE, **ENDLESS)) as kept,
    ):
        wait_for_samples(server, 1, 0)
        server.ok(control, b"")
        server.process.terminate()
        assert json.load(kept.getresponse())["choices"][0]["finish_reason"] == "abort"
        assert server.process.wait(PATIENCE) == 0


@pytest.mark.parametrize("fetched", [True, False])
def test_a_prefiller_outlives_sigterm_until_its_kv_is_fetched_or_time_is_up(
    start_kv, decoder, server, fetched
):
    with start_kv("--shutdown-timeout", "9999" if fetched else "1") as prefiller:
        body = prefill(prefiller, fresh())
        prefiller.process.terminate()
        wait_for(lambda: refuses_connections(prefiller))
        if fetched:
            risen = watch(decoder)
            assert choices(decoder, body) == alone(server, body)
            assert risen() == pulled(39)
        assert prefiller.process.wait(PATIENCE) == 0
