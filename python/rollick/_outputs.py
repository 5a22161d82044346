"""What an engine returns: plain values that pickle and compare."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from ._origin import Origin


@dataclass(frozen=True)
class WeightSpan:
    """The weights labelled `version` made `token_ids[start:end]`."""

    version: str
    start: int
    end: int


@dataclass(frozen=True)
class RoutedExperts:
    """The experts that a sample's tokens passed through. `numpy.asarray` reads it with no copy.

    Row `i` is for token `start + i` of the prompt and the output together. The last token has none.
    """

    data: bytes = field(repr=False)
    """The ids in row-major order. A layer's best expert is first, and a dense layer has zeros."""
    shape: tuple[int, int, int]
    """Tokens, layers, and experts for each."""
    dtype: Literal["uint8", "uint16"]
    start: int
    """The request's `routed_experts_prompt_start`."""

    @property
    def __array_interface__(self) -> dict[str, Any]:
        order = "<" if sys.byteorder == "little" else ">"
        typestr = "|u1" if self.dtype == "uint8" else f"{order}u2"
        return {"version": 3, "data": self.data, "shape": self.shape, "typestr": typestr}

    def tolist(self) -> list[list[list[int]]]:
        if not self.data:
            # A memoryview cannot have an empty axis.
            return []
        view: Any = memoryview(self.data).cast("B" if self.dtype == "uint8" else "H", self.shape)
        return list(view.tolist())


@dataclass(frozen=True)
class Completion:
    """One sample. The token that stopped it is in `token_ids`, and not in `text`."""

    token_ids: list[int]
    logprobs: list[float]
    text: str | None
    """None if the engine has no tokenizer."""
    finish_reason: Literal["stop", "length", "abort"]
    stop_reason: int | str | None
    """The id or string that stopped the sample, unless it was the model's first EOS id."""
    seed: int
    """With this seed and `n=1`, the same request gives this sample again."""
    top_logprobs: list[dict[int, float]] | None
    """With `logprobs` above 0, the likeliest ids at each position, best first."""
    sampling_mask: list[list[int]] | None
    """With `return_sampling_mask`, the ids that each token was drawn among."""
    weight_versions: list[WeightSpan]
    routed_experts: RoutedExperts | None = None
    """With `enable_return_routed_experts`, unless the sample was aborted before its first token."""
    entropy: list[float] | None = None
    """With `return_entropy`, in nats, of each distribution that `logprobs` describe."""
    token_id_logprobs: list[list[float]] | None = None
    """Those of `logprob_token_ids` at each position. An id that could not be drawn has -inf."""
    forced: list[bool] | None = None
    """With `thinking_token_budget`, whether the budget forced each token."""
    origin: Origin | None = field(default=None, compare=False, repr=False, kw_only=True)
    """The parameters and weights that gave it. `==` skips it."""


@dataclass(frozen=True)
class RequestOutput:
    """The group of samples of one prompt."""

    index: int
    """The prompt's place in the call."""
    prompt_token_ids: list[int]
    completions: list[Completion]
    prompt_logprobs: list[float] | None
    """With `prompt_logprobs`, those of the prompt's tokens from `1 + prompt_logprob_start` on."""
    prompt_top_logprobs: list[dict[int, float]] | None
    cached_tokens: int = field(compare=False)
    """Prompt tokens found in the prefix cache. It depends on earlier work, so `==` skips it."""
    prompt_entropy: list[float] | None = None
    """With `return_entropy`, in step with `prompt_logprobs`."""
    prompt_token_id_logprobs: list[list[float]] | None = None
    """Those of `prompt_logprob_token_ids`, in their shape."""


@dataclass(frozen=True)
class Score:
    """Item `i` of each list of results is for the position of `token_ids[start + i]`."""

    token_ids: list[int]
    logprobs: list[float]
    top_logprobs: list[dict[int, float]] | None
    """With `top_k` above 0, the likeliest ids, best first."""
    start: int = 1
    entropy: list[float] | None = None
    """With `return_entropy`, in nats."""
    token_id_logprobs: list[list[float]] | None = None
    """Those of `logprob_token_ids`, in their shape. A padding id of -1 has -inf."""


@dataclass(frozen=True)
class EngineInfo:
    """What an engine runs, and within which limits."""

    model: str
    device: str
    numerics: str
    """Names the arithmetic. With the same fingerprint and numerics, replay is exact."""
    vocab_size: int
    max_model_len: int
    eos_token_ids: list[int]
    max_num_seqs: int
    kv_cache_tokens: int


@dataclass(frozen=True)
class Stats:
    """Three gauges as of the last step, then figures since the start."""

    running: int
    waiting: int
    kv_blocks_held: int
    kv_blocks_touched: int
    graph_steps: int
    eager_steps: int
    computed_tokens: int
    prompt_tokens: int
    generated_tokens: int
    preemptions: int
    prefix_cache_queries: int
    prefix_cache_hits: int
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    finished_samples: int = 0
    """Samples that stopped or were cut off. The figures down to `logprob_sum` are of these."""
    finished_tokens: int = 0
    cut_samples: int = 0
    duplicate_samples: int = 0
    """Those with the very tokens of an earlier sample of the same request."""
    median_length: int = 0
    p95_length: int = 0
    max_length: int = 0
    logprob_sum: float = 0.0
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0
    preemption_seconds: float = 0.0
    """Computing again what a sample lost when it was preempted, or to a pause or a sleep."""
    tail_seconds: float = 0.0
    """Decoding the last few samples of a batch. It is no part of `decode_seconds`."""

    @property
    def mean_length(self) -> float:
        return self.finished_tokens / max(self.finished_samples, 1)

    @property
    def cut_share(self) -> float:
        return self.cut_samples / max(self.finished_samples, 1)

    @property
    def duplicate_share(self) -> float:
        return self.duplicate_samples / max(self.finished_samples, 1)

    @property
    def mean_logprob(self) -> float:
        """Of a token."""
        return self.logprob_sum / max(self.finished_tokens, 1)


def completion(fields: dict[str, Any], labels: Mapping[str, str]) -> Completion:
    """From what the native module gives. `labels` renames weight versions."""
    spans = [WeightSpan(labels.get(name, name), *ends) for name, *ends in fields["weight_versions"]]
    experts = fields["routed_experts"] and RoutedExperts(**fields["routed_experts"])
    fields = fields | {"weight_versions": spans, "routed_experts": experts}
    fields["origin"] = Origin(**fields["origin"])
    return Completion(**fields)


def request_output(fields: dict[str, Any], labels: Mapping[str, str]) -> RequestOutput:
    fields = fields | {"completions": [completion(one, labels) for one in fields["completions"]]}
    return RequestOutput(**fields)
