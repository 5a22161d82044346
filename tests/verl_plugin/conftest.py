import copy
from pathlib import Path

import local_cluster
import pytest
from omegaconf import open_dict
from policies import save_policies


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    return save_policies(tmp_path_factory.mktemp("policies"))


@pytest.fixture(scope="session")
def configure(folders):
    """Makes verl's config. Overrides name settings under `actor_rollout_ref`."""
    shared = [
        f"model.path={folders['start']}",
        "rollout.enable_rollout_routing_replay=True",
        "rollout.temperature=0.7",
        "rollout.prompt_length=400",
        "rollout.response_length=64",
        "rollout.multi_turn.max_assistant_turns=2",
        f"rollout.multi_turn.function_tool_path={Path(__file__).with_name('adding_tool.py')}",
        "rollout.checkpoint_engine.update_weights_bucket_megabytes=1",
    ]
    defaults = local_cluster.make_config(shared + local_cluster.THROUGH_A_FILE)

    def configure(*overrides):
        config = copy.deepcopy(defaults)
        with open_dict(config):
            config.actor_rollout_ref.merge_with_dotlist(overrides)
        return config

    return configure
