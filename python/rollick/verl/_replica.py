"""verl's handle on one engine. It starts the server actor beside a worker, on that worker's GPU."""

from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from verl.workers.rollout.replica import RolloutReplica

from . import _settings
from ._server import RollickServer

# A waiting request holds one of the actor's places. If they ran out, the call that aborts or
# resumes those requests would queue behind them.
_CONCURRENCY = 1_000_000


def server_name(replica_rank: int) -> str:
    return f"rollick_server_{replica_rank}"


class RollickReplica(RolloutReplica):  # type: ignore[misc]
    def __init__(
        self,
        replica_rank: int,
        config: Any,
        model_config: Any,
        gpus_per_node: int = 8,
        is_reward_model: bool = False,
        is_teacher_model: bool = False,
        name_suffix: str = "",
    ) -> None:
        if is_reward_model:
            raise ValueError(
                "verl calls a reward model over HTTP, which Rollick's actor does not serve; "
                "set reward.reward_model.rollout.name to another engine"
            )
        # Before verl's own checks of a parallel layout, which would name no setting.
        _settings.check(config, model_config, is_teacher_model)
        super().__init__(
            replica_rank, config, model_config, gpus_per_node, False, is_teacher_model, name_suffix
        )
        _settings.warn_of_idle_settings(self.config)

    async def launch_servers(self) -> None:
        [worker] = self.workers
        node, gpus = await worker.__ray_call__.remote(_place_of)
        settings = _settings.engine_settings(self.config, self.model_config, has_gpu=bool(gpus))
        role = "_teacher" if self.is_teacher_model else ""
        name = server_name(self.replica_rank) + role + self.name_suffix
        # The worker holds the GPU in Ray's books. Importing verl starts CUDA, so the actor must
        # have the variable from its launch.
        variables = {
            "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",
            "CUDA_VISIBLE_DEVICES": ",".join(gpus),
        }
        actor_class: Any = ray.remote(RollickServer).options(
            name=name,
            num_cpus=0,
            scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False),
            runtime_env={"env_vars": variables},
            max_concurrency=_CONCURRENCY,
        )
        server = actor_class.remote(self.config, self.rollout_mode)
        await server.start.remote(self.model_config, settings)
        self.servers = [server]
        self._server_handle = server
        # The load balancer needs a unique key. Nothing listens, and this domain never resolves.
        self._server_address = f"{name}.invalid"


def _place_of(worker: object) -> tuple[str, list[str]]:
    context = ray.get_runtime_context()
    return context.get_node_id(), context.get_accelerator_ids().get("GPU", [])
