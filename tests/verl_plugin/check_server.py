"""The server's class without Ray, where a test decides the order of events."""

import asyncio
import copy
import functools
import logging
import shutil
from types import SimpleNamespace

import pytest
import reference
import torch
from peft import LoraConfig, get_peft_model
from policies import PADDING, load_model
from safetensors.torch import load_file, save_file
from verl.utils.config import omega_conf_to_dataclass
from verl.utils.fsdp_utils import collect_lora_params, replace_lora_wrapper
from verl.workers.rollout import get_rollout_class
from verl.workers.rollout.replica import RolloutMode, get_rollout_replica_class
from verl.workers.rollout.utils import ensure_async_iterator

from rollick import Engine, EngineError
from rollick.verl import _buckets
from rollick.verl._server import RollickServer
from rollick.verl._settings import engine_settings

PROMPT = [256, *range(40, 80)]
ENDLESS = {"ignore_eos": True, "max_tokens": 90_000}


class AsActor:
    def __init__(self, server):
        self.server = server

    def __getattr__(self, name):
        method = getattr(self.server, name)
        # Ray copies the arguments as the call is made.
        return SimpleNamespace(remote=lambda *args: method(*copy.deepcopy(args)))


def rollout_of(server, config):
    config = config.actor_rollout_ref
    rollout = get_rollout_class("rollick")(config.rollout, config.model, None, replica_rank=0)
    rollout._server = AsActor(server)
    return rollout


def in_event_loop(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        asyncio.run(test(*args, **kwargs))

    return run


@pytest.fixture
def start(configure):
    async def start(*overrides, mode=RolloutMode.HYBRID):
        config = configure(*overrides).actor_rollout_ref
        rollout = omega_conf_to_dataclass(config.rollout)
        server = RollickServer(rollout, mode)
        await server.start(config.model, engine_settings(rollout, config.model, has_gpu=False))
        return server

    return start


@pytest.fixture
def plain(folders):
    with Engine(folders["start"], device="cpu", threads=1) as engine:
        yield engine


async def ask(server, request_id="id", prompt=PROMPT, **params):
    return await server.generate(request_id, prompt, {"max_tokens": 8} | params)


async def begin(server, **params):
    """A request that has got as far as it can without the engine."""
    task = asyncio.create_task(ask(server, **params))
    await asyncio.sleep(0)
    return task


async def begin_endless(server):
    before = (await server.status())["stats"].generated_tokens
    task = await begin(server, **ENDLESS)
    while (await server.status())["stats"].generated_tokens == before:
        await asyncio.sleep(0.001)
    return task


async def update(server, folder, global_steps):
    weights = ensure_async_iterator(load_model(folder).state_dict().items())
    async for bucket in _buckets.pack(weights, lambda _: torch.bfloat16, 50_001):
        assert bucket.data.nbytes <= 50_001
        await server.stage_weights(bucket)
    await server.apply_staged_weights(global_steps)


@in_event_loop
async def test_requests_after_an_abort_wait_or_are_turned_away(start, folders):
    server = await start()
    running = await begin_endless(server)
    await server.abort_all_requests()
    output = await running
    assert output.stop_reason == "aborted"
    assert len(output.routed_experts) == len(PROMPT) + len(output.token_ids) - 1

    waiting = await begin(server)
    await server.abort_all_requests(reject_request=True)
    for output in await waiting, await ask(server):
        assert (output.token_ids, output.stop_reason) == ([], "aborted")

    await server.abort_all_requests()
    waiting = await begin(server)
    await update(server, folders["random"], 7)
    assert not waiting.done()
    await server.resume_generation()
    output = await waiting
    assert (output.stop_reason, output.extra_fields["global_steps"]) == ("completed", 7)


@in_event_loop
async def test_a_request_waits_until_both_tags_are_awake(start, folders):
    server = await start()
    await server.abort_all_requests()
    await server.sleep()
    await server.resume_generation()
    waiting = await begin(server)
    await server.wake_up(["weights"])
    await update(server, folders["random"], 1)
    assert (await server.status())["is_sleeping"] and not waiting.done()
    await server.wake_up(["kv_cache"])
    assert (await waiting).extra_fields["global_steps"] == 1
    with pytest.raises(ValueError, match="graphs"):
        await server.wake_up(["graphs"])


@in_event_loop
async def test_a_sync_through_a_checkpoint_engine_wakes_a_sleeping_replica(start, folders):
    server = await start()
    await server.sleep()
    await server.release_kv_cache()
    await update(server, folders["random"], 1)
    await server.resume_kv_cache()
    assert (await ask(server)).stop_reason == "completed"


@in_event_loop
async def test_an_update_waits_for_requests_and_an_abort_ends_the_wait(start, folders):
    server = await start()
    await update(server, folders["random"], 1)
    running = await begin_endless(server)
    weights = ensure_async_iterator(load_model(folders["caller"]).state_dict().items())
    async for bucket in _buckets.pack(weights, lambda _: torch.bfloat16, 1 << 20):
        await server.stage_weights(bucket)
    updating = asyncio.create_task(server.apply_staged_weights(2))
    later = await begin(server)
    await server.abort_all_requests()
    await updating
    await server.resume_generation()
    assert [(await one).extra_fields["global_steps"] for one in (running, later)] == [1, 2]


@pytest.mark.parametrize(
    ("mode", "overrides", "sleeps", "keeps_weights"),
    [
        (RolloutMode.HYBRID, [], True, False),
        (RolloutMode.HYBRID, ["rollout.free_cache_engine=False"], False, True),
        (RolloutMode.COLOCATED, [], True, True),
        (RolloutMode.STANDALONE, [], False, True),
    ],
)
@in_event_loop
async def test_the_mode_decides_how_deep_a_sleep_is(start, mode, overrides, sleeps, keeps_weights):
    server = await start(*overrides, mode=mode)
    before = await ask(server, logprobs=True)
    await server.sleep()
    assert (await server.status())["is_sleeping"] == sleeps
    await server.wake_up()
    if keeps_weights:
        assert (await ask(server, logprobs=True)).log_probs == before.log_probs
    else:
        with pytest.raises(EngineError, match="dropped the weights"):
            await ask(server)


@in_event_loop
async def test_unmerged_lora_follows_a_base_sync_and_outlasts_sleeps(start, configure, folders):
    overrides = ["model.lora_rank=4", "rollout.checkpoint_engine.backend=naive"]
    server = await start(*overrides, "rollout.logprobs_mode=raw_logprobs")
    rollout = rollout_of(server, configure(*overrides))
    lora = LoraConfig(r=4, lora_alpha=16, target_modules=["q_proj", "v_proj", "o_proj"])
    model = get_peft_model(load_model(folders["random"]), lora)
    for step in 1, 2:
        for name, weight in model.named_parameters():
            if "lora_" in name:
                weight.data = torch.randn_like(weight) / 10
        # The calls of verl's worker, with the tensors of its FSDP engine.
        options = {"peft_config": lora.to_dict(), "global_steps": step}
        await rollout.release()
        await rollout.resume(["weights"])
        if step == 1:
            base = collect_lora_params(model, layered_summon=False, base_sync_done=False)
            base = {replace_lora_wrapper(name, lora): one for name, one in base.items()}
            await rollout.update_weights(base.items(), base_sync_done=False, **options)
        adapter = collect_lora_params(model, layered_summon=False, base_sync_done=True)
        await rollout.update_weights(adapter.items(), base_sync_done=True, **options)
        await rollout.resume(["kv_cache"])
        output = await ask(server, logprobs=True, ignore_eos=True)
        routes = torch.from_numpy(output.routed_experts).long()
        expected, _ = reference.logprobs(model, PROMPT + output.token_ids, routes)
        reference.assert_close(torch.tensor(output.log_probs), expected[-8:])
        assert output.extra_fields["global_steps"] == step


@in_event_loop
async def test_a_small_step_of_an_adapter_arrives(start, configure, folders):
    overrides = ["model.lora_rank=4", "rollout.checkpoint_engine.backend=naive"]
    server = await start(*overrides)
    rollout = rollout_of(server, configure(*overrides))
    lora = LoraConfig(r=4, target_modules=["q_proj"])
    model = get_peft_model(load_model(folders["start"]), lora)
    names = collect_lora_params(model, layered_summon=False, base_sync_done=True)
    for value in 0.125, 0.125 + 1e-5:
        adapter = {name: torch.full_like(one, value) for name, one in names.items()}
        await rollout.update_weights(adapter.items(), peft_config=lora.to_dict())
        engine = server._engine
        assert engine.adapters["policy"] == engine.load_adapter("exact", adapter, lora)


@in_event_loop
async def test_a_later_torch_file_with_other_weights_is_refused(start, folders, tmp_path):
    folder = shutil.copytree(folders["start"], tmp_path / "model")
    torch.save(load_model(folders["random"]).state_dict(), folder / "pytorch_model.bin")
    with pytest.raises(ValueError, match="pytorch_model.bin"):
        await start(f"model.path={folder}")


@pytest.mark.parametrize("rest", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@in_event_loop
async def test_a_checkpoints_few_f32_tensors_stay_f32(start, configure, folders, tmp_path, rest):
    def is_router(name):
        return name.endswith(".gate.weight")

    folder = shutil.copytree(folders["start"], tmp_path / "model")
    file = folder / "model.safetensors"
    stored = {
        name: one if is_router(name) else one.to(rest) for name, one in load_file(file).items()
    }
    save_file(stored, file, {"format": "pt"})
    server = await start(f"model.path={folder}")
    rollout = rollout_of(server, configure(f"model.path={folder}"))
    weights = load_model(folder).state_dict()
    expected = {
        name: one if is_router(name) and rest == torch.bfloat16 else one.bfloat16()
        for name, one in weights.items()
    }
    with Engine(folder, weights=expected, threads=1) as engine:
        for spelling in ".gate.weight", ".gate.base_layer.weight":
            await rollout.update_weights(
                (name.replace(".gate.weight", spelling), one) for name, one in weights.items()
            )
            assert (await server.status())["fingerprint"] == engine.fingerprint


@pytest.mark.parametrize("mode", ["raw", "processed"])
@in_event_loop
async def test_samples_are_a_plain_engines(start, plain, mode):
    server = await start(f"rollout.logprobs_mode={mode}_logprobs", "rollout.top_p=0.9")
    same = {"temperature": 0.7, "top_p": 0.9, "logprobs_mode": mode, "max_tokens": 8, "seed": 3}
    for theirs, ours in (-1, 0), (5, 5):
        given = {"top_k": theirs, "max_new_tokens": 8, "seed": 3, "logprobs": True}
        output = await server.generate("id", PROMPT, given)
        bias = dict.fromkeys(PADDING, -1e9)
        [expected] = plain.generate([PROMPT], top_k=ours, logit_bias=bias, **same)[0].completions
        assert (output.token_ids, output.log_probs) == (expected.token_ids, expected.logprobs)
    assert (await ask(server, logprobs=False)).log_probs is None
    output = await ask(server, logit_bias=dict.fromkeys(PADDING, 100.0))
    assert not set(output.token_ids) & set(PADDING)


@in_event_loop
async def test_a_response_takes_the_room_that_earlier_turns_left(start):
    server = await start("rollout.prompt_length=10", "rollout.response_length=6")
    outputs = [await server.generate("id", [5] * n, {"ignore_eos": True}) for n in (2, 14, 20)]
    assert [len(output.token_ids) for output in outputs] == [6, 2, 1]


@in_event_loop
async def test_prompt_logprobs_are_as_a_teacher_gives_them(start, plain):
    server = await start(mode=RolloutMode.COLOCATED)
    [score] = plain.score([PROMPT], top_k=3)
    fields = (await ask(server, max_tokens=1, prompt_logprobs=0, detokenize=False)).extra_fields
    assert fields["prompt_ids"] == [[token] for token in [*PROMPT[1:], 0]]
    assert fields["prompt_logprobs"] == [[logprob] for logprob in [*score.logprobs, 0.0]]
    fields = (await ask(server, max_tokens=1, prompt_logprobs=3)).extra_fields
    assert fields["prompt_ids"] == [*map(list, score.top_logprobs), [0] * 3]
    assert fields["prompt_logprobs"][:-1] == [list(row.values()) for row in score.top_logprobs]
    fields = (await ask(server, prompt=[5], max_tokens=1, prompt_logprobs=3)).extra_fields
    assert fields["prompt_ids"] == [[0] * 3]


@in_event_loop
async def test_full_determinism_repeats_a_run_and_not_a_sample(start):
    async def group(seed):
        server = await start("rollout.full_determinism=True", f"rollout.seed={seed}")
        return [tuple((await ask(server, id)).token_ids) for id in ("det-0", "det-0", "det-1")]

    first = await group(1)
    assert first == await group(1)
    assert len({*first, *await group(2)}) == 6


@pytest.mark.parametrize("is_enabled", [True, False])
@in_event_loop
async def test_prefix_caching_follows_the_config(start, is_enabled):
    server = await start(f"rollout.enable_prefix_caching={is_enabled}")
    await ask(server)
    assert bool((await ask(server)).extra_fields["num_cached_tokens"]) == is_enabled
    await server.clear_kv_cache()
    assert not (await ask(server)).extra_fields["num_cached_tokens"]


@in_event_loop
async def test_the_engine_has_the_trainers_config(start):
    server = await start("model.override_config.max_position_embeddings=77")
    assert (await server.status())["info"].max_model_len == 77


@in_event_loop
async def test_bad_requests_are_refused_by_name(start):
    server = await start()
    for name, value in {"best_of": 2, "n": 2, "logprobs": 5, "max_new_tokens": 1}.items():
        with pytest.raises(ValueError, match=rf"\b{name}\b"):
            await ask(server, **{name: value})
    for name in "image_data", "video_data", "audio_data":
        with pytest.raises(ValueError, match="only text"):
            await server.generate("id", PROMPT, {}, **{name: [object()]})
    with pytest.raises(ValueError, match="top_p"):
        await ask(server, top_p=2.0)
    # It would wait for ever for a request that had not left.
    await server.sleep()


@pytest.mark.parametrize(
    ("override", "advice"),
    [
        ("rollout.tensor_model_parallel_size=2", "rollout.tensor_model_parallel_size=1"),
        ("rollout.pipeline_model_parallel_size=2", "rollout.pipeline_model_parallel_size=1"),
        ("rollout.data_parallel_size=2", "rollout.data_parallel_size=1"),
        ("rollout.expert_parallel_size=2", "rollout.expert_parallel_size=1"),
        ("model.lora_rank=4", "lora.merge=True: a checkpoint engine"),
        ("rollout.quantization=fp8", "rollout.quantization=null"),
        ("actor.fsdp_config.qat.enable=True", "qat.enable=False"),
        ("rollout.logprobs_mode=raw_logits", "rollout.logprobs_mode=processed_logprobs"),
        ("rollout.prometheus.enable=True", "rollout.prometheus.enable=False"),
        ("rollout.engine_kwargs.rollick.swap_space=4", "no setting swap_space"),
    ],
)
def test_a_refused_setting_is_named(configure, override, advice):
    config = configure(override).actor_rollout_ref
    with pytest.raises(ValueError, match=advice):
        get_rollout_replica_class("rollick")(0, config.rollout, config.model)


def test_other_roles_are_told_their_own_settings(configure):
    config = configure("rollout.tensor_model_parallel_size=2").actor_rollout_ref
    replica = functools.partial(
        get_rollout_replica_class("rollick"), 0, config.rollout, config.model
    )
    with pytest.raises(ValueError, match="inference.tensor_model_parallel_size=1"):
        replica(is_teacher_model=True)
    with pytest.raises(ValueError, match="reward_model.rollout.name"):
        replica(is_reward_model=True)


def test_a_setting_without_effect_is_reported(configure, caplog):
    config = configure("rollout.enable_chunked_prefill=False").actor_rollout_ref
    with caplog.at_level(logging.WARNING, "rollick"):
        get_rollout_replica_class("rollick")(0, config.rollout, config.model)
    assert caplog.messages == ["rollout.enable_chunked_prefill=False has no effect on Rollick"]


def test_settings_for_a_gpu(configure):
    def settings(*overrides):
        config = configure("rollout.engine_kwargs.rollick.device=null", *overrides)
        rollout = omega_conf_to_dataclass(config.actor_rollout_ref.rollout)
        return engine_settings(rollout, config.actor_rollout_ref.model, has_gpu=True)

    expected = {"device": "cuda", "gpu_memory_utilization": 0.5, "no_graphs": True, "threads": 1}
    expected |= {"max_model_len": 99, "max_num_seqs": 8, "max_num_batched_tokens": 8192}
    got = settings("rollout.enforce_eager=True", "rollout.max_model_len=99")
    assert expected.items() <= got.items()
    sized = settings("rollout.engine_kwargs.rollick.kv_cache_tokens=64")
    assert "gpu_memory_utilization" not in sized
    assert settings("rollout.engine_kwargs.rollick.speculation=false")["speculation"] == "off"
    with pytest.raises(ValueError, match="dtype=bfloat16"):
        settings("rollout.dtype=float16")
    assert settings("model.lora_rank=4") == settings() | {"enable_lora": True, "max_lora_rank": 4}
    assert settings("model.lora_rank=4", "model.lora.merge=True") == settings()
