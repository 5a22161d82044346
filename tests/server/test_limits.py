"""Each stated limit, just past its bound, on a server that has little memory to spare."""

import contextlib
import json
import re
import resource
import signal
from pathlib import Path

import pytest
from api import CHAT, COMPLETIONS, ROUTES, assert_refused, request, wait_for_requests
from harness import GENERATE, wait_for

MIB = 1 << 20
CONTEXT = 32_768
QUEUED_SAMPLES, MAX_N = 131_072, 16_384


def cap_memory(server, spare):
    """Lets the process map only `spare` more bytes of writable memory."""
    pid = server.process.pid
    mapped = int(re.search(r"VmData:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) << 10
    resource.prlimit(pid, resource.RLIMIT_CORE, (0, 0))
    resource.prlimit(pid, resource.RLIMIT_DATA, (mapped + spare, mapped + spare))


ENDED = "vllm:e2e_request_latency_seconds_count"


@pytest.fixture
def start_capped(start):
    @contextlib.contextmanager
    def start_capped(context=CONTEXT, spare=256 * MIB):
        sizes = ["--max-model-len", str(context), "--kv-cache-tokens", str(context)]
        with start("--enable-rl-control", *sizes) as server:
            cap_memory(server, spare)
            yield server

    return start_capped


@pytest.fixture
def capped(start_capped):
    with start_capped() as server:
        yield server
        assert server.generate([1], max_tokens=1)["usage"]["completion_tokens"] == 1


def padded_body(size):
    return json.dumps(request(GENERATE, max_tokens=1)).encode().ljust(size)


def test_the_cap_ends_a_server_that_needs_more(start_capped):
    with start_capped(spare=16 * MIB) as server:
        server.generate([1], max_tokens=1)
        with pytest.raises(ConnectionError):
            server.call(GENERATE, padded_body(32 * MIB))
        server.wait_for_log("memory allocation of")
        assert server.process.wait() == -signal.SIGABRT


def test_a_body_may_have_32_mib_and_no_more(capped):
    capped.ok(GENERATE, padded_body(32 * MIB))
    assert_refused(capped.call(GENERATE, padded_body(32 * MIB + 1)), 413, None, "32 MiB")
    assert_refused(capped.call(GENERATE, b"", {"Content-Length": str(1 << 40)}), 413, None)


def test_one_request_may_not_ask_for_more_samples_than_the_queue_holds(capped):
    body = {"prompt": [[1]] * (QUEUED_SAMPLES + 1)}
    assert_refused(capped.call(COMPLETIONS, body), 400, "n", "--max-queued-samples")


def test_a_queue_full_to_the_last_sample_refuses_one_more(capped):
    capped.ok("/pause", {"mode": "keep"})
    with contextlib.ExitStack() as waiting:
        for _ in range(QUEUED_SAMPLES // MAX_N):
            waiting.enter_context(capped.send(GENERATE, request(GENERATE, n=MAX_N)))
        wait_for_requests(capped, QUEUED_SAMPLES // MAX_N)
        assert_refused(capped.post(request(GENERATE)), 503, None, "queue is full")
    wait_for_requests(capped, 0)
    capped.ok("/resume", {})


def test_a_queue_full_of_prompt_tokens_refuses_one_more(start_capped):
    prompts, length = 1024, 8192
    body = json.dumps({"prompt": [[1] * length] * prompts}).encode()
    jobs = 2**28 // (prompts * length)
    with start_capped(spare=1536 * MIB) as server:
        server.ok("/pause", {"mode": "keep"})
        with contextlib.ExitStack() as waiting:
            for job in range(jobs):
                waiting.enter_context(server.send(COMPLETIONS, body))
                wait_for_requests(server, job + 1)
            assert_refused(server.post({"token_ids": [1]}), 503, None, f"{2**28} prompt tokens")
        wait_for_requests(server, 0)
        server.ok("/resume", {})
        server.generate([1], max_tokens=1)


def test_the_results_of_a_prompt_may_not_pass_a_gibibyte(start_capped):
    wide = {"n": MAX_N, "max_tokens": 64, "logprobs": 256}
    with start_capped(spare=1536 * MIB) as server:
        # Samples that cannot stop are refused before any work.
        assert_refused(server.post(request(GENERATE, ignore_eos=True, **wide)), 400, None, "1 GiB")
        assert server.metrics()["vllm:generation_tokens_total"] == 0
        assert_refused(server.post(request(GENERATE, **wide)), 400, None, "1 GiB")
        server.generate([1], max_tokens=1)


@pytest.mark.parametrize("streams", [False, True])
def test_results_that_nobody_reads_share_one_budget(start, streams):
    def wide(n):
        return request(GENERATE, n=n, max_tokens=64, ignore_eos=True, logprobs=256)

    with start("--max-result-mib", "16") as server:
        # Each fits alone, and its JSON is more than the sockets hold.
        with contextlib.ExitStack() as unread:
            for count in range(1, 4 if streams else 2):
                unread.enter_context(server.send(GENERATE, wide(80) | {"stream": streams}))
                wait_for(lambda count=count: server.metrics()[ENDED] == 80 * count)
            assert_refused(server.post(wide(80)), 503, None, "--max-result-mib")
            server.generate([1], max_tokens=8)
        wait_for(lambda: server.post(wide(80))[0] == 200)


def test_a_prompt_must_be_shorter_than_the_context(start_capped):
    with start_capped(context=64) as server:
        assert_refused(server.post({"token_ids": [1] * 64}), 400, "token_ids")
        assert server.generate([1] * 63)["usage"]["completion_tokens"] == 1


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("name", "most", "past"),
    [
        ("stop", ["a"] * 64, ["a"] * 65),
        ("stop", ["a" * 1024], ["é" * 512 + "a"]),
        ("stop_token_ids", [1] * 1024, [1] * 1025),
    ],
    ids=["strings", "bytes", "ids"],
)
def test_stops_are_limited(capped, route, name, most, past):
    capped.ok(route, request(route, max_tokens=1, **{name: most}))
    assert_refused(capped.call(route, request(route, **{name: past})), 400, name, name)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("name", "past"), [("n", MAX_N + 1), ("logprobs", 1025), ("prompt_logprobs", 1025)]
)
def test_counts_are_limited(capped, route, name, past):
    param = "top_logprobs" if (route, name) == (CHAT, "logprobs") else name
    assert_refused(capped.call(route, request(route, **{name: past})), 400, param, param)


@pytest.mark.parametrize(
    ("name", "most"),
    [("request_id", "é" * 512), ("cache_salt", "é" * 1024)],
    ids=["bytes", "characters"],
)
def test_names_are_limited(capped, name, most):
    body = request(GENERATE, max_tokens=1)
    capped.ok(GENERATE, body | {name: most})
    assert_refused(capped.post(body | {name: most + "a"}), 400, name)


@pytest.mark.parametrize(("context", "most"), [(64, MIB), (CONTEXT, 64 * CONTEXT)])
def test_a_text_far_past_the_context_is_not_tokenized(start_capped, context, most):
    text = "a" * (most + 1)
    with start_capped(context) as server:
        for route, param, value in [
            (COMPLETIONS, "prompt", text),
            ("/tokenize", "prompt", text),
            (CHAT, "messages", [{"role": "user", "content": text}]),
        ]:
            assert_refused(server.call(route, {param: value}), 400, param, f"limit is {most}")
        server.generate([1], max_tokens=1)


@pytest.mark.parametrize("name", ["messages", "tools", "chat_template_kwargs"])
def test_a_tree_is_limited_by_its_commas_and_brackets(capped, name):
    tree = {"terse": [0] * 2**20} if name == "chat_template_kwargs" else [0] * (2**20 + 1)
    assert_refused(capped.call(CHAT, request(CHAT) | {name: tree}), 400, name, "commas")


def test_a_template_gets_64_kwargs_at_most(capped):
    def body(count):
        kwargs = {f"key{index}": 0 for index in range(count)}
        return request(CHAT, max_tokens=1, chat_template_kwargs=kwargs)

    capped.ok(CHAT, body(64))
    assert_refused(capped.call(CHAT, body(65)), 400, "chat_template_kwargs", "64")


@pytest.mark.parametrize(
    ("body", "param", "most"),
    [
        ({"prompt": [1] * 257, "n": 673, "prompt_logprobs": 96}, "prompt_logprobs", 2**24),
        ({"prompt": [1] * 8193, "n": MAX_N, "echo": True}, "n", 2**27),
        ({"prompt": [[1]] * 2, "n": MAX_N, "max_tokens": 65, "logprobs": 128}, "logprobs", 2**28),
        ({"prompt": [[1]] * 65_537, "stop_token_ids": [1] * 1024}, "prompt", 2**26),
    ],
    ids=["prompt logprobs", "echoed tokens", "top logprobs", "listed ids"],
)
def test_what_the_choices_of_a_completion_multiply_is_limited(capped, body, param, most):
    assert_refused(capped.call(COMPLETIONS, body), 400, param, f"limit is {most}")
