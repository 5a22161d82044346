"""CTranslate2's generator."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ctranslate2

from ..workloads import TEMPERATURE, Request, Sample
from . import Generate, Setup


@contextlib.contextmanager
def start(setup: Setup, workload: list[Request]) -> Iterator[Generate]:
    # On a CPU, every other compute type is quantized.
    generator = ctranslate2.Generator(
        setup.model, compute_type="float32", intra_threads=setup.threads
    )
    vocabulary = json.loads(Path(setup.model, "vocabulary.json").read_bytes())

    def generate(requests: list[Request]) -> list[list[Sample]]:
        ((n, top_p, eos_ids),) = {(r.n, r.top_p, tuple(r.eos_ids)) for r in requests}
        lengths = [request.new_tokens for request in requests]
        logprobs: list[list[float]] = [[] for _ in requests]

        def is_last(token: Any) -> bool:
            # Only a callback sees each token's logprob, which is that of the raw logits.
            row: int = token.batch_id
            logprobs[row].append(token.log_prob)
            return len(logprobs[row]) >= lengths[row]

        results = generator.generate_batch(
            [[vocabulary[token] for token in request.prompt] for request in requests],
            # Otherwise the prompt goes through the model token by token.
            include_prompt_in_result=False,
            max_length=max(lengths),
            # A call takes one length, but this ends a row early, so all can share a batch.
            callback=is_last if n == 1 else None,
            end_token=list(eos_ids),
            return_end_token=True,
            num_hypotheses=n,
            sampling_temperature=TEMPERATURE,
            sampling_topk=0,
            sampling_topp=top_p,
            return_scores=True,
        )
        return [
            [Sample(tokens, own) for tokens in result.sequences_ids]
            for result, own in zip(results, logprobs, strict=True)
        ]

    yield generate
