"""`generate_async`."""

import asyncio
import os
import threading
from collections import UserDict

import pytest
from harness import PATIENCE, wait_for

from rollick import Engine, EngineError, SamplingParams

SHORT = SamplingParams(seed=1, max_tokens=4, ignore_eos=True)
ENDLESS = SamplingParams(ignore_eos=True)


async def collect(groups):
    return [group async for group in groups]


async def until(condition):
    await asyncio.to_thread(wait_for, condition)


def test_groups_come_as_they_finish(folder):
    params = [SamplingParams(n=2, seed=1, max_tokens=n, ignore_eos=True) for n in (200, 1, 100)]

    async def main():
        # They start in one step, and without drafts each step gives each of them one token.
        engine.pause("keep")
        outputs = asyncio.create_task(collect(engine.generate_async([[5]] * 3, params)))
        await until(lambda: engine.stats.waiting == 6)
        engine.resume()
        return await outputs

    with Engine(folder, threads=1, speculation="off") as engine:
        whole = engine.generate([[5]] * 3, params)
        assert asyncio.run(main()) == [whole[1], whole[2], whole[0]]


def test_many_calls_take_no_threads(engine):
    async def main():
        threads = len(os.listdir("/proc/self/task"))
        calls = [collect(engine.generate_async([[id]], SHORT)) for id in range(100)]
        gathered = asyncio.gather(*calls)
        await asyncio.sleep(0)
        assert len(os.listdir("/proc/self/task")) <= threads
        return await gathered

    assert asyncio.run(main()) == [engine.generate([[id]], SHORT) for id in range(100)]


def test_leaving_aborts_the_rest(engine):
    async def main():
        async for output in engine.generate_async([[5], [6]], [ENDLESS, SHORT]):
            assert output.index == 1
            await until(lambda: engine.stats.running == 1)
            break
        await until(lambda: engine.stats.running == 0)

    asyncio.run(main())
    assert engine.stats.generated_tokens < 50_000


def test_cancelling_aborts_and_closing_raises(engine):
    async def start():
        task = asyncio.create_task(collect(engine.generate_async([[5]], ENDLESS)))
        await until(lambda: engine.stats.running)
        return task

    async def main():
        task = await start()
        task.cancel()
        await until(lambda: engine.stats.running == 0)
        assert task.cancelled() and engine.stats.generated_tokens < 50_000
        task = await start()
        engine.close()
        with pytest.raises(EngineError, match="stopped"):
            await task

    asyncio.run(main())
    with pytest.raises(EngineError, match="closed"):
        engine.generate([[5]])


def test_chats_are_encoded_while_the_loop_runs(engine):
    entered, loop_ran = threading.Event(), threading.Event()

    class Slow(UserDict):
        def keys(self):
            entered.set()
            assert loop_ran.wait(PATIENCE)
            return super().keys()

    async def main():
        chat = [Slow(role="user", content="hi")]
        task = asyncio.create_task(collect(engine.generate_async([chat], SHORT)))
        await until(entered.is_set)
        loop_ran.set()
        return await task

    assert asyncio.run(main()) == engine.generate([[{"role": "user", "content": "hi"}]], SHORT)
