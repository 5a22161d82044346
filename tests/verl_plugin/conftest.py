"""verl's own trainer worker and managers, on a local Ray cluster."""

# ruff: noqa: E402

import copy
import os
import re
from pathlib import Path

import pytest

# Read on import, here and in Ray's workers.
os.environ |= {
    # This keeps Ray on loopback.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    # verl places workers by GPU. Ray hands out these two, which no machine has.
    "CUDA_VISIBLE_DEVICES": "100,101",
    "VERL_USE_EXTERNAL_MODULES": "cpu_platform,hidden_packages",
    "VERL_PLATFORM": "cpu",
    # The key under which the FSDP engine is registered.
    "VERL_ENGINE_DEVICE": "cuda",
}

import hydra
import ray
import verl
from omegaconf import open_dict
from policies import load_model, save_policies
from verl.single_controller.ray import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup
from verl.workers.engine_workers import ActorRolloutRefWorker


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    return save_policies(tmp_path_factory.mktemp("policies"))


@pytest.fixture(scope="session")
def configure(folders, tmp_path_factory):
    """Makes verl's config. Overrides name settings under `actor_rollout_ref`."""
    base = [
        "rollout.name=rollick",
        "rollout.tensor_model_parallel_size=1",
        "+rollout.engine_kwargs.rollick.device=cpu",
        "+rollout.engine_kwargs.rollick.threads=1",
        "rollout.enable_rollout_routing_replay=True",
        "rollout.temperature=0.7",
        "rollout.prompt_length=400",
        "rollout.response_length=64",
        "rollout.max_num_seqs=8",
        "rollout.n_gpus_per_node=1",
        "rollout.log_prob_micro_batch_size_per_gpu=1",
        "rollout.agent.num_workers=1",
        "rollout.multi_turn.max_assistant_turns=2",
        f"rollout.multi_turn.function_tool_path={Path(__file__).with_name('adding_tool.py')}",
        "rollout.checkpoint_engine.backend=file",
        "rollout.checkpoint_engine.custom_backend_module=file_checkpoint_engine",
        f"+rollout.checkpoint_engine.engine_kwargs.file.path={tmp_path_factory.mktemp('sync')}/pt",
        "rollout.checkpoint_engine.update_weights_bucket_megabytes=1",
        f"model.path={folders['start']}",
        "model.use_remove_padding=False",
        "+model.override_config.attn_implementation=eager",
        "actor.strategy=fsdp2",
        "actor.ppo_micro_batch_size_per_gpu=1",
    ]

    with hydra.initialize_config_dir(
        f"{Path(verl.__file__).parent}/trainer/config", version_base=None
    ):
        defaults = hydra.compose(
            "ppo_trainer", [re.sub(r"^\+?", r"\g<0>actor_rollout_ref.", one) for one in base]
        )

    def compose(*overrides):
        config = copy.deepcopy(defaults)
        with open_dict(config):
            config.actor_rollout_ref.merge_with_dotlist(overrides)
        return config

    return compose


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        # Even with the dashboard and usage stats off, that process asks cloud metadata addresses.
        patch.setattr("ray._private.node.Node.start_api_server", lambda *args, **kwargs: None)
        # Without a file to meet at, torch would listen on every interface.
        patch.setenv("DIST_INIT_METHOD", f"file://{tmp_path_factory.mktemp('rollout')}/store")
        ray.init(
            "local",
            _node_ip_address="127.0.0.1",
            include_dashboard=False,
            num_cpus=5,
            num_gpus=2,
            resources={"TPU": 0},
            object_store_memory=100 << 20,
            log_to_driver=False,
            # The node's memory is not this test's to police.
            _system_config={"memory_monitor_refresh_ms": 0},
        )
    yield
    ray.shutdown()


@pytest.fixture(scope="session")
def trainer(cluster, configure, tmp_path_factory):
    worker = RayClassWithInitArgs(
        ray.remote(ActorRolloutRefWorker), configure().actor_rollout_ref, "actor_rollout"
    )
    store = {"DIST_INIT_METHOD": f"file://{tmp_path_factory.mktemp('trainer')}/store"}
    pool = RayResourcePool([1], max_colocate_count=1)
    group = RayWorkerGroup(pool, worker, device_name="cpu", worker_env=store)
    group.init_model()
    return group


@pytest.fixture
def train(trainer, folders):
    """Stands in for the optimizer: the trainer's weights become those of a named policy."""

    def load(worker, weights):
        for name, parameter in worker.actor.engine.module.state_dict().items():
            parameter.to_local().copy_(weights[name])

    return lambda name: ray.get(
        trainer.workers[0].__ray_call__.remote(load, load_model(folders[name]).state_dict())
    )
