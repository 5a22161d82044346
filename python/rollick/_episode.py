"""A conversation of many turns, kept as the token ids that were really run."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ._engine import Engine
from ._outputs import Completion, WeightSpan
from ._prompts import chat_as_json, messages_as_json

if TYPE_CHECKING:
    from .ray import EnginePool


class Episode:
    """Starts with the prompt of `messages`, and grows by samples and by other parties' turns.

    Rendering a conversation again changes its ids: the tokenizer may cut sampled text differently,
    and a template may drop earlier thinking. Here nothing that was sampled is ever encoded again.
    """

    token_ids: list[int]
    """The whole episode so far, which is the next prompt."""
    loss_mask: list[int]
    """For each token, 1 if it was sampled, and otherwise 0."""
    logprobs: list[float]
    """For each token, its logprob if it was sampled, and otherwise 0."""
    weight_versions: list[WeightSpan]
    """The weights that sampled each run of `token_ids`."""

    def __init__(
        self,
        engine: Engine | EnginePool,
        messages: Sequence[Mapping[str, Any]],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        self._engine = engine
        self._opening = chat_as_json(messages, tools, chat_template_kwargs)
        self.token_ids, self.loss_mask, self.logprobs, self.weight_versions = [], [], [], []
        [prompt] = engine.encode([messages], tools=tools, chat_template_kwargs=chat_template_kwargs)
        self._add_given(prompt)

    def add_sample(self, sample: Completion) -> None:
        """Adds what the engine sampled from `token_ids`. After an abort, the next goes on."""
        offset = len(self.token_ids)
        self.token_ids += sample.token_ids
        self.logprobs += sample.logprobs
        forced = sample.forced or [False] * len(sample.token_ids)
        self.loss_mask += [int(not own) for own in forced]
        for span in sample.weight_versions:
            moved = WeightSpan(span.version, offset + span.start, offset + span.end)
            self.weight_versions.append(moved)

    def add_messages(self, messages: Sequence[Mapping[str, Any]]) -> None:
        """Adds a tool's or a user's turn, and the start of the assistant's next.

        If the last sample did not end with EOS, the template's end of a message comes first.
        """
        if len(self.token_ids) == self._turn_start:
            raise ValueError("a sample must come first; give all of a turn's messages in one call")
        engine, turn = self._engine, messages_as_json(messages)
        encode = engine._native.encode_turn if isinstance(engine, Engine) else engine._encode_turn
        self._add_given(encode(self._opening, turn, self.token_ids[-1]))

    def copy(self) -> Episode:
        """An episode that goes its own way from here, as each sample of a group does."""
        twin = copy.copy(self)
        twin.token_ids, twin.loss_mask = list(self.token_ids), list(self.loss_mask)
        twin.logprobs, twin.weight_versions = list(self.logprobs), list(self.weight_versions)
        return twin

    def _add_given(self, token_ids: list[int]) -> None:
        self.token_ids += token_ids
        self.logprobs += [0.0] * len(token_ids)
        self.loss_mask += [0] * len(token_ids)
        self._turn_start = len(self.token_ids)
