"""SGLang's control routes."""

import json

import pytest
from api import assert_refused, wait_for_samples
from harness import wait_for
from sglang_api import ENDLESS, GROUP_ROUTES, SGLANG_CONTROLS, SLIME, body, draw, load_of, steady


@pytest.fixture
def attached(start):
    with start(*SLIME) as server:
        yield server


def result_of(connection):
    return json.load(connection.getresponse())


def wait_for_tokens(server, samples=1):
    wait_for(lambda: server.metrics()["vllm:time_to_first_token_seconds_count"] == samples)


def test_they_need_the_flag_and_keep_web_pages_out(server, attached):
    for route in SGLANG_CONTROLS:
        assert_refused(server.call(route, {}), 403, None, "--enable-rl-control")
        assert_refused(attached.call(route, {}, {"Origin": "null"}), 403, None, "web pages")
    assert_refused(server.call("/flush_cache"), 403, None, "--enable-rl-control")
    for image in {"User-Agent": "Mozilla/5.0"}, {"Sec-Fetch-Site": "cross-site"}:
        assert_refused(attached.call("/flush_cache", None, image), 403, None, "web pages")
    assert attached.ok("/is_paused") == {"is_paused": False}


def test_what_it_cannot_do_is_refused_with_a_way_that_works(attached):
    for route in GROUP_ROUTES:
        assert_refused(attached.call(route, {}), 400, None, "python -m rollick serve")
    assert_refused(attached.call("/update_weights_from_tensor", {}), 400, None, "from_disk")
    assert_refused(attached.call("/pause_generation", {"mode": "keep"}), 400, "mode")
    assert_refused(attached.call("/release_memory_occupation", {"tags": ["all"]}), 400, "tags")
    assert_refused(attached.call("/abort_request", {}), 400, "rid")


def test_flushing_empties_the_prefix_cache(attached):
    def cached():
        return attached.ok("/generate", body())["meta_info"]["cached_tokens"]

    for flush in None, {}:
        assert cached() == 0 < cached()
        attached.ok("/flush_cache", flush)


def test_an_abort_takes_a_prompt_a_batch_or_all(attached):
    batch = body([[1], [2], [3]], **ENDLESS) | {"rid": "batch"}
    with (
        attached.send("/generate", batch) as first,
        attached.send("/generate", body(**ENDLESS) | {"rid": "batch_10"}) as second,
    ):
        wait_for_tokens(attached, 4)
        for rid, left in ("batch_1", 3), ("batch", 1):
            attached.ok("/abort_request", {"rid": rid})
            wait_for(lambda left=left: load_of(attached) == (left, 0))
        attached.ok("/abort_request", {"abort_all": True})
        for result in [*result_of(first), result_of(second)]:
            meta = result["meta_info"]
            assert meta["finish_reason"]["type"] == "abort"
            assert len(meta["output_token_logprobs"]) == meta["completion_tokens"] > 0
    wait_for(lambda: attached.ok("/get_load")[0]["num_reqs"] == 0)


def test_a_pause_aborts_and_new_requests_wait_for_the_new_weights(fresh_servers, attached, trained):
    with attached.send("/generate", body(**ENDLESS)) as running:
        wait_for_tokens(attached)
        attached.ok("/pause_generation", {})
        assert result_of(running)["meta_info"]["finish_reason"]["type"] == "abort"
    with attached.send("/generate", body(logprobs_mode="raw")) as waiting:
        wait_for_samples(attached, 0, 1)
        attached.ok("/health_generate")
        missing = {"model_path": str(trained / "nowhere")}
        assert_refused(attached.call("/update_weights_from_disk", missing), 400, "model_path")
        update = {"model_path": str(trained), "weight_version": "new"}
        assert attached.ok("/update_weights_from_disk", update)["success"]
        attached.ok("/continue_generation", {})
        assert steady(result_of(waiting)) == draw(fresh_servers["new"])


@pytest.mark.parametrize("mode", ["retract", "in_place"])
def test_the_other_modes_keep_samples_across_an_update(attached, trained, mode):
    def generated():
        return attached.metrics()["vllm:generation_tokens_total"]

    with attached.send("/generate", body(**ENDLESS) | {"rid": "kept"}) as running:
        wait_for_tokens(attached)
        attached.ok("/pause_generation", {"mode": mode})
        assert load_of(attached) == {"retract": (0, 1), "in_place": (1, 0)}[mode]
        attached.ok(
            "/update_weights_from_disk", {"model_path": str(trained), "weight_version": "2"}
        )
        before = generated()
        attached.ok("/continue_generation", {})
        wait_for(lambda: generated() > before)
        attached.ok("/abort_request", {"rid": "kept"})
        meta = result_of(running)["meta_info"]
    assert [span["version"] for span in meta["weight_versions"]] == ["default", "2"]
    assert meta["weight_version"] == "2"


def test_an_update_can_abort_what_would_hold_it_up(attached, trained):
    with attached.send("/generate", body(**ENDLESS)) as running:
        wait_for_tokens(attached)
        update = {"model_path": str(trained), "abort_all_requests": True}
        attached.ok("/update_weights_from_disk", update)
        assert result_of(running)["meta_info"]["weight_version"] == "default"


def test_memory_comes_back_once_each_released_tag_is_named_and_a_pause_stays(server, attached):
    def sleeps(verb, tags=None):
        return attached.ok(f"/{verb}_memory_occupation", {"tags": tags})["is_sleeping"]

    attached.ok("/pause_generation", {})
    assert sleeps("release") and sleeps("resume", ["weights"])
    assert not sleeps("resume", ["kv_cache", "cuda_graph"])
    assert sleeps("release", ["kv_cache"]) and not sleeps("resume", ["kv_cache"])
    assert attached.ok("/is_paused") == {"is_paused": True}
    attached.ok("/continue_generation", {})
    assert draw(attached) == draw(server)
