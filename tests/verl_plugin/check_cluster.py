"""verl's workers, managers, clients and agent loops around Rollick's replicas."""

import asyncio
import dataclasses

import local_cluster
import numpy as np
import pytest
import ray
import reference
import torch
from chat_models import EOS
from harness import wait_for
from policies import PADDING, PIECE_IDS, load_model
from transformers import AutoTokenizer
from verl import DataProto
from verl.checkpoint_engine import CheckpointEngineManager
from verl.experimental.agent_loop import AgentLoopManager
from verl.single_controller.ray import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.engine_workers import ActorRolloutRefWorker
from verl.workers.rollout import get_rollout_class
from verl.workers.rollout.llm_server import FullyAsyncLLMServerClient, LLMServerManager

from rollick import Engine

PROMPT = [256, 10, 20, 30]
NORM = "model.norm.weight"


@dataclasses.dataclass
class Deployment:
    servers: LLMServerManager
    sync: CheckpointEngineManager

    @property
    def actor(self):
        return self.servers.server_handles[0]

    def status(self):
        return ray.get(self.actor.status.remote())


def deploy(config, trainer, backend, **placement):
    servers = LLMServerManager.create(config, **placement)
    sync = omega_conf_to_dataclass(config.actor_rollout_ref.rollout.checkpoint_engine)
    sync.backend = backend
    return Deployment(servers, CheckpointEngineManager(sync, trainer, servers.get_replicas()))


@pytest.fixture(scope="module")
def trainer(configure, tmp_path_factory):
    with local_cluster.running(tmp_path_factory.mktemp("cluster"), num_cpus=5):
        config = configure().actor_rollout_ref
        worker = RayClassWithInitArgs(ray.remote(ActorRolloutRefWorker), config, "actor_rollout")
        pool = RayResourcePool([1], max_colocate_count=1)
        group = RayWorkerGroup(pool, worker, device_name="cpu")
        group.init_model()
        yield group


@pytest.fixture
def train(trainer, folders):
    """Stands in for the optimizer: the trainer's weights become those of a named policy."""

    def load(worker, weights):
        for name, parameter in worker.actor.engine.module.state_dict().items():
            parameter.to_local().copy_(weights[name])

    return lambda name: ray.get(
        trainer.workers[0].__ray_call__.remote(load, load_model(folders[name]).state_dict())
    )


@pytest.fixture(scope="module")
def hybrid(trainer, configure):
    return deploy(configure(), trainer, "naive", worker_group=trainer)


@pytest.fixture(scope="module")
def standalone(trainer, configure):
    return deploy(configure("rollout.nnodes=1"), trainer, "file", start_rank=1)


@pytest.fixture(scope="module")
def agents(hybrid, configure):
    return AgentLoopManager.create(configure(), hybrid.servers.get_client())


@pytest.fixture(scope="module")
def plain(folders):
    """For each policy, an engine that loaded it from disk."""
    settings = {"device": "cpu", "threads": 1, "enable_return_routed_experts": True}
    return {name: Engine(folder, **settings) for name, folder in folders.items()}


def sample(engine, prompt, logit_bias=None, **params):
    bias = dict.fromkeys(PADDING, -1e9) | (logit_bias or {})
    params |= {"temperature": 0.7, "logprobs_mode": "processed", "logit_bias": bias}
    return engine.generate([prompt], **params)[0].completions[0]


def roll_out(agents, agent_name, count):
    """Each sample's batch fields, without padding, and the steps of the weights that made it."""
    prompts = np.empty(count, dtype=object)
    prompts[:] = [[{"role": "user", "content": "2+5?"}] for _ in range(count)]
    fields = {"raw_prompt": prompts, "agent_name": np.array([agent_name] * count, dtype=object)}
    output = agents.generate_sequences(DataProto(non_tensor_batch=fields))
    width = output.batch["prompts"].shape[1]
    for row, steps in zip(output.batch, output.non_tensor_batch["global_steps"], strict=True):
        real = row["attention_mask"].bool()
        yield {
            "ids": row["input_ids"][real].tolist(),
            "routes": row["routed_experts"][real][:-1].long(),
            "logprobs": row["rollout_log_probs"][real[width:]],
            "is_sampled": row["response_mask"][real[width:]].bool(),
            "steps": steps,
        }


def assert_matches_transformers(row, folder):
    """The logprobs are at the temperature, among the tokenizer's ids."""
    model = load_model(folder)
    mask = torch.zeros(model.config.vocab_size).index_fill(0, torch.tensor(PADDING), -torch.inf)
    model.lm_head.register_forward_hook(lambda _, __, logits: logits / 0.7 + mask)
    expected, routers = reference.logprobs(model, row["ids"], row["routes"])
    reference.flipped_experts(row["routes"], routers)
    sampled = row["is_sampled"]
    reference.assert_close(row["logprobs"][sampled], expected[-len(sampled) :][sampled])


def test_a_dummy_load_samples_a_varied_group_from_the_checkpoint(hybrid, agents, folders, plain):
    assert hybrid.status()["fingerprint"] == plain["start"].fingerprint
    rows = list(roll_out(agents, "single_turn_agent", 4))
    assert len({tuple(row["ids"]) for row in rows}) == 4
    for row in rows:
        assert_matches_transformers(row, folders["start"])


def test_rollouts_follow_a_sleep_an_update_and_a_wake(hybrid, agents, train, folders, plain):
    hybrid.sync.sleep_replicas()
    assert hybrid.status()["is_sleeping"]
    train("random")
    hybrid.sync.update_weights(global_steps=1)
    status = hybrid.status()
    assert (status["fingerprint"], status["is_sleeping"]) == (plain["random"].fingerprint, False)
    for row in roll_out(agents, "single_turn_agent", 2):
        assert row["steps"] == 1
        assert_matches_transformers(row, folders["random"])


def test_the_tool_loop_runs_a_tool_between_two_turns(hybrid, agents, train, folders):
    hybrid.sync.sleep_replicas()
    train("caller")
    hybrid.sync.update_weights(global_steps=2)
    [row] = roll_out(agents, "tool_agent", 1)
    response = torch.tensor(row["ids"][-len(row["is_sampled"]) :])
    assert response[row["is_sampled"]].tolist() == [*PIECE_IDS, EOS] * 2
    tokenizer = AutoTokenizer.from_pretrained(folders["caller"])
    assert "sum=7" in tokenizer.decode(response[~row["is_sampled"]])
    assert_matches_transformers(row, folders["caller"])


@pytest.mark.parametrize("mode", ["hybrid", "standalone"])
def test_an_aborted_sample_goes_on_with_the_new_weights(mode, request, train, plain):
    rollout = request.getfixturevalue(mode)
    train("random")
    rollout.sync.update_weights(global_steps=3)
    train("caller")
    # Only the caller overcomes the bias, so the sample cannot end before the update.
    params = {"seed": 5, "ignore_eos": True, "stop_token_ids": PIECE_IDS[-1:]}
    params["logit_bias"] = dict.fromkeys(PIECE_IDS, -25.0)
    client = rollout.servers.get_client(FullyAsyncLLMServerClient)
    before = rollout.status()["stats"].generated_tokens

    def update():
        wait_for(lambda: rollout.status()["stats"].generated_tokens > before + 2)
        if mode == "hybrid":
            # As verl's `colocate_async` trainer does. A checkpoint engine's sync includes these.
            rollout.sync.abort_replicas()
            rollout.sync.sleep_replicas()
        rollout.sync.update_weights(global_steps=4)
        if mode == "hybrid":
            rollout.sync.resume_generation_replicas()

    async def both():
        given = params | {"logprobs": True, "max_tokens": 90_000}
        sampling = client.generate("id", prompt_ids=PROMPT, sampling_params=given)
        return await asyncio.gather(sampling, asyncio.to_thread(update))

    output, _ = asyncio.run(both())
    cut = len(output.token_ids) - len(PIECE_IDS)
    first = sample(plain["random"], PROMPT, max_tokens=cut, **params)
    rest = sample(plain["caller"], PROMPT + first.token_ids, **params)
    assert (output.token_ids, output.stop_reason) == (first.token_ids + PIECE_IDS, "completed")
    assert output.log_probs == first.logprobs + rest.logprobs
    routes = first.routed_experts.tolist() + rest.routed_experts.tolist()[-len(PIECE_IDS) :]
    assert output.routed_experts.tolist() == routes
    assert [output.extra_fields[f"{end}_global_steps"] for end in ("min", "max")] == [3, 4]
    assert rollout.status()["fingerprint"] == plain["caller"].fingerprint


def test_each_server_starts_with_its_workers_gpu(hybrid, standalone):
    def visible(actor):
        def read(_):
            import psutil

            # Not `os.environ`, which may have changed after CUDA read it.
            return psutil.Process().environ()["CUDA_VISIBLE_DEVICES"]

        return ray.get(actor.__ray_call__.remote(read))

    assert [visible(hybrid.actor), visible(standalone.actor)] == ["100", "101"]


def test_a_failed_update_changes_nothing(hybrid, configure, folders, plain):
    config = configure().actor_rollout_ref
    rollout = get_rollout_class("rollick")(config.rollout, config.model, None, replica_rank=0)
    weights = load_model(folders["random"]).state_dict()
    assert sum(one.numel() * 2 for one in weights.values()) > 1 << 20, "it takes two buckets"

    def broken():
        yield from weights.items()
        raise OSError("the trainer broke")

    def update(pairs, **options):
        asyncio.run(rollout.update_weights(iter(pairs), global_steps=9, **options))

    before = hybrid.status()
    for pairs, options, message in [
        (broken(), {}, "the trainer broke"),
        ((weights | {NORM: weights[NORM] * torch.nan}).items(), {}, NORM),
        ((pair for pair in weights.items() if pair[0] != NORM), {}, NORM),
        ([*weights.items(), (NORM, weights[NORM])], {}, "twice"),
        (weights.items(), {"wire_format": "delta_flush"}, "checkpoint_engine.backend"),
    ]:
        with pytest.raises((OSError, ValueError), match=message):
            update(pairs, **options)
        assert hybrid.status() == before
    update(weights.items())
    after = hybrid.status()
    assert (after["fingerprint"], after["global_steps"]) == (plain["random"].fingerprint, 9)
