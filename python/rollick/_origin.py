"""What produced a sample."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ._params import SamplingParams


@dataclass(frozen=True, kw_only=True)
class Origin:
    """With the prompt and the seed, this is all that it takes to get a sample again."""

    model: str
    fingerprint: str | None
    """Of the weights that gave the first token. None if, during the call, their label was given
    to other weights too."""
    numerics: str
    adapter: str | None
    """Its digest."""
    params_json: str = field(repr=False)
    token_limit: int
    """`max_tokens`, cut to what the context left."""
    eos_token_ids: list[int]
    records_experts: bool
    metadata: Mapping[str, Any] = field(default_factory=dict)
    """In a sample that was read from a file, that of its line."""
    extra: Mapping[str, Any] = field(default_factory=dict)
    """Likewise, the keys that were added to its line, such as a reward."""

    @property
    def params(self) -> SamplingParams:
        """Those of the request."""
        fields = json.loads(self.params_json)
        # JSON's keys are strings.
        bias = {int(id): value for id, value in fields["logit_bias"].items()}
        return SamplingParams(**fields | {"logit_bias": bias})
