"""What a client was given for one sample."""

import base64
import io
import threading
from dataclasses import dataclass, field
from typing import Any

import numpy as np

EXPERTS_START = "routed_experts_prompt_start"
# np.load parses its header with `ast`, which in Python 3.11 can fail on two threads at once.
_LOADING = threading.Lock()


def experts_of(choice: dict[str, Any]) -> list[int]:
    """Flattened. SGLang's come in that form, and the token route's as a .npy file."""
    experts = choice.get("routed_experts", [])
    if isinstance(experts, str):
        with _LOADING:
            return np.load(io.BytesIO(base64.b64decode(experts))).ravel().tolist()
    return experts


@dataclass
class Sample:
    prompt: list[int]
    # Those of its request, with its own seed.
    params: dict[str, Any]
    # What its request's `model` meant while it ran. None is the base.
    adapters: list[str | None] = field(default_factory=lambda: [None])
    ids: list[int] = field(default_factory=list)
    logprobs: list[Any] = field(default_factory=list)
    # These three come last, so a stream that was cut has none of them.
    ending: tuple[str, Any] | None = None
    spans: list[dict[str, Any]] = field(default_factory=list)
    experts: list[int] = field(default_factory=list)

    def extend(self, choice: dict[str, Any]) -> None:
        """Adds a whole choice or a chunk of one."""
        assert self.ending is None, f"a chunk after the last: {choice}"
        if choice["token_ids"]:
            self.ids += choice["token_ids"]
            self.logprobs += choice["logprobs"]["content"]
        if choice["finish_reason"]:
            assert choice["seed"] == self.params["seed"], choice
            self.ending = choice["finish_reason"], choice["stop_reason"]
            self.spans, self.experts = choice["weight_versions"], experts_of(choice)

    @property
    def aborted(self) -> bool:
        return self.ending is not None and self.ending[0] == "abort"

    @property
    def stopped(self) -> bool:
        return self.ending is not None and self.ending[0] == "stop"

    @property
    def counts_its_output(self) -> bool:
        """Whether a continuation from a prefix would be sampled differently."""
        return "presence_penalty" in self.params or "frequency_penalty" in self.params

    def routed_before(self, token: int) -> int:
        """How many positions' experts came with its tokens before that one."""
        return token and len(self.prompt) - self.params.get(EXPERTS_START, 0) + token - 1
