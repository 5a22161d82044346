"""CTranslate2's generator."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ctranslate2

from ..workloads import TEMPERATURE, TOP_P, Request
from . import Generate, Setup


@contextlib.contextmanager
def start(setup: Setup, workload: list[Request]) -> Iterator[Generate]:
    # On a CPU, every other compute type is quantized.
    generator = ctranslate2.Generator(
        setup.model, compute_type="float32", intra_threads=setup.threads
    )
    vocabulary = json.loads(Path(setup.model, "vocabulary.json").read_bytes())

    def generate(requests: list[Request]) -> list[list[int]]:
        (n,) = {request.n for request in requests}
        lengths = [request.new_tokens for request in requests]

        def is_last(token: Any) -> bool:
            return bool(token.step + 1 >= lengths[token.batch_id])

        results = generator.generate_batch(
            [[vocabulary[token] for token in request.prompt] for request in requests],
            # Otherwise the prompt goes through the model token by token.
            include_prompt_in_result=False,
            max_length=max(lengths),
            # A call takes one length, but this ends a row early, so all can share a batch.
            callback=is_last if len(set(lengths)) > 1 else None,
            end_token=[],
            num_hypotheses=n,
            sampling_temperature=TEMPERATURE,
            sampling_topk=0,
            sampling_topp=TOP_P,
            return_scores=True,
        )
        return [[len(sample) for sample in result.sequences_ids] for result in results]

    yield generate
