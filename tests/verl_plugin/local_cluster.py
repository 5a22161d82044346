"""A Ray cluster on loopback, and verl's config for it. Import this before Ray and verl."""

import contextlib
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

ON_CPUS = [
    "rollout.name=rollick",
    "rollout.tensor_model_parallel_size=1",
    "+rollout.engine_kwargs.rollick.device=cpu",
    "+rollout.engine_kwargs.rollick.threads=1",
    "rollout.max_num_seqs=8",
    "rollout.n_gpus_per_node=1",
    "rollout.log_prob_micro_batch_size_per_gpu=8",
    "rollout.agent.num_workers=1",
    "model.use_remove_padding=False",
    "+model.override_config.attn_implementation=eager",
    "actor.strategy=fsdp2",
    "actor.ppo_micro_batch_size_per_gpu=8",
]
THROUGH_A_FILE = [
    "rollout.checkpoint_engine.backend=file",
    "rollout.checkpoint_engine.custom_backend_module=file_checkpoint_engine",
]


def make_config(actor_rollout_ref, others=()):
    """verl's defaults, with overrides as on its command line."""
    import hydra

    overrides = [
        re.sub(r"^\+?", r"\g<0>actor_rollout_ref.", one) for one in ON_CPUS + actor_rollout_ref
    ]
    with hydra.initialize_config_module("verl.trainer.config", version_base=None):
        return hydra.compose("ppo_trainer", [*overrides, *others])


@contextlib.contextmanager
def running(folder: Path, num_cpus):
    """The workers meet through files in `folder`."""
    import ray

    with pytest.MonkeyPatch.context() as patch:
        # Even with the dashboard and usage stats off, that process asks cloud metadata addresses.
        patch.setattr("ray._private.node.Node.start_api_server", lambda *args, **kwargs: None)
        patch.setenv("ROLLICK_TEST_MEETING_FOLDER", str(folder))
        ray.init(
            "local",
            _node_ip_address="127.0.0.1",
            include_dashboard=False,
            num_cpus=num_cpus,
            num_gpus=2,
            resources={"TPU": 0},
            object_store_memory=100 << 20,
            log_to_driver=False,
            # The node's memory is not this test's to police.
            _system_config={"memory_monitor_refresh_ms": 0},
        )
    try:
        yield
    finally:
        ray.shutdown()
