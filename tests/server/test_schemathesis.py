"""No request that schemathesis derives from the OpenAPI document gets a 5xx, or hangs."""

from collections import Counter

import hypothesis
import pytest
import requests
import schemathesis
from api import ABORT, ADAPTER_ROUTES, CHAT, COMPLETIONS, HELLO, ROUTES, request
from harness import GENERATE, PATIENCE
from lora_files import save_adapter
from sglang_api import GROUP_ROUTES
from split import ASK, KV, wait_until_free

# The server listens here and may dial nothing else, so a ticket can only lead back to it.
HOST = "127.0.0.77"
FLAGS = [
    *("--host", HOST, "--kv-port", "0", "--kv-peers", HOST, "--kv-lease-seconds", "0.5"),
    # Whatever is accepted ends soon.
    *("--max-model-len", "48", "--max-queued-samples", "16"),
    *("--enable-rl-control", "--enable-lora", "--max-loras", "4096"),
]
LOAD, UNLOAD = ADAPTER_ROUTES
# A generated body is nearly always refused for one of its fields, which hides the others. So each
# field is also tried alone, in one of these.
VALID = {route: request(route, max_tokens=2) for route in ROUTES} | {
    ABORT: {"request_ids": []},
    "/tokenize": {"messages": HELLO},
    "/detokenize": {"tokens": [1]},
    "/update_weights": {"weight_dir": "model"},
    "/generate": {"input_ids": [1, 2, 3], "sampling_params": {}, "return_logprob": True},
    LOAD: {"lora_name": "a", "lora_path": "adapter", "load_inplace": True},
    UNLOAD: {"lora_name": "a"},
    "/abort_request": {"rid": "a"},
    "/update_weights_from_disk": {"model_path": "model"},
}
HALTS = ["/pause", "/sleep", "/pause_generation", "/release_memory_occupation"]
EXAMPLES = {GENERATE: 40, COMPLETIONS: 40, CHAT: 40, "/generate": 40}


@pytest.fixture(scope="module")
def target(start, folder, tmp_path_factory):
    home = tmp_path_factory.mktemp("schemathesis")
    (home / "model").symlink_to(folder)
    (home / "empty").mkdir()
    save_adapter(folder, home / "adapter")
    hypothesis.configuration.set_hypothesis_home_dir(home / "hypothesis")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(home)
        with start(*FLAGS) as server:
            yield server


@pytest.fixture(scope="module")
def operations(target):
    schema = schemathesis.openapi.from_dict(target.ok("/openapi.json"))
    return [result.ok() for result in schema.get_all_operations()]


def variants(valid, generated):
    """`valid` with one field of `generated` at a time."""
    for name, value in generated.items() if isinstance(generated, dict) else ():
        if isinstance(valid.get(name), dict):
            yield from (valid | {name: inner} for inner in variants(valid[name], value))
        else:
            yield valid | {name: value}


def confined(body, kv_port):
    """`body`, naming no folder and no port but the test's own."""
    if not isinstance(body, dict):
        return body
    body = {name: confined(value, kv_port) for name, value in body.items()}
    for name in "weight_dir", "model_path":
        if isinstance(folder := body.get(name), str) and folder != "model":
            body[name] = ["model", "empty", "missing", "model/config.json"][len(folder) % 4]
    if isinstance(folder := body.get("lora_path"), str) and folder != "adapter":
        body["lora_path"] = ["adapter", "model", "missing"][len(folder) % 3]
    if body.get("remote_host") == HOST:
        body["remote_port"] = kv_port
    return body


@pytest.mark.parametrize("mode", schemathesis.GenerationMode, ids=lambda mode: mode.value)
def test_no_generated_request_gets_a_server_error_or_hangs(target, operations, mode):
    kv_port = int(target.wait_for_log(r"KV transfers are at \S+, port (\d+)")[1])
    statuses = {operation.path: Counter() for operation in operations}

    def send(session, case, body):
        case.body = confined(body, kv_port)
        if case.path == UNLOAD and isinstance(body, dict):
            target.call(LOAD, VALID[LOAD] | {"lora_name": body.get("lora_name")})
        reply = case.call(base_url=target.url, session=session, timeout=PATIENCE)
        # The 503s of a pause or a sleep cannot occur, since each is undone at once.
        assert reply.status_code < 500, reply.text
        assert 'data: {"error"' not in reply.text
        statuses[case.path][reply.status_code] += 1
        if case.path in HALTS:
            target.ok("/update_weights", VALID["/update_weights"])
            target.ok("/wake_up", {})
            target.ok("/resume", {})

    def explore(session, operation):
        @hypothesis.seed(0)
        @hypothesis.settings(
            max_examples=EXAMPLES.get(operation.path, 15),
            phases=[hypothesis.Phase.generate],
            database=None,
            deadline=None,
            suppress_health_check=list(hypothesis.HealthCheck),
        )
        @hypothesis.given(operation.as_strategy(generation_mode=mode))
        def run(case):
            generated, valid = case.body, VALID.get(case.path, {})
            for body in [generated, *variants(valid, generated)]:
                send(session, case, body)
            if case.path in ROUTES and isinstance(generated, dict):
                ticket = target.ok(case.path, valid | {KV: ASK})[KV]
                for changed in variants(ticket, generated.get(KV)):
                    send(session, case, valid | {KV: changed})

        run()

    with requests.Session() as session:
        session.trust_env = False
        for operation in operations:
            # A route without input has no invalid requests.
            if mode.is_positive or operation.body or operation.query:
                explore(session, operation)

    if mode.is_positive:
        # The binary refuses groups before it reads an address, so it dials nothing.
        refused = {path for path, counts in statuses.items() if not counts[200]}
        assert refused == set(GROUP_ROUTES)
    assert all(statuses[path][400] for path in ROUTES), statuses
    target.generate([1], max_tokens=1)
    wait_until_free(target)
    assert "panicked" not in target.log
