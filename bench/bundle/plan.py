"""What the benchmark runs."""

from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple


class Group(NamedTuple):
    """Requests of one size."""

    prompts: int
    prompt_tokens: int
    n: int
    new_tokens: int

    @property
    def rows(self) -> int:
        return self.prompts * self.n


# Those of `rollick bench`.
WORKLOADS = {
    "grpo": [Group(8, 256, 8, 64)],
    "ragged": [
        Group(prompts, 32, 1, new)
        for prompts, new in [(8, 8), (16, 16), (16, 32), (16, 64), (8, 256)]
    ],
    "single": [Group(1, 16, 1, 128)],
    "prefill": [Group(1, 1024, 1, 1)],
    "grpo-large": [Group(32, 256, 8, 512)],
}


def counted_tokens(workload: str) -> int:
    return sum(
        group.prompt_tokens if workload == "prefill" else group.rows * group.new_tokens
        for group in WORKLOADS[workload]
    )


# The first runs first, so it is the last to be cut.
ROLLICK = {
    "Rollick, 8 steps a launch": ["--decode-steps", "8"],
    "Rollick, 1 step a launch": ["--decode-steps", "1"],
    "Rollick, no graphs": ["--no-graphs", "--decode-steps", "1"],
}


class RolloutPath(NamedTuple):
    graph: bool
    continuous: bool


DEEPSPEED = {
    "DeepSpeed, graph": RolloutPath(graph=True, continuous=False),
    "DeepSpeed, continuous in graphs": RolloutPath(graph=True, continuous=True),
    "DeepSpeed, continuous": RolloutPath(graph=False, continuous=True),
}
TRANSFORMERS = "transformers generate"
PEERS = [*DEEPSPEED, TRANSFORMERS]

SPEEDUP_TARGET, SPEEDUP_WORKLOADS = 3.0, ["grpo", "ragged"]
BANDWIDTH_TARGET, BANDWIDTH_SHAPE = 0.6, "8B"


class Job(NamedTuple):
    shape: str
    engine: str
    workload: str


def shape(model_type: str, *sizes: int, tied: bool) -> dict[str, Any]:
    names = ["num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads"]
    names += ["num_key_value_heads", "head_dim", "vocab_size"]
    fixed = {"max_position_embeddings": 2048, "bos_token_id": None, "eos_token_id": None}
    config = {"model_type": model_type, "tie_word_embeddings": tied, **fixed}
    return config | dict(zip(names, sizes, strict=True))


@dataclass(frozen=True)
class Plan:
    device: str
    shapes: dict[str, dict[str, Any]]
    workloads: list[str]
    # Multiplies every time limit.
    patience: float

    @property
    def on_gpu(self) -> bool:
        return self.device == "cuda"

    @property
    def torch_device(self) -> str:
        return "cuda" if self.on_gpu else "cpu"

    def peer_jobs(self) -> list[Job]:
        """By importance: the targets' workloads, then the short ones; fast paths before slow."""

        def tier(job: Job) -> int:
            if job.workload == "grpo-large":
                # On the larger shape, one of these can take all the time that is left.
                return 2 + list(self.shapes).index(job.shape)
            return int(job.workload not in SPEEDUP_WORKLOADS)

        jobs = product(PEERS, self.shapes, self.workloads)
        return sorted((Job(shape, engine, name) for engine, shape, name in jobs), key=tier)


GPU = Plan(
    "cuda",
    {
        "0.6B": shape("qwen3", 28, 1024, 3072, 16, 8, 128, 151_936, tied=True),
        "8B": shape("llama", 32, 4096, 14_336, 32, 8, 128, 128_256, tied=False),
    },
    list(WORKLOADS),
    patience=1,
)
EMULATOR = Plan(
    "cuda-emulator",
    {
        "tiny-qwen3": shape("qwen3", 1, 128, 128, 2, 1, 64, 256, tied=True),
        "tiny-llama": shape("llama", 1, 128, 128, 2, 1, 64, 256, tied=False),
    },
    [workload for workload in WORKLOADS if workload != "grpo-large"],
    patience=15,
)
