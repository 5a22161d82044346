"""OpenVINO GenAI's continuous batching."""

import contextlib
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy
import openvino
import openvino_genai as genai

from ..workloads import TEMPERATURE, Request, Sample
from . import Generate, Setup

BLOCK_TOKENS, SPARE_BLOCKS = 32, 16


def computes_in_bf16() -> bool:
    return bool(
        openvino.Core().get_property("CPU", "INFERENCE_PRECISION_HINT") == openvino.Type.bf16
    )


def sampling(request: Request) -> Any:
    # Top-k and min-p are off by default.
    return genai.GenerationConfig(
        do_sample=True,
        temperature=TEMPERATURE,
        top_p=request.top_p,
        ignore_eos=not request.eos_ids,
        stop_token_ids=set(request.eos_ids),
        # They come from the raw logits.
        logprobs=1,
        max_new_tokens=request.new_tokens,
        num_return_sequences=request.n,
    )


@contextlib.contextmanager
def start(setup: Setup, workload: list[Request], **more: str) -> Iterator[Generate]:
    scheduler = genai.SchedulerConfig()
    # The default of 256 makes it slower on long prompts.
    scheduler.max_num_batched_tokens = 2048
    # Room for every sample, so that the cache neither grows nor preempts while it is timed.
    scheduler.num_kv_blocks = SPARE_BLOCKS + sum(
        request.n * math.ceil((len(request.prompt) + request.new_tokens) / BLOCK_TOKENS)
        for request in workload
    )
    properties = {
        "INFERENCE_NUM_THREADS": setup.threads,
        # By default it quantizes both the cache and the activations.
        "KV_CACHE_PRECISION": "f16",
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
        **more,
    }
    pipeline = genai.ContinuousBatchingPipeline(setup.model, scheduler, "CPU", properties)
    ids = itertools.count()

    def submit(request: Request) -> Any:
        prompt = openvino.Tensor(numpy.array([request.prompt], dtype=numpy.int64))
        return pipeline.add_request(next(ids), prompt, sampling(request))

    def generate(requests: list[Request]) -> list[list[Sample]]:
        handles = [submit(request) for request in requests]
        while pipeline.has_non_finished_requests():
            pipeline.step()
        return [
            [Sample(out.generated_ids, out.generated_log_probs) for out in handle.read_all()]
            for handle in handles
        ]

    yield generate
