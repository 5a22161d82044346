"""`submit`, and what its handle gives."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from chat_models import save_chat
from harness import wait_for
from safetensors.torch import load_file
from tiny_models import HYBRID, MIXTURE

from rollick import Engine, EngineError, Episode, SamplingParams

# Samples end at many lengths.
GROUP = SamplingParams(n=6, seed=3, max_tokens=60, stop_token_ids=range(20), stop="a")
ENDLESS = SamplingParams(n=2, seed=1, ignore_eos=True)
ROUTES = {"enable_return_routed_experts": True}
SETUPS = {
    "dense": ({}, {}),
    "fast": ({}, {"precision": "fast"}),
    "mixture": (MIXTURE, ROUTES),
    "hybrid": (HYBRID, ROUTES),
    "cuda": ({"head_dim": 64}, {"device": "cuda-emulator", "kv_cache_tokens": 2048}),
}


@pytest.fixture
def sampler(folder):
    with Engine(folder, threads=1) as engine:
        yield engine


def total(sampler, name):
    """One of the stats of an engine, or its sum over a pool."""
    stats = sampler.stats
    return sum(getattr(one, name) for one in (stats if isinstance(stats, list) else [stats]))


def under_way(sampler, params=ENDLESS):
    """A request that has made some tokens, and cannot end by itself."""
    before = total(sampler, "generated_tokens")
    handle = sampler.submit([5], params)
    wait_for(lambda: total(sampler, "generated_tokens") > before + 10)
    return handle


def versions(output):
    return [[span.version for span in sample.weight_versions] for sample in output.completions]


def check_every_way_to_wait(sampler, engine):
    params = replace(GROUP, logprobs=2, prompt_logprobs=1, top_k=50, return_sampling_mask=True)

    async def asynchronously(handle):
        return [sample async for sample in handle], await handle

    [expected] = engine.generate(["hi"], params)
    handle = sampler.submit("hi", params)
    ways = [(list(handle), handle.result()), asyncio.run(asynchronously(handle))]
    ways.append(asyncio.run(asynchronously(sampler.submit("hi", params))))
    for samples, output in ways:
        assert output == expected
        assert len(samples) == 6 and all(sample in samples for sample in expected.completions)


@pytest.mark.parametrize("setup", SETUPS)
def test_handles_work_with_every_kind_of_engine(tmp_path, setup):
    model, settings = SETUPS[setup]
    save_chat(tmp_path, **model)
    with Engine(tmp_path, threads=1, max_num_seqs=8, **settings) as engine:
        check_every_way_to_wait(engine, engine)


class TestHandles:
    """test_ray.py runs these again, with a pool as the `sampler`."""

    def test_every_way_to_wait_gives_what_generate_gives(self, sampler, engine):
        check_every_way_to_wait(sampler, engine)

    def test_a_sample_comes_while_its_siblings_run(self, sampler):
        # With this stop string, the first sample soon ends and the second runs on.
        params = replace(ENDLESS, allowed_token_ids=[7, 8])
        first, second = sampler.generate([[5]], params, max_tokens=40)[0].completions
        stop = first.text
        assert stop != second.text
        handle = sampler.submit([5], params, stop=stop)
        assert next(iter(handle)).token_ids == first.token_ids and not handle.done()
        handle.abort()
        assert [sample.finish_reason for sample in handle] == ["stop", "abort"]

    def test_an_abort_keeps_every_token_and_the_sample_can_go_on(self, sampler):
        before, handle = total(sampler, "generated_tokens"), under_way(sampler)
        with pytest.raises(TimeoutError):
            handle.result(timeout=0.01)
        handle.abort()
        samples = handle.result().completions
        assert handle.done() and {sample.finish_reason for sample in samples} == {"abort"}
        made = total(sampler, "generated_tokens") - before
        assert sum(len(sample.token_ids) for sample in samples) == made

        cut, alone = samples[1], replace(ENDLESS, n=1, seed=samples[1].seed)
        [rest] = sampler.submit([5, *cut.token_ids], alone, max_tokens=5)
        [whole] = sampler.submit([5], alone, max_tokens=len(cut.token_ids) + 5)
        assert whole.logprobs == cut.logprobs + rest.logprobs

    def test_other_calls_go_on_beside_a_request_and_fail_alone(self, sampler, engine):
        handle = under_way(sampler)
        assert sampler.generate([[6], "hi"], GROUP) == engine.generate([[6], "hi"], GROUP)
        with pytest.raises(ValueError, match="^prompt 0: "):
            sampler.submit([10**6]).result()
        with pytest.raises(TypeError):
            sampler.submit(iter([5])).result()
        assert not handle.done()
        handle.abort()
        assert {sample.finish_reason for sample in handle} == {"abort"}

    def test_threads_and_tasks_share_a_handle_and_a_cancelled_wait_changes_nothing(self, sampler):
        async def main(handle, threads):
            with pytest.raises(asyncio.TimeoutError):
                await asyncio.wait_for(handle, 0.01)
            others = [asyncio.wrap_future(threads.submit(handle.result)) for _ in range(3)]
            tasks = [asyncio.ensure_future(handle) for _ in range(3)]
            await asyncio.sleep(0)
            sampler.resume()
            return await asyncio.gather(*others, *tasks)

        sampler.pause("keep")
        prompt = [5]
        handle = sampler.submit(prompt, GROUP)
        # The request has its own copy.
        prompt.append(6)
        with ThreadPoolExecutor() as threads:
            outputs = asyncio.run(main(handle, threads))
        assert outputs == sampler.generate([[5]], GROUP) * 6

    def test_many_requests_are_awaited_at_once(self, sampler, engine):
        async def one(seed):
            return await sampler.submit([5], seed=seed, max_tokens=2)

        async def main():
            return await asyncio.gather(*map(one, range(100)))

        expected = [engine.submit([5], seed=seed, max_tokens=2).result() for seed in range(100)]
        assert asyncio.run(main()) == expected

    def test_dropping_a_handle_aborts(self, sampler):
        handle = under_way(sampler)
        assert total(sampler, "running")
        del handle
        wait_for(lambda: not total(sampler, "running"))

    @pytest.mark.parametrize("method", ["pause", "sleep"])
    def test_a_kept_request_can_be_aborted(self, sampler, method):
        started = under_way(sampler)
        getattr(sampler, method)(mode="keep")
        late = sampler.submit("hi", ENDLESS)
        started.abort(), late.abort()
        assert [(bool(one.token_ids), one.finish_reason) for one in started] == [
            (True, "abort")
        ] * 2
        assert [(one.token_ids, one.finish_reason) for one in late] == [([], "abort")] * 2
        assert [late.result().prompt_token_ids] == sampler.encode(["hi"])

    def test_a_pause_ends_the_requests_before_it_and_refuses_those_after(self, sampler):
        for mode, params, reason in [("wait", GROUP, "stop"), ("abort", ENDLESS, "abort")]:
            handle = sampler.submit([5], params)
            sampler.pause(mode)
            assert next(iter(handle)).finish_reason == reason
            with pytest.raises(EngineError, match="paused"):
                sampler.submit([5], GROUP).result()
            sampler.resume()

    def test_an_awaited_update_lets_the_loop_end_the_requests_that_it_waits_for(
        self, sampler, folder
    ):
        async def main(handle):
            weights = load_file(folder / "model.safetensors")
            update = asyncio.create_task(sampler.update_weights_async(weights, version=1))
            await asyncio.sleep(0.05)
            assert not update.done()
            handle.abort()
            await update
            return await handle

        assert versions(asyncio.run(main(under_way(sampler)))) == [["default"]] * 2
        assert sampler.weight_version == "1"

    def test_a_kept_request_goes_on_with_new_weights(self, sampler, folder):
        handle = under_way(sampler)
        sampler.pause("keep")
        sampler.update_weights(load_file(folder / "model.safetensors"), version=1)
        before = total(sampler, "generated_tokens")
        sampler.resume()
        wait_for(lambda: total(sampler, "generated_tokens") > before + 10)
        handle.abort()
        assert versions(handle.result()) == [["default", "1"]] * 2

    def test_an_episode_scores_as_it_was_sampled(self, sampler, engine):
        ask, tools = [{"role": "user", "content": "Rain?"}], [{"name": "sky"}]
        episode, twin = (Episode(one, ask, tools=tools) for one in (sampler, engine))
        for result in "grey", "wet":
            [sample] = sampler.submit(episode.token_ids, seed=0, max_tokens=5)
            for one in episode, twin:
                one.add_sample(sample)
                one.add_messages([{"role": "tool", "content": result}])
        assert episode.token_ids == twin.token_ids
        scores = [0.0, *engine.score([episode.token_ids])[0].logprobs]
        assert episode.logprobs == [s * m for s, m in zip(scores, episode.loss_mask, strict=True)]
        with pytest.raises(ValueError, match="`role` must be"):
            Episode(sampler, [{"content": "Rain?"}])


def check_closing_raises_each_time(sampler):
    handle = under_way(sampler)
    sampler.close()
    for wait in (handle.result, lambda: list(handle)):
        with pytest.raises(EngineError, match="stopped|closed"):
            wait()
    assert handle.done()


def test_closing_the_engine_raises_each_time(engine):
    check_closing_raises_each_time(engine)


def test_a_handle_keeps_its_engine(folder):
    assert len(list(Engine(folder, threads=1).submit([5], GROUP))) == 6
