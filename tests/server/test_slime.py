"""The calls of a slime run, with two servers behind the stock `sglang-router`."""

import json

import pytest
from harness import Client, sglang_router, wait_for
from sglang_api import MASKS, SLIME, body, int32s, load_of, masks_of, steady
from versions import PROMPT

ROLLOUT = {"temperature": 0.75, "top_p": 0.875, "top_k": -1, "stop": None, "stop_token_ids": None}
ROLLOUT |= {"skip_special_tokens": False, "no_stop_trim": True}
ROLLOUT |= {"spaces_between_special_tokens": False} | MASKS


@pytest.mark.parametrize("kind", ["mixture"], indirect=True)
def test_it_attaches_samples_aborts_updates_and_samples_again(kind, trained):
    request = body(**ROLLOUT) | {"return_routed_experts": True}

    def each_answers_as(fresh):
        expected = steady(fresh.ok("/generate", request))
        meta = expected["meta_info"]
        assert len(masks_of(expected)) == len(meta["output_token_logprobs"]) == 8
        assert len(int32s(meta["routed_experts"])) == (len(PROMPT) + 8 - 1) * 3 * 3
        before = [worker.metrics()["vllm:generation_tokens_total"] for worker in workers]
        for _ in workers:
            assert steady(router.ok("/generate", request)) == expected
        for _ in workers:
            assert steady(router.stream("/generate", request)[-1]) == expected
        after = [worker.metrics()["vllm:generation_tokens_total"] for worker in workers]
        assert after == [count + 16 for count in before]

    def healthy():
        listed = router.ok("/workers")["workers"]
        return {worker["url"]: worker["model_id"] for worker in listed if worker["is_healthy"]}

    # The stock router drops the fields that ask for masks and experts, so flags do.
    flags = [*SLIME, "--return-sampling-mask"]
    with (
        kind.start(*flags) as first,
        kind.start(*flags) as second,
        sglang_router("--disable-circuit-breaker", "--disable-health-check") as router,
    ):
        workers = [first, second]
        for worker in workers:
            info = worker.ok("/server_info")
            assert info.items() >= worker.ok("/get_server_info").items()
            assert (info["tp_size"], info["pp_size"], info["enable_memory_saver"]) == (1, 1, False)
            assert info["enable_return_routed_experts"]
            assert router.call("/workers", {"url": worker.url, "worker_type": "regular"})[0] == 202
        wait_for(lambda: healthy() == {worker.url: "tiny" for worker in workers})
        each_answers_as(kind.server)

        with router.send("/generate", body(**ROLLOUT, max_new_tokens=90_000)) as unfinished:
            wait_for(lambda: (1, 0) in map(load_of, workers))
            for worker in map(Client, healthy()):
                worker.ok("/abort_request", {"abort_all": True})
                wait_for(lambda worker=worker: load_of(worker) == (0, 0))
            meta = json.load(unfinished.getresponse())["meta_info"]
            assert meta["finish_reason"]["type"] == "abort"

        update = {"model_path": str(trained), "weight_version": "new"}
        for route, payload in [
            ("/pause_generation", {}),
            ("/flush_cache", None),
            ("/update_weights_from_disk", update),
            ("/continue_generation", {}),
        ]:
            for worker in workers:
                worker.ok(route, payload)
        for worker in workers:
            assert worker.ok("/get_weight_version") == {"weight_version": "new"}
        each_answers_as(kind.trained_server)
