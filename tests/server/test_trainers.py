"""What `--trainer` turns on."""

import json

import pytest
from api import ROUTES, assert_refused, logprobs_of, request, wait_for_samples
from harness import GENERATE
from versions import PROMPT, SEEDED, sample

TRAINERS = ["prime-rl", "trl", "skyrl"]
WARM = SEEDED | {"temperature": 0.7, "top_k": 5}


@pytest.fixture(scope="module", params=TRAINERS)
def attached(request, start):
    with start("--trainer", request.param) as server:
        yield server


@pytest.mark.parametrize("stop", ["/pause?mode=abort", "/pause?mode=wait", "/sleep"])
def test_requests_wait_through_any_stop_and_a_wake_ends_it(server, attached, stop):
    attached.ok(stop, b"")
    body = {"token_ids": PROMPT, "sampling_params": SEEDED | {"logprobs_mode": "raw"}}
    with attached.send(GENERATE, body) as waiting:
        wait_for_samples(attached, 0, 1)
        attached.ok("/sleep?mode=keep", b"")
        assert attached.ok("/wake_up", b"") == {"status": "awake"}
        assert json.load(waiting.getresponse())["choices"] == [sample(server)]
    assert attached.ok("/is_paused") == {"is_paused": False}


@pytest.mark.parametrize(
    ("flags", "mode"),
    [
        (["--enable-rl-control"], "raw"),
        *((["--trainer", name], "processed") for name in ["prime-rl", "trl", "skyrl"]),
        (["--trainer", "prime-rl", "--logprobs-mode", "scaled"], "scaled"),
    ],
)
def test_the_logprobs_are_those_that_it_assumes_and_server_info_says_so(server, start, flags, mode):
    with start(*flags) as attached:
        (choice,) = attached.generate(PROMPT, **WARM)["choices"]
        config = attached.ok("/server_info?config_format=json")["vllm_config"]
        version = attached.ok("/version")
    (expected,) = server.generate(PROMPT, logprobs_mode=mode, **WARM)["choices"]
    assert logprobs_of(choice) == logprobs_of(expected)
    assert config["model_config"]["logprobs_mode"] == f"{mode}_logprobs"
    assert config["model_config"]["return_sampling_mask"] == ("trl" in flags)
    assert (choice["sampling_mask"] is not None) == ("trl" in flags)
    assert (version == server.ok("/version")) == ("trl" not in flags)


@pytest.mark.parametrize(
    ("path", "param", "advice"),
    [
        ("/init_weight_transfer_engine", None, "weight_dir"),
        ("/start_weight_update", None, "weight_dir"),
        ("/update_weights", "update_info", "weight_dir"),
        ("/finish_weight_update", None, "--enable-lora"),
        ("/init_broadcaster", None, "filesystem"),
    ],
)
def test_a_transfer_that_it_lacks_is_refused_with_a_way_that_works(attached, path, param, advice):
    assert_refused(attached.call(path, {param: {}} if param else {}), 400, param, advice)


@pytest.mark.parametrize("route", ROUTES)
def test_a_prompt_past_the_context_gets_the_words_that_clients_search_for(start, route):
    with start("--max-model-len", "4") as server:
        status, reply = server.call(route, request(route))
    assert status == 400 and "maximum context length is 4 tokens" in reply["error"]["message"]


@pytest.mark.parametrize("route", ROUTES)
def test_return_prompt_text_is_refused(server, route):
    body = request(route) | {"return_prompt_text": True}
    assert_refused(server.call(route, body), 400, "return_prompt_text")
