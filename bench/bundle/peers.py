"""Times transformers and DeepSpeed, and prints a line of JSON after each job."""

import functools
import gc
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from .plan import DEEPSPEED, WORKLOADS, Group, Job, RolloutPath, counted_tokens

# transformers would otherwise take top-k 50.
SAMPLING = {"temperature": 1.0, "top_p": 0.95, "top_k": 0}
# No model here has an EOS, so no row is ever padded.
TOKENIZER = SimpleNamespace(pad_token_id=0, eos_token_id=None)
WARM_UP_TOKENS = 4


@functools.cache
def load(folder: Path, device: str) -> Any:
    model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    return model.to(device).eval()


def timed(model: Any, group: Group, call: Callable[[torch.Tensor, Group], torch.Tensor]) -> float:
    """Seconds for one call on fresh prompts."""
    end = min(model.config.vocab_size, 20_000)
    size = (group.prompts, group.prompt_tokens)
    prompts = torch.randint(end // 20, end, size).to(model.device)
    start = time.perf_counter()
    # The copy waits for the device.
    ids = call(prompts, group).cpu()
    seconds = time.perf_counter() - start
    if ids.shape != (group.rows, group.prompt_tokens + group.new_tokens):
        raise RuntimeError(f"{group} gave ids of shape {tuple(ids.shape)}")
    return seconds


def shortened(group: Group) -> Group:
    return group._replace(new_tokens=min(group.new_tokens, WARM_UP_TOKENS))


def transformers_seconds(model: Any, group: Group) -> float:
    def generate(prompts: torch.Tensor, group: Group) -> Any:
        return model.generate(
            prompts,
            attention_mask=torch.ones_like(prompts),
            do_sample=True,
            max_new_tokens=group.new_tokens,
            num_return_sequences=group.n,
            pad_token_id=TOKENIZER.pad_token_id,
            **SAMPLING,
        )

    timed(model, shortened(group), generate)
    return timed(model, group, generate)


def deepspeed_seconds(path: RolloutPath, model: Any, group: Group) -> float:
    # Imported late, so that transformers runs even where DeepSpeed cannot.
    from deepspeed.runtime.rollout import HybridEngineRollout, RolloutRequest, SamplingConfig
    from deepspeed.runtime.rollout.hybrid_engine_rollout import HybridEngineRolloutConfig

    # These paths use nothing of a training engine but its model.
    config = HybridEngineRolloutConfig(
        use_graph_capture=path.graph,
        continuous_cache_capacity=group.prompt_tokens + group.new_tokens,
    )
    rollout = HybridEngineRollout(SimpleNamespace(module=model), TOKENIZER, config)

    def generate(prompts: torch.Tensor, group: Group) -> Any:
        sampling = SamplingConfig(max_new_tokens=group.new_tokens, **SAMPLING)
        if path.continuous:
            # It refuses n > 1.
            prompts = prompts.repeat_interleave(group.n, dim=0)
            sampling.continuous_batch_size = group.rows
        else:
            sampling.n_samples_per_prompt = group.n
        request = RolloutRequest(prompts, torch.ones_like(prompts))
        return rollout.generate(request, sampling).input_ids

    # A graph serves one size of cache, which only the continuous paths let a short call have.
    timed(model, shortened(group) if path.continuous else group, generate)
    warm = graphs(rollout)
    seconds = timed(model, group, generate)
    # DeepSpeed falls back to eager steps with no more than a warning.
    if path.graph and group.new_tokens > 1 and not (warm and warm == graphs(rollout)):
        raise RuntimeError("the timed call did not replay the graph of the warm-up")
    rollout.shutdown()
    return seconds


def graphs(rollout: Any) -> list[Any]:
    fixed, continuous = rollout._static_graph_state, rollout._continuous_graph_state
    holders = continuous.decode.values() if continuous else [fixed]
    return [holder.graph for holder in holders if holder and holder.graph is not None]


def layouts(groups: list[Group]) -> list[list[Group]]:
    """A call takes one length. On a GPU, padding to the longest may beat a call for each."""
    if len(groups) == 1:
        return [groups]
    longest = max(groups, key=lambda group: group.new_tokens)
    return [groups, [longest._replace(prompts=sum(group.prompts for group in groups))]]


def measure(job: Job, weights: Path, device: str) -> dict[str, object]:
    path = DEEPSPEED.get(job.engine)
    if path and path.graph and device != "cuda":
        return {"excuse": "needs a GPU"}
    # cuDNN plans anew for each length of the cache, and only that of `generate` grows.
    torch.backends.cuda.enable_cudnn_sdp(path is not None)
    seconds = functools.partial(deepspeed_seconds, path) if path else transformers_seconds
    try:
        model = load(weights / job.shape, device)
        times = [
            sum(seconds(model, group) for group in layout)
            for layout in layouts(WORKLOADS[job.workload])
        ]
    except torch.OutOfMemoryError:
        return {"excuse": "out of memory"}
    return {"rate": counted_tokens(job.workload) / min(times), "seconds by layout": times}


def main(device: str, weights: str, jobs: str) -> None:
    if device == "cpu":
        # With tiny shapes, threads only wait for each other.
        torch.set_num_threads(1)
    for job in map(Job._make, json.loads(jobs)):
        print(json.dumps({"job": job, **measure(job, Path(weights), device)}))
        gc.collect()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main(*sys.argv[1:])
