"""Checks a sample against servers that loaded its weights and run nothing else."""

import itertools
from collections.abc import Mapping
from typing import Any

from harness import GENERATE, Client

from soak import grammars
from soak.sample import EXPERTS_START, Sample


class WrongSample(AssertionError):
    pass


class Replayer:
    def __init__(self, servers: Mapping[str, Client], experts_per_token: int) -> None:
        self.servers, self.experts_per_token = servers, experts_per_token
        self._salts = itertools.count()

    def check(self, sample: Sample) -> None:
        structure = sample.params.get(grammars.KEY)
        if structure and sample.stopped and not grammars.matches(structure, sample.ids):
            raise WrongSample(f"it does not match its grammar: {sample}")
        experts = sample.routed_before(len(sample.ids)) * self.experts_per_token
        if sample.ending and len(sample.experts) != experts:
            raise WrongSample(f"it should have {experts} routed experts: {sample}")
        faults = []
        for adapter in sample.adapters:
            # All of it must be true to one of them.
            if not (fault := self._fault(sample, adapter)):
                return
            faults.append(f"with {adapter or 'no adapter'}, {fault}")
        raise WrongSample(f"{'; '.join(faults) or 'its adapter was not loaded'}: {sample}")

    def _fault(self, sample: Sample, adapter: str | None) -> str | None:
        start, length = 0, len(sample.ids)
        for span in sample.spans:
            if not span["start"] == start < span["end"] <= length:
                return "its spans do not tile its tokens"
            start = self._agrees_until(span["version"], adapter, sample, start, span["end"])
            if start < span["end"]:
                return f"token {start} differs on {span['version']}"
        if sample.ending and (start < length or not (length or sample.aborted)):
            return "its spans do not tile its tokens"
        # A cut stream names no versions, so any may have given each stretch.
        while start < length:
            ends = (self._agrees_until(v, adapter, sample, start, length) for v in self.servers)
            end = next((end for end in ends if end > start), None)
            if end is None:
                return f"token {start} differs on every version"
            start = end
        return None

    def _agrees_until(
        self, version: str, adapter: str | None, sample: Sample, start: int, end: int
    ) -> int:
        """The first place from `start` where that version differs, or `end`."""
        server = self.servers[version]
        ours: list[Any]
        theirs: list[Any]
        if start and sample.counts_its_output:
            ours = [entry["logprob"] for entry in sample.logprobs]
            theirs = server.score(sample.prompt + sample.ids[:end], adapter)
            theirs = theirs[len(sample.prompt) - 1 + start :]
            experts = self._route(server, adapter, sample, start, end) if sample.experts else []
        else:
            finished = end == len(sample.ids) and sample.ending is not None and not sample.aborted
            again = self._resume(server, adapter, sample, start, None if finished else end)
            # SGLang's entries have fewer keys.
            again.logprobs = [
                {key: own[key] for key in sample.logprobs[0]} for own in again.logprobs
            ]
            ours, theirs = (list(zip(s.ids, s.logprobs, strict=True)) for s in (sample, again))
            if finished and (again.ending, len(again.ids)) != (sample.ending, end - start):
                del theirs[end - start - 1 :]
            experts = again.experts
        # The replay's experts begin with those that came with token `start`.
        experts = sample.experts[: self._experts_of(sample, start).start] + experts
        for our, their in zip(ours[start:end], theirs, strict=False):
            own = self._experts_of(sample, start)
            # Unlike ==, repr tells 0.0 from -0.0.
            if repr(our) != repr(their) or (sample.experts and sample.experts[own] != experts[own]):
                break
            start += 1
        return start

    def _experts_of(self, sample: Sample, token: int) -> slice:
        first, end = (sample.routed_before(each) for each in (token, token + 1))
        return slice(first * self.experts_per_token, end * self.experts_per_token)

    def _resume(
        self, server: Client, adapter: str | None, sample: Sample, start: int, end: int | None
    ) -> Sample:
        most = (end or sample.params["max_tokens"]) - start
        least = min(max(sample.params.get("min_tokens", 0) - start, 0), most)
        params = sample.params | {"n": 1, "max_tokens": most, "min_tokens": least}
        if start and grammars.KEY in params:
            params[grammars.KEY] = params[grammars.KEY] | {"begun_tokens": start}
        if start:
            params[EXPERTS_START] = len(sample.prompt) + start - 1
        return self._sample(server, adapter, sample.prompt + sample.ids[:start], params)

    def _route(
        self, server: Client, adapter: str | None, sample: Sample, start: int, end: int
    ) -> list[int]:
        """The experts that come with the tokens from `start` to `end`, from one prefill."""
        params = {"seed": 0, "max_tokens": 1, "logprobs": 0}
        params[EXPERTS_START] = len(sample.prompt) + start - 1
        return self._sample(server, adapter, sample.prompt + sample.ids[: end - 1], params).experts

    def _sample(
        self, server: Client, adapter: str | None, prompt: list[int], params: dict[str, Any]
    ) -> Sample:
        # A salt of its own keeps the prefix cache out of the reference.
        body = {"model": adapter, "token_ids": prompt, "cache_salt": str(next(self._salts))}
        sample = Sample(prompt, params)
        sample.extend(server.ok(GENERATE, body | {"sampling_params": params})["choices"][0])
        return sample
