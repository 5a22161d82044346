"""A pool on a local Ray cluster, against one engine."""

import contextlib
import os
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from harness import PATIENCE, wait_for
from lora_models import adapted, train
from peft import get_peft_model_state_dict
from safetensors.torch import load_file, save_file
from test_handles import (  # noqa: F401
    ENDLESS,
    TestHandles,
    check_closing_raises_each_time,
    total,
    under_way,
    versions,
)
from tiny_models import HYBRID, save_tiny
from transformers import AutoModelForCausalLM, AutoTokenizer

from rollick import Engine, EngineError, base_of, save_rollouts

# Ray reads these on import. The first keeps it on loopback; else it finds its address by a route
# to 8.8.8.8.
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
ray = pytest.importorskip("ray")

from rollick.ray import EnginePool  # noqa: E402

NORM, EMBEDDING, HEAD = "model.norm.weight", "model.embed_tokens.weight", "lm_head.weight"
PROMPTS = [list(range(3 + i, 9 + i + i % 5)) for i in range(16)]
PARAMS = {"n": 2, "max_tokens": 4, "seed": 7}
SETTINGS = {"threads": 1, "max_num_seqs": 4}


@pytest.fixture(scope="module", autouse=True)
def cluster():
    with pytest.MonkeyPatch.context() as patch:
        # Even with the dashboard and usage stats off, that process asks cloud metadata addresses.
        patch.setattr("ray._private.node.Node.start_api_server", lambda *args, **kwargs: None)
        ray.init(
            "local",
            _node_ip_address="127.0.0.1",
            include_dashboard=False,
            num_cpus=4,
            num_gpus=0,
            resources={"TPU": 0},
            object_store_memory=100 << 20,
            log_to_driver=False,
            # The node's memory is not this test's to police.
            _system_config={"memory_monitor_refresh_ms": 0},
        )
    yield
    ray.shutdown()


@pytest.fixture(scope="module")
def shared_pool(cluster, folder):
    with EnginePool(folder, 2, max_retries=1, enable_lora=True, **SETTINGS) as pool:
        yield pool


@pytest.fixture
def pool(shared_pool, folder):
    shared_pool.pause("abort"), shared_pool.wake_up(), shared_pool.resume()
    for name in shared_pool.adapters:
        shared_pool.unload_adapter(name)
    shared_pool.update_weights(load_file(folder / "model.safetensors"), version="default")
    wait_until_whole(shared_pool)
    return shared_pool


@pytest.fixture
def sampler(pool):
    """For `TestHandles`."""
    return pool


@pytest.fixture
def engine(folder):
    with Engine(folder, threads=1, enable_lora=True) as engine:
        yield engine


@pytest.fixture
def lora(folder):
    return adapted(AutoModelForCausalLM.from_pretrained(folder))


def wait_until_whole(pool):
    wait_for(lambda: len(pool.stats) == len(pool.actors))


def kill(actor):
    """`ray.kill` returns before the actor is dead."""
    with pytest.raises(ray.exceptions.RayActorError):
        ray.get(actor.__ray_call__.remote(lambda _: os.kill(os.getpid(), 9)))


def fatal(token_ids, marker=None):
    """A prompt that kills the actor that reads it: the first one, or without a marker all."""

    class Fatal(list):
        def __getitem__(self, index):
            if not (marker and marker.exists()):
                marker and marker.touch()
                os.kill(os.getpid(), 9)
            return list.__getitem__(self, index)

    return Fatal(token_ids)


def with_fatal(place, marker=None):
    return [*PROMPTS[:place], fatal(PROMPTS[place], marker), *PROMPTS[place + 1 :]]


def assert_every_actor_equals(pool, engine, **options):
    wait_until_whole(pool)
    before, params = pool.stats, PARAMS | options
    assert pool.generate(PROMPTS, **params) == engine.generate(PROMPTS, **params)
    assert all(
        a.generated_tokens > b.generated_tokens for a, b in zip(pool.stats, before, strict=True)
    )
    assert (pool.fingerprint, pool.weight_version) == (engine.fingerprint, engine.weight_version)


def test_results_are_one_engines(pool, engine):
    assert_every_actor_equals(pool, engine)
    mixed = ["hi", [{"role": "user", "content": "hi"}], torch.tensor([4, 5])]
    params = PARAMS | {"logit_bias": {9: 2.0}, "stop": "a", "logprobs": 2}
    assert pool.generate(mixed, **params) == engine.generate(mixed, **params)
    assert pool.score(PROMPTS[:3], top_k=2) == engine.score(PROMPTS[:3], top_k=2)
    assert pool.generate([]) == []


def test_a_group_stays_on_one_actor(pool):
    before = pool.stats
    pool.generate(PROMPTS[:1], n=12, max_tokens=1)
    made = [
        a.generated_tokens - b.generated_tokens for a, b in zip(pool.stats, before, strict=True)
    ]
    assert sorted(made) == [0, 12]


def test_a_stalled_actor_leaves_the_rest_to_the_other(pool, tmp_path):
    marker = tmp_path / "reached"

    class First(list):
        def __getitem__(self, index):
            import time

            while not marker.exists():
                time.sleep(0.01)
            return list.__getitem__(self, index)

    class Last(list):
        def __getitem__(self, index):
            marker.touch()
            return list.__getitem__(self, index)

    before = pool.stats
    pool.generate([First([3]), *PROMPTS, Last([3])], max_tokens=1)
    made = [
        a.generated_tokens - b.generated_tokens for a, b in zip(pool.stats, before, strict=True)
    ]
    # The stalled one has only its first share: a batch of four, and one in reserve.
    assert sorted(made) == [5, 13]


def test_an_actor_killed_in_mid_run_changes_nothing(pool, engine, tmp_path):
    actors, marker = pool.actors, tmp_path / "killed"
    assert pool.generate(with_fatal(11, marker), **PARAMS) == engine.generate(PROMPTS, **PARAMS)
    assert marker.exists() and len(pool.actors) == 2 and pool.actors != actors


def test_a_rerun_keeps_the_seeds_that_were_drawn(pool, engine, monkeypatch, tmp_path):
    seeds = iter(range(100, 200))
    monkeypatch.setattr("rollick.ray._pool.random_seed", lambda: next(seeds))
    outputs = pool.generate(with_fatal(11, tmp_path / "killed"), max_tokens=4)
    for index, output in enumerate(outputs):
        [expected] = engine.generate([PROMPTS[index]], max_tokens=4, seed=100 + index)
        assert output.completions == expected.completions


def test_replacements_get_every_update(pool, engine, folder, tmp_path):
    weights = load_file(folder / "model.safetensors")
    updates = [
        {name: (weight * 1.25).bfloat16() for name, weight in weights.items()},
        {NORM: weights[NORM].numpy() * 2, HEAD: weights[HEAD].t().contiguous().t()},
        {NORM: weights[NORM].half()},
    ]
    for number, update in enumerate(updates):
        if number == 2:
            ray.kill(pool.actors[0])
        for one in (pool, engine):
            one.update_weights(iter(update.items()), version=str(number))
    expected = engine.generate(PROMPTS, **PARAMS)
    assert pool.generate(with_fatal(11, tmp_path / "killed"), **PARAMS) == expected
    assert_every_actor_equals(pool, engine)


def test_an_update_is_stored_once_for_all_actors(pool, monkeypatch):
    stored, put = [], ray.put
    monkeypatch.setattr(ray, "put", lambda value: stored.append(value) or put(value))
    pool.update_weights({NORM: torch.ones(96, dtype=torch.bfloat16)})
    assert [one.array.nbytes for one in stored] == [192]


@pytest.mark.parametrize(
    ("tensor", "error"),
    [
        (torch.full([96], torch.nan), ValueError),
        (torch.ones(96, device="meta"), ValueError),
        (torch.ones(96, dtype=torch.uint16), TypeError),
        ([1.0], TypeError),
    ],
)
def test_a_bad_update_changes_no_actor(pool, engine, tensor, error):
    actors = pool.actors
    with pytest.raises(error, match=NORM):
        pool.update_weights({HEAD: torch.zeros(301, 96), NORM: tensor}, version="bad")
    assert pool.actors == actors
    assert_every_actor_equals(pool, engine)


def test_an_interrupted_update_is_undone(pool, engine, monkeypatch):
    def interrupt(call):
        ray.get(call)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("rollick.ray._fleet.outcome", interrupt)
        pool.update_weights({NORM: torch.ones(96)})
    assert_every_actor_equals(pool, engine)


def test_a_bad_prompt_is_named_and_the_rest_is_aborted(pool, engine):
    actors = pool.actors
    with pytest.raises(ValueError, match="^prompt 3: "):
        pool.generate([*PROMPTS[:3], [10**6]], ignore_eos=True)
    wait_for(lambda: [one.running + one.waiting for one in pool.stats] == [0, 0])
    assert pool.actors == actors
    assert_every_actor_equals(pool, engine)


def test_a_prompt_that_kills_every_actor_ends_in_an_error(pool, engine):
    with pytest.raises(EngineError, match=r"prompts \[.*15\] lost their actor in each of 2 tries"):
        pool.generate(with_fatal(15), **PARAMS)
    assert_every_actor_equals(pool, engine)


def test_adapters_from_each_source_outlast_a_loss(pool, engine, lora, tmp_path):
    lora.save_pretrained(tmp_path / "saved")
    sources = [
        ("folder", tmp_path / "saved"),
        ("tensors", get_peft_model_state_dict(train(lora)), lora.active_peft_config),
        ("live", lora),
        ("gone", lora),
    ]
    for source in sources:
        assert pool.load_adapter(*source) == engine.load_adapter(*source)
    shutil.rmtree(tmp_path / "saved")
    kill(pool.actors[0])
    train(lora).get_output_embeddings().weight.data.mul_(1.25)
    for one in pool, engine:
        one.load_adapter("live", lora), one.unload_adapter("gone")
        one.update_weights(base_of(lora))
    assert pool.adapters == engine.adapters and len(set(pool.adapters.values())) == 3
    for adapter in None, *pool.adapters:
        assert_every_actor_equals(pool, engine, adapter=adapter)
    assert pool.score(PROMPTS, adapter="live") == engine.score(PROMPTS, adapter="live")
    assert pool.score(PROMPTS, adapter="live") != pool.score(PROMPTS)
    with pytest.raises(ValueError, match='no adapter is called "gone"'):
        pool.generate(PROMPTS, adapter="gone")


def test_a_bad_adapter_changes_no_actor(pool, engine, lora, tmp_path):
    actors = pool.actors
    pool.load_adapter("policy", lora), engine.load_adapter("policy", lora)
    train(lora).save_pretrained(tmp_path)
    os.truncate(tmp_path / "adapter_model.safetensors", 100)
    with pytest.raises(ValueError, match=f"{tmp_path}/adapter_model.safetensors"):
        pool.load_adapter("policy", tmp_path)
    with pytest.raises(ValueError, match="no such folder"):
        pool.load_adapter("policy", tmp_path / "absent")
    with pytest.raises(ValueError, match='no adapter is called "other"'):
        pool.unload_adapter("other")
    assert pool.actors == actors and pool.adapters == engine.adapters
    assert_every_actor_equals(pool, engine, adapter="policy")


def engine_states(pool):
    """Whether each actor's own engine is paused, and whether it sleeps."""

    def read(actor):
        return actor._engine.is_paused, actor._engine.is_sleeping

    return ray.get([actor.__ray_call__.remote(read) for actor in pool.actors])


def test_replacements_join_a_pause_and_a_sleep(pool, engine, lora, folder):
    weights = {name: 1.25 * one for name, one in load_file(folder / "model.safetensors").items()}
    for one in pool, engine:
        one.load_adapter("policy", lora), one.pause()
    with pytest.raises(EngineError, match="paused"):
        pool.generate(PROMPTS)
    kill(pool.actors[0])
    pool.sleep(level=2), engine.sleep(level=2)
    # The new actor sleeps without waiting for another call to the pool.
    assert [asleep for _, asleep in engine_states(pool)] == [True, True]
    wait_until_whole(pool)
    assert engine_states(pool) == [(True, True)] * 2 and pool.is_paused and pool.is_sleeping
    with pytest.raises(EngineError, match="asleep"):
        pool.generate(PROMPTS)

    norm = {NORM: weights.pop(NORM)}
    for one in pool, engine:
        one.update_weights(weights)
    kill(pool.actors[0])
    for one in pool, engine:
        one.wake_up(), one.resume()
    wait_until_whole(pool)
    assert engine_states(pool) == [(False, False)] * 2 and pool.fingerprint == ""
    with pytest.raises(EngineError, match="dropped the weights"):
        pool.generate(PROMPTS)
    for one in pool, engine:
        one.update_weights(norm, version="whole")
    assert_every_actor_equals(pool, engine, adapter="policy")


def test_a_bad_mode_or_level_changes_nothing(pool):
    with pytest.raises(ValueError, match="mode must be"):
        pool.pause("later")
    with pytest.raises(ValueError, match="level must be"):
        pool.sleep(3)
    assert engine_states(pool) == [(False, False)] * 2


def changes(pool):
    """How many calls that change the pool are waiting or at work."""
    return sum(turn.is_change for turn in pool._turns._turns)


@pytest.fixture
def interrupt(tmp_path):
    """Runs `control` during a call of `generate`, and returns that call's future.

    Each actor is held in its first share until `control` waits, so no actor has the last prompt.
    """
    reached, released = tmp_path / "reached", tmp_path / "released"

    class Held(list):
        def __getitem__(self, index):
            import time

            reached.touch()
            while not released.exists():
                time.sleep(0.01)
            return list.__getitem__(self, index)

    def interrupt(pool, control, **params):
        call = threads.submit(pool.generate, [Held(prompt) for prompt in PROMPTS], **params)
        wait_for(reached.exists)
        controlling = threads.submit(control)
        wait_for(lambda: changes(pool) or controlling.done())
        released.touch()
        controlling.result(PATIENCE)
        return call

    threads = ThreadPoolExecutor()
    yield interrupt
    threads.shutdown(wait=False)


# So that the first prompts are likely to be under way. No assertion depends on it.
LONG = PARAMS | {"max_tokens": 200, "ignore_eos": True}


def samples(outputs):
    return [sample for output in outputs for sample in output.completions]


@pytest.mark.parametrize("method", ["pause", "sleep"])
def test_an_abort_ends_a_call_with_its_tokens_so_far(pool, engine, interrupt, method):
    outputs = interrupt(pool, lambda: getattr(pool, method)(mode="abort"), **LONG).result(PATIENCE)
    expected = engine.generate(PROMPTS, **LONG)
    assert [output.prompt_token_ids for output in outputs] == PROMPTS
    assert outputs[-1].completions[0].finish_reason == "abort"
    for cut, whole in zip(samples(outputs), samples(expected), strict=True):
        assert cut.token_ids == whole.token_ids[: len(cut.token_ids)]
        assert (cut.finish_reason == "abort") == (cut != whole)
    pool.resume(), pool.wake_up()
    assert_every_actor_equals(pool, engine)


def test_a_waiting_pause_lets_a_whole_call_finish(pool, engine, interrupt):
    call = interrupt(pool, lambda: pool.pause("wait"), **PARAMS)
    assert call.result(PATIENCE) == engine.generate(PROMPTS, **PARAMS) and pool.is_paused


@contextlib.contextmanager
def waiting(pool, change):
    """Has `change` wait for a request until the block ends."""
    handle = under_way(pool)
    with ThreadPoolExecutor() as threads:
        changing = threads.submit(change)
        wait_for(lambda: changes(pool))
        try:
            yield
            assert not changing.done()
        finally:
            handle.abort()
        changing.result(PATIENCE)


def test_a_request_waits_for_an_update_that_came_before_it_unless_it_is_aborted(pool):
    with waiting(pool, lambda: pool.update_weights({NORM: torch.ones(96)}, version="new")):
        later, aborted = (pool.submit([5], **PARAMS) for _ in range(2))
        aborted.abort()
        assert versions(aborted.result(PATIENCE)) == [[], []] and not later.done()
    assert versions(later.result(PATIENCE)) == [["new"]] * 2


def test_a_pause_that_still_waits_turns_away_a_later_request(pool):
    with waiting(pool, lambda: pool.pause("wait")):
        later = pool.submit([5], **PARAMS)
    with pytest.raises(EngineError, match="paused"):
        later.result(PATIENCE)


def test_an_adapter_waits_only_for_the_requests_that_use_it(pool, lora):
    pool.load_adapter("policy", lora)
    handle = pool.submit([5], ENDLESS, adapter="policy")
    pool.load_adapter("other", lora)
    with ThreadPoolExecutor() as threads:
        unloading = threads.submit(pool.unload_adapter, "policy")
        wait_for(lambda: changes(pool))
        assert pool.stats and not unloading.done()
        handle.abort()
    assert list(pool.adapters) == ["other"] and handle.result().completions


def test_a_lower_priority_passes_the_requests_that_no_actor_has(pool):
    pool.pause("keep")
    # Each fills an actor.
    endless = [pool.submit([5], ENDLESS, n=8) for _ in range(2)]
    urgent = pool.submit([5], priority=-1, **PARAMS)
    pool.resume()
    assert urgent.result(PATIENCE) and not any(handle.done() for handle in endless)


def test_a_sample_that_has_ended_comes_once_though_its_actor_is_lost(pool, engine):
    params = replace(ENDLESS, allowed_token_ids=[7, 8])
    stop = engine.generate([[5]], params, max_tokens=40)[0].completions[0].text
    handle = pool.submit([5], params, stop=stop)
    first, before = next(iter(handle)), pool.actors
    kill(before[max((0, 1), key=lambda place: pool.stats[place].running)])
    wait_until_whole(pool)
    made = total(pool, "generated_tokens")
    # Enough for the first sample to end again.
    wait_for(lambda: total(pool, "generated_tokens") > made + 100)
    handle.abort()
    assert [sample.finish_reason for sample in handle] == ["stop", "abort"]
    assert handle.result().completions[0] == first and pool.actors != before


def test_a_prompt_is_encoded_though_an_actor_is_lost(pool, engine):
    kill(pool.actors[0])
    assert pool.encode(["hi"]) == engine.encode(["hi"])


def test_the_caller_gets_the_warnings_of_an_engine(pool, caplog):
    chat = [{"role": "assistant", "content": "So."}]
    pool.generate([[5], chat, [5]], seed=1, max_tokens=1)
    assert [said[:15] for said in caplog.messages] == ["prompt 1: its l", "prompts 0 and 2"]


def test_a_kept_call_outlasts_a_sleep_and_a_loss(pool, engine, interrupt, lora, folder):
    pool.load_adapter("policy", lora), engine.load_adapter("policy", lora)
    call = interrupt(pool, lambda: pool.pause("keep"), adapter="policy", **LONG)
    with pytest.raises(EngineError, match="kept call is using adapter 'policy'"):
        pool.load_adapter("policy", lora)
    with pytest.raises(EngineError, match="cannot be waited for"):
        pool.pause("wait")
    kill(pool.actors[0])
    pool.sleep(level=2)
    with pytest.raises(EngineError, match="asleep"):
        pool.generate(PROMPTS)
    pool.wake_up(), pool.resume()
    assert not call.done()
    pool.update_weights(load_file(folder / "model.safetensors"), version="default")
    assert call.result(PATIENCE) == engine.generate(PROMPTS, adapter="policy", **LONG)


def test_a_kept_call_goes_on_with_new_weights(pool, interrupt):
    call = interrupt(pool, lambda: pool.pause("keep"), **LONG)
    pool.update_weights({NORM: torch.ones(96)}, version="new")
    pool.resume()
    outputs = call.result(PATIENCE)
    assert {len(sample.token_ids) for sample in samples(outputs)} == {LONG["max_tokens"]}
    assert outputs[-1].completions[0].weight_versions[-1].version == "new"


def test_a_kept_call_can_be_aborted_during_a_sleep(pool, interrupt):
    call = interrupt(pool, lambda: pool.pause("keep"), **LONG)
    pool.sleep(), pool.resume(), pool.sleep(mode="abort")
    outputs = call.result(PATIENCE)
    assert len(outputs) == len(PROMPTS) and outputs[-1].completions[0].finish_reason == "abort"
    assert engine_states(pool) == [(False, True)] * 2


def test_ctrl_c_ends_a_kept_call_and_the_pool_goes_on(pool, engine):
    def press():
        wait_for(lambda: pool._turns._open)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    pool.pause("keep")
    with ThreadPoolExecutor() as threads, pytest.raises(KeyboardInterrupt):
        threads.submit(press)
        pool.generate(PROMPTS)
    pool.resume()
    assert_every_actor_equals(pool, engine)


def test_closing_ends_a_kept_call(folder, interrupt):
    with EnginePool(folder, 1, **SETTINGS) as pool:
        call = interrupt(pool, lambda: pool.sleep(mode="keep"), **LONG)
    with pytest.raises(EngineError, match="closed"):
        call.result(PATIENCE)


def test_closing_does_not_wait_for_a_handle(folder):
    check_closing_raises_each_time(EnginePool(folder, 1, **SETTINGS))


def test_a_live_tied_bf16_model_needs_no_files(folder, tmp_path):
    save_tiny(tmp_path / "tied", dtype=torch.bfloat16, tie_word_embeddings=True)
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "tied")
    tokenizer, table = AutoTokenizer.from_pretrained(folder), model.lm_head.weight
    with (
        EnginePool.from_transformers(model, tokenizer, num_actors=1, **SETTINGS) as pool,
        Engine.from_transformers(model, tokenizer, **SETTINGS) as engine,
    ):
        assert pool.info == engine.info
        for update in (model, {EMBEDDING: table * 2}, {HEAD: table * 4}, {EMBEDDING: table * 3}):
            pool.update_weights(update), engine.update_weights(update)
        expected = engine.generate(PROMPTS, **PARAMS)
        assert pool.generate(with_fatal(11, tmp_path / "killed"), **PARAMS) == expected
        del model.model.layers[2]
        with pytest.raises(ValueError, match="model.layers.2"):
            pool.update_weights(model)
    with pytest.raises(EngineError, match="closed"):
        pool.generate(PROMPTS)


def test_a_hybrid_keeps_its_updates_and_routed_experts_through_a_loss(tmp_path):
    model = AutoModelForCausalLM.from_pretrained(save_tiny(tmp_path / "hybrid", **HYBRID))
    settings = SETTINGS | {"enable_return_routed_experts": True}
    params = PARAMS | {"routed_experts_prompt_start": 2}
    fused = {name: weight * 1.25 for name, weight in model.state_dict().items()}
    one_expert = {"model.layers.0.mlp.experts.1.down_proj.weight": torch.ones(96, 44)}
    with (
        EnginePool.from_transformers(model, num_actors=1, **settings) as pool,
        Engine.from_transformers(model, **settings) as engine,
    ):
        for update in fused, one_expert:
            pool.update_weights(update), engine.update_weights(update)
        outputs = pool.generate(with_fatal(11, tmp_path / "killed"), **params)
        assert outputs == engine.generate(PROMPTS, **params)
    assert outputs[0].completions[0].routed_experts.shape == (6 - 2 + 4 - 1, 4, 3)


def test_a_replacement_that_finds_other_weights_never_serves(folder, tmp_path):
    path = shutil.copytree(folder, tmp_path / "copy") / "model.safetensors"
    with EnginePool(path.parent, 1, max_retries=1, **SETTINGS) as pool:
        save_file({name: weight * 2 for name, weight in load_file(path).items()}, tmp_path / "new")
        (tmp_path / "new").replace(path)
        with pytest.raises(EngineError, match="no actor is left.*changed"):
            pool.generate(with_fatal(0, tmp_path / "killed"), **PARAMS)


def test_a_pool_that_cannot_start_says_why(folder):
    with pytest.raises(ValueError, match="max_num_seqs"):
        EnginePool(folder, 1, max_num_seqs=0)
    with pytest.raises(EngineError, match="lack the resources"):
        EnginePool(folder, 1, actor_options={"num_gpus": 1}, start_timeout=0.1)
    with pytest.raises(ValueError, match="max_restarts"):
        EnginePool(folder, 1, actor_options={"max_restarts": 1})


def test_its_results_are_saved_and_compared_as_those_of_one_engine(pool, engine, folder, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(folder)
    model.get_parameter(NORM).data *= 2
    for name, sampler in {"pool": pool, "engine": engine}.items():
        sampler.update_weights(model, version=1)
        save_rollouts(tmp_path / name, sampler.generate(PROMPTS, logit_bias={5: 1}, **PARAMS))
    assert (tmp_path / "pool").read_bytes() == (tmp_path / "engine").read_bytes()
    gap = engine.compare(model, pool.generate(PROMPTS[:2], temperature=0.5, **PARAMS))
    assert gap.causes == ["logprobs mode"]
