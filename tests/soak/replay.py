"""Checks a sample against servers that loaded its weights and run nothing else."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from harness import GENERATE, Client

from soak.model import ADAPTERS, MOVING


class WrongSample(AssertionError):
    pass


@dataclass
class Sample:
    prompt: list[int]
    # Those of its request, with its own seed.
    params: dict[str, Any]
    adapter: str | None = None
    ids: list[int] = field(default_factory=list)
    logprobs: list[Any] = field(default_factory=list)
    # These two come last, so a stream that was cut has neither.
    ending: tuple[str, Any] | None = None
    spans: list[dict[str, Any]] = field(default_factory=list)

    def extend(self, choice: dict[str, Any]) -> None:
        """Adds a whole choice or a chunk of one."""
        assert self.ending is None, f"a chunk after the last: {choice}"
        if choice["token_ids"]:
            self.ids += choice["token_ids"]
            self.logprobs += choice["logprobs"]["content"]
        if choice["finish_reason"]:
            assert choice["seed"] == self.params["seed"], choice
            self.ending = choice["finish_reason"], choice["stop_reason"]
            self.spans = choice["weight_versions"]

    @property
    def aborted(self) -> bool:
        return self.ending is not None and self.ending[0] == "abort"

    @property
    def counts_its_output(self) -> bool:
        """Whether a continuation from a prefix would be sampled differently."""
        return "presence_penalty" in self.params or "frequency_penalty" in self.params


class Replayer:
    def __init__(self, servers: Mapping[str, Client]) -> None:
        self.servers = servers
        self._salts = itertools.count()

    def check(self, sample: Sample) -> None:
        if sample.adapter == MOVING:
            # All of it must be true to one of them.
            try:
                return self.check(replace(sample, adapter=ADAPTERS[0]))
            except WrongSample:
                return self.check(replace(sample, adapter=ADAPTERS[1]))
        start, length = 0, len(sample.ids)
        for span in sample.spans:
            if not span["start"] == start < span["end"] <= length:
                raise WrongSample(f"its spans do not tile its tokens: {sample}")
            start = self._agrees_until(span["version"], sample, start, span["end"])
            if start < span["end"]:
                raise WrongSample(f"token {start} differs on {span['version']}: {sample}")
        if sample.ending and (start < length or not (length or sample.aborted)):
            raise WrongSample(f"its spans do not tile its tokens: {sample}")
        # A cut stream names no versions, so any may have given each stretch.
        while start < length:
            ends = (self._agrees_until(name, sample, start, length) for name in self.servers)
            end = next((end for end in ends if end > start), None)
            if end is None:
                raise WrongSample(f"token {start} differs on every version: {sample}")
            start = end

    def _agrees_until(self, version: str, sample: Sample, start: int, end: int) -> int:
        """The first place from `start` where that version differs, or `end`."""
        server = self.servers[version]
        ours: list[Any]
        theirs: list[Any]
        if start and sample.counts_its_output:
            ours = [entry["logprob"] for entry in sample.logprobs]
            theirs = server.score(sample.prompt + sample.ids[:end], sample.adapter)
            theirs = theirs[len(sample.prompt) - 1 + start :]
        else:
            finished = end == len(sample.ids) and sample.ending is not None and not sample.aborted
            again = self._resume(server, sample, start, None if finished else end)
            # SGLang's entries have fewer keys.
            again.logprobs = [
                {key: own[key] for key in sample.logprobs[0]} for own in again.logprobs
            ]
            ours, theirs = (list(zip(s.ids, s.logprobs, strict=True)) for s in (sample, again))
            if finished and (again.ending, len(again.ids)) != (sample.ending, end - start):
                del theirs[end - start - 1 :]
        for our, their in zip(ours[start:end], theirs, strict=False):
            # Unlike ==, this tells 0.0 from -0.0.
            if repr(our) != repr(their):
                break
            start += 1
        return start

    def _resume(self, server: Client, sample: Sample, start: int, end: int | None) -> Sample:
        most = (end or sample.params["max_tokens"]) - start
        least = min(max(sample.params.get("min_tokens", 0) - start, 0), most)
        params = sample.params | {"n": 1, "max_tokens": most, "min_tokens": least}
        again = Sample(sample.prompt + sample.ids[:start], params)
        # A salt of its own keeps the prefix cache out of the reference.
        salt = str(next(self._salts))
        body = {"token_ids": again.prompt, "sampling_params": params, "cache_salt": salt}
        again.extend(server.ok(GENERATE, body | {"model": sample.adapter})["choices"][0])
        return again
