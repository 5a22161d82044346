"""What a run does, on a GPU and on the emulator."""

from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from . import shapes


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
    "single-long": [Group(1, 8192, 1, 256)],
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

SMALL, LARGE, MIXTURE, HYBRID = "0.6B", "8B", "mixture", "hybrid"
# DeepSpeed's paths are timed on these, and the target is judged there.
DENSE = [LARGE, SMALL]
# The hybrid is there for its kernels' times.
BENCHMARKED = [*DENSE, MIXTURE]

SPEEDUP_TARGET, SPEEDUP_WORKLOAD = 3.0, "grpo"
# Both on the large shape.
BANDWIDTH_TARGET, UPDATE_TARGET_SECONDS = 0.75, 1.0


class Job(NamedTuple):
    shape: str
    engine: str
    workload: str


def peers_of(shape: str) -> list[str]:
    return PEERS if shape in DENSE else [TRANSFORMERS]


class Step(NamedTuple):
    """One whose kernels are timed, as `rollick kernels` takes it."""

    prompts: int
    prompt_tokens: int
    n: int
    prefill: bool = False

    @property
    def samples(self) -> int:
        return self.prompts * self.n

    @property
    def rows(self) -> int:
        return self.prompts * self.prompt_tokens if self.prefill else self.samples

    @property
    def label(self) -> str:
        if self.prefill:
            return f"prefill of {self.rows:,}"
        return f"{self.rows} at {self.prompt_tokens:,}"


@dataclass(frozen=True)
class Plan:
    device: str
    checked: dict[str, shapes.Checked]
    # A prompt of each length is one step, and between them they reach every tile.
    lengths: list[int]
    # Where replay is checked. A sample passes it, and so enters a new segment of attention.
    context: int
    # Samples enough for a decode step to take the large tiles, and one block for a row's draw.
    crowd: int
    shapes: dict[str, shapes.Config]
    steps: list[Step]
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
        """By importance: the target's, then the short workloads; fast paths before slow."""

        def tier(job: Job) -> int:
            if job.workload == "grpo-large":
                # On the large shape, one of these can take all the time that is left.
                return 3 + (job.shape != SMALL)
            return (job.workload != SPEEDUP_WORKLOAD) + (job.shape not in DENSE)

        jobs = product(PEERS, BENCHMARKED, self.workloads)
        wanted = (Job(shape, peer, name) for peer, shape, name in jobs if peer in peers_of(shape))
        return sorted(wanted, key=tier)


GPU = Plan(
    "cuda",
    shapes.CHECKED,
    lengths=[12, 40, 100, 200, 1000, 2000],
    context=8192,
    crowd=200,
    shapes={
        LARGE: shapes.LARGE,
        SMALL: shapes.SMALL,
        MIXTURE: shapes.MIXTURE,
        HYBRID: shapes.HYBRID,
    },
    steps=[
        Step(1, 16, 1),
        Step(1, 8192, 1),
        Step(8, 256, 8),
        Step(32, 256, 8),
        Step(1, 1024, 1, prefill=True),
    ],
    workloads=list(WORKLOADS),
    patience=1,
)
EMULATOR = Plan(
    "cuda-emulator",
    shapes.TINY_CHECKED,
    lengths=[12, 40, 100, 400],
    context=512,
    crowd=20,
    shapes={
        LARGE: shapes.TINY_LARGE,
        SMALL: shapes.TINY_SMALL,
        MIXTURE: shapes.TINY_MIXTURE,
        HYBRID: shapes.TINY_HYBRID,
    },
    steps=[Step(1, 300, 1), Step(2, 16, 10), Step(1, 40, 1, prefill=True)],
    workloads=["grpo", "ragged", "single", "prefill"],
    patience=15,
)
PLANS = {plan.device: plan for plan in (GPU, EMULATOR)}
