"""`submit`, and what its handle gives."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from chat_models import save_chat
from harness import wait_for
from safetensors.torch import load_file
from tiny_models import HYBRID, MIXTURE

from rollick import Engine, EngineError, SamplingParams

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


@pytest.mark.parametrize("setup", SETUPS)
def test_every_way_to_wait_gives_what_generate_gives(tmp_path, setup):
    model, settings = SETUPS[setup]
    save_chat(tmp_path, **model)
    params = replace(GROUP, logprobs=2, prompt_logprobs=1, top_k=50, return_sampling_mask=True)

    async def asynchronously(handle):
        return [sample async for sample in handle], await handle

    with Engine(tmp_path, threads=1, max_num_seqs=8, **settings) as engine:
        [expected] = engine.generate(["hi"], params)
        handle = engine.submit("hi", params)
        ways = [(list(handle), handle.result()), asyncio.run(asynchronously(handle))]
        ways.append(asyncio.run(asynchronously(engine.submit("hi", params))))
    for samples, output in ways:
        assert output == expected
        assert len(samples) == 6 and all(sample in samples for sample in expected.completions)


def test_a_sample_comes_while_its_siblings_run(folder):
    with Engine(folder, threads=1) as engine:
        # With this stop id, the first sample ends at once and the second runs on.
        params = replace(ENDLESS, allowed_token_ids=[7, 8])
        first, second = engine.generate([[5]], params, max_tokens=40)[0].completions
        stop = first.text
        assert stop != second.text
        handle = engine.submit([5], params, stop=stop)
        assert next(iter(handle)).token_ids == first.token_ids and not handle.done()
        handle.abort()
        assert [sample.finish_reason for sample in handle] == ["stop", "abort"]


def test_an_abort_keeps_every_token_and_the_sample_can_go_on(engine):
    handle = engine.submit([5], ENDLESS)
    wait_for(lambda: engine.stats.generated_tokens > 10)
    with pytest.raises(TimeoutError):
        handle.result(timeout=0.01)
    handle.abort()
    samples = handle.result().completions
    assert handle.done() and {sample.finish_reason for sample in samples} == {"abort"}
    assert sum(len(sample.token_ids) for sample in samples) == engine.stats.generated_tokens

    cut, alone = samples[1], replace(ENDLESS, n=1, seed=samples[1].seed)
    [rest] = engine.submit([5, *cut.token_ids], alone, max_tokens=5)
    [whole] = engine.submit([5], alone, max_tokens=len(cut.token_ids) + 5)
    assert whole.logprobs == cut.logprobs + rest.logprobs


def test_threads_and_tasks_share_a_handle_and_a_cancelled_wait_changes_nothing(engine):
    async def main(handle, pool):
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(handle, 0.01)
        others = [asyncio.wrap_future(pool.submit(handle.result)) for _ in range(3)]
        tasks = [asyncio.ensure_future(handle) for _ in range(3)]
        await asyncio.sleep(0)
        engine.resume()
        return await asyncio.gather(*others, *tasks)

    engine.pause("keep")
    with ThreadPoolExecutor() as pool:
        outputs = asyncio.run(main(engine.submit([5], GROUP), pool))
    assert outputs == engine.generate([[5]], GROUP) * 6


def test_dropping_a_handle_aborts_and_closing_the_engine_raises_each_time(engine):
    handle = engine.submit([5], ENDLESS)
    wait_for(lambda: engine.stats.running)
    del handle
    wait_for(lambda: not engine.stats.running)
    handle = engine.submit([5], ENDLESS)
    engine.close()
    for wait in (handle.result, lambda: list(handle)):
        with pytest.raises(EngineError, match="stopped"):
            wait()
    assert handle.done()


def test_a_handle_keeps_its_engine(folder):
    assert len(list(Engine(folder, threads=1).submit([5], GROUP))) == 6


def test_an_awaited_update_lets_the_loop_end_the_requests_that_it_waits_for(engine, folder):
    async def main():
        handle, weights = engine.submit([5], ENDLESS), load_file(folder / "model.safetensors")
        await asyncio.to_thread(wait_for, lambda: engine.stats.generated_tokens > 2)
        update = asyncio.create_task(engine.update_weights_async(weights, version=1))
        await asyncio.sleep(0.05)
        assert not update.done()
        handle.abort()
        await update
        return await handle

    samples = asyncio.run(main()).completions
    assert {span.version for sample in samples for span in sample.weight_versions} == {"default"}
    assert engine.weight_version == "1"
