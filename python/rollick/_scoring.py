"""`score`, for whatever can `generate`."""

from __future__ import annotations

import operator
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any

from ._native import EngineError
from ._outputs import RequestOutput, Score
from ._params import SamplingParams
from ._prompts import Prompt, TokenIds, listed


class Scorer(ABC):
    @abstractmethod
    def generate(
        self,
        prompts: Iterable[Prompt],
        params: SamplingParams | Iterable[SamplingParams] | None = None,
        *,
        adapter: str | None = None,
    ) -> list[RequestOutput]: ...

    def score(
        self,
        token_id_lists: Iterable[TokenIds],
        top_k: int = 0,
        *,
        start: int | Iterable[int] = 1,
        temperature: float = 1.0,
        logprob_token_ids: Iterable[Sequence[Sequence[int]]] | None = None,
        return_entropy: bool = False,
        adapter: str | None = None,
    ) -> list[Score]:
        """The logprob of each token from `start` on, and the `top_k` likeliest there.

        `start` serves all sequences or has one item for each. What they share before it is computed
        once. For each sequence, `logprob_token_ids` has a row of ids for each scored token.
        """
        sequences = listed(token_id_lists)
        given: Any = start.tolist() if hasattr(start, "tolist") else start
        starts = list(given) if isinstance(given, Iterable) else [given] * len(sequences)
        chosen = [None] * len(sequences) if logprob_token_ids is None else list(logprob_token_ids)
        for name, items in [("start", starts), ("logprob_token_ids", chosen)]:
            if len(items) != len(sequences):
                raise ValueError(f"{name} has {len(items)} items for {len(sequences)} sequences")
        starts = [operator.index(own) for own in starts]
        if min(starts, default=1) < 1:
            raise ValueError("start must be at least 1, since nothing predicts the first token")
        params = [
            SamplingParams(
                max_tokens=0,
                prompt_logprobs=top_k,
                prompt_logprob_start=own - 1,
                prompt_logprob_temperature=temperature,
                prompt_logprob_token_ids=ids,
                return_entropy=return_entropy,
            )
            for own, ids in zip(starts, chosen, strict=True)
        ]
        return list(map(_score_of, self.generate(sequences, params, adapter=adapter), starts))


def _score_of(output: RequestOutput, start: int) -> Score:
    if output.completions[0].finish_reason == "abort":
        raise EngineError(f"prompt {output.index}: scoring was aborted")
    return Score(
        output.prompt_token_ids,
        output.prompt_logprobs or [],
        output.prompt_top_logprobs,
        start,
        output.prompt_entropy,
        output.prompt_token_id_logprobs,
    )
