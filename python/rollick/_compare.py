"""Finds why a trainer's logprobs are not the sampled ones, by removing one difference at a time.

The trainer's side changes first: its temperature, truncation, experts and arithmetic. If a gap is
left, the engine's side does: the tokens are scored again on the model's weights, and then exactly.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from typing import Any

import torch

from . import _live_adapter
from ._engine import Engine
from ._gap import Cause, Experiment, Gap, SampleGap, listed
from ._live_model import GatheredBase, base_of, named_weights
from ._native import EngineError
from ._outputs import RequestOutput
from ._recompute import Pass, Routes, Sample, Trainer, count_flips
from ._rollouts import groups_with_origins
from ._staleness import weights_of
from ._tensors import import_tensors

# What changes `processed` logprobs besides the temperature and truncation, and its value when off.
_SHAPING: dict[str, Any] = {
    "repetition_penalty": 1,
    **dict.fromkeys(["presence_penalty", "frequency_penalty", "min_tokens"], 0),
    "logit_bias": {},
    "bad_words": [],
    **dict.fromkeys(["allowed_token_ids", "structured_outputs", "thinking_token_budget"]),
}
_USE_SCALED = 'Sample with logprobs_mode="scaled"'


def compare(
    engine: Engine,
    model: Any,
    outputs: Iterable[RequestOutput],
    temperature: float | None,
    tolerance: float,
) -> Gap:
    if temperature is not None and not 0 < temperature < math.inf:
        raise ValueError(f"temperature must be above 0, got {temperature}")
    if not 0 <= tolerance < math.inf:
        raise ValueError(f"tolerance must be at least 0, got {tolerance}")
    if engine.is_paused or engine.is_sleeping:
        raise EngineError("compare may score the samples again, so resume or wake the engine first")
    places = {
        (group, index): Sample(output.prompt_token_ids, one, one.origin)
        for group, output in enumerate(groups_with_origins(outputs))
        for index, one in enumerate(output.completions)
        if one.origin and one.token_ids
    }
    samples = list(places.values())
    if not samples:
        raise ValueError("the outputs have no sampled token to compare")
    if len({sample.origin.adapter is None for sample in samples}) > 1:
        raise ValueError("only some of the samples have an adapter; compare the two kinds apart")
    vocab_size = engine.info.vocab_size
    for (group, index), sample in places.items():
        where, completion = f"group {group}, sample {index}", sample.completion
        if len(completion.logprobs) != len(completion.token_ids):
            raise ValueError(f"{where} does not have one logprob for each token")
        experts = completion.routed_experts
        if experts and experts.start + experts.shape[0] != len(sample.ids) - 1:
            raise ValueError(f"{where} does not have routed experts for each token")
        if (id := max(sample.ids)) >= vocab_size:
            raise ValueError(f"{where} has token {id}, and the vocabulary has {vocab_size}")

    inquiry = _Inquiry(engine, Trainer(model, temperature), samples, tolerance)
    gaps = inquiry.gaps
    inquiry.run()
    by_sample = zip(places, gaps.split(inquiry.lengths), strict=True)
    return Gap(
        mean=_mean(gaps),
        max=gaps.abs().max().item(),
        samples=[SampleGap(*place, own.tolist()) for place, own in by_sample],
        experiments=inquiry.experiments,
        stale_tensors=inquiry.stale_tensors,
        tolerance=tolerance,
        notes=inquiry.notes,
    )


def _mean(gaps: Any) -> float:
    return float(gaps.abs().mean())


def _is_shaped(sample: Sample) -> bool:
    params = sample.params
    return params["logprobs_mode"].startswith("processed") and any(
        params.get(name) not in (None, off) for name, off in _SHAPING.items()
    )


class _Inquiry:
    """`gaps` has the trainer's logprob less the engine's, as the experiments so far leave it."""

    def __init__(
        self, engine: Engine, trainer: Trainer, samples: list[Sample], tolerance: float
    ) -> None:
        self._engine, self._trainer, self._samples = engine, trainer, samples
        self._tolerance, self._unmerged = tolerance, samples[0].origin.adapter is not None
        self._weights = weights_of(trainer.model, engine._native, unmerged=self._unmerged)
        self.stale_tensors = self._weights.stale
        self.experiments: list[Experiment] = []
        self.notes: list[str] = []
        self.lengths = [len(sample.completion.token_ids) for sample in samples]
        sampled = [value for sample in samples for value in sample.completion.logprobs]
        self._sampled = torch.tensor(sampled, dtype=torch.float64)
        self._as_it_is = trainer.run(samples)
        self.gaps = self._as_it_is.trainer - self._sampled
        if not self.gaps.isfinite().all():
            raise ValueError("the model's logits hold a NaN or an infinity")

    def run(self) -> None:
        if self._is_closed():
            return
        self._try_the_samples_own_distribution()
        if self._is_closed():
            return
        try:
            in_f32 = self._trainer.run(self._samples, f32=True)
        except RuntimeError as error:
            # As with a kernel that takes only 16 bits, or too little memory.
            self.notes.append(f"precision is untested, as the model fails in f32: {error}")
            in_f32 = self._as_it_is
        routed = self._try_the_same_experts(in_f32)
        rounding = self._record(
            "precision",
            "running the model in f32",
            routed.truncated - self._sampled,
            "That is the trainer's own rounding. Correct for it with importance weights, or "
            "train in a wider type.",
        )
        if not self._is_closed():
            self._try_scoring_again(routed, rounding)
        if not self._is_closed():
            self._try_an_exact_engine(routed, in_f32)

    def _try_the_samples_own_distribution(self) -> None:
        self._record(
            "logprobs mode",
            "taking the temperature of the samples' logprobs mode",
            self._as_it_is.in_mode - self._sampled,
            f"{_USE_SCALED}, and have the trainer divide its logits by the sampling temperature.",
        )
        if not torch.equal(self._as_it_is.truncated, self._as_it_is.in_mode):
            self._record(
                "truncation",
                "renormalizing over the tokens that were kept",
                self._as_it_is.truncated - self._sampled,
                f"{_USE_SCALED}, or have the trainer apply each token's sampling_mask.",
            )

    def _try_the_same_experts(self, in_f32: Pass) -> Pass:
        """Returns the pass in f32 on those experts."""
        trainer, samples = self._trainer, self._samples
        if not trainer.routers:
            if hasattr(trainer.model.config.get_text_config(), "num_experts_per_tok"):
                self.notes.append("flipped experts are untested: that needs transformers 5")
            return in_f32
        routes = list(map(self._routes_of, samples, in_f32.routes))
        if not any(sample.completion.routed_experts for sample in samples):
            self.notes.append(
                "the samples have no routed_experts, so the model's own choices in f32 stand in "
                "for the engine's; set enable_return_routed_experts to test the real ones"
            )
        flips, choices = count_flips(self._as_it_is.routes, routes)
        forced = trainer.run(samples, routes=routes) if flips else self._as_it_is
        self._record(
            "flipped experts",
            f"undoing the {flips} of {choices} choices of experts that differ",
            forced.truncated - self._sampled,
            "Give the trainer each sample's routed_experts.",
        )
        if in_f32 is self._as_it_is:
            return forced
        if count_flips(in_f32.routes, routes)[0]:
            return trainer.run(samples, f32=True, routes=routes)
        return in_f32

    def _routes_of(self, sample: Sample, own: Routes) -> Routes:
        """The engine's where they are known. Other weights flip experts too, but as an effect."""
        experts = sample.completion.routed_experts
        if experts is None or not experts.data or not self._weights.gave(sample):
            return own
        kind = torch.uint8 if experts.dtype == "uint8" else torch.int16
        ids = torch.frombuffer(bytearray(experts.data), dtype=kind).view(experts.shape)
        return {
            layer: torch.cat([rows[: experts.start], ids[:, layer].to(rows)])
            for layer, rows in own.items()
        }

    def _try_scoring_again(self, routed: Pass, rounding: float) -> None:
        """`rounding` is the effect of the trainer's own."""
        weights = self._weights
        shaped = [weights.gave(one) and _is_shaped(one) for one in self._samples]
        if any(shaped):
            self._record(
                "logprobs mode",
                "scoring the tokens without penalties, biases and masks",
                torch.where(self._by_token(shaped), routed.raw - self._scores, self.gaps),
                f"{_USE_SCALED}.",
            )
        others = [one for one in self._samples if not weights.gave(one)]
        if not others:
            return
        is_other = self._by_token([not weights.gave(one) for one in self._samples])
        gaps = torch.where(is_other, routed.raw - self._scores, self.gaps)
        change, reasons = "scoring the tokens on the model's weights", self._why_stale(others)
        # Rounding the weights moves logprobs about as far as rounding the activations does.
        if weights.wider and _mean(gaps - self.gaps) > 2 * rounding:
            self.stale_tensors = sorted(weights.stale + weights.wider)
        if self.stale_tensors:
            reasons.append(self._how_to_update())
        if reasons:
            self._record("stale weights", change, gaps, " ".join(reasons))
        else:
            names = listed(weights.rounded + weights.wider)
            self._record("precision", change, gaps, f"One side has a rounded copy of {names}.")
        if any(map(_is_shaped, others)):
            self.notes.append(
                "the effect of other weights includes that of the penalties, biases and masks in "
                "`processed` logprobs"
            )

    def _why_stale(self, others: list[Sample]) -> list[str]:
        reasons, known = [], self._weights.fingerprints | {self._engine.fingerprint}
        old = [
            one.completion.weight_versions
            for one in others
            if one.origin.fingerprint not in known or len(one.completion.weight_versions) > 1
        ]
        if old:
            labels = list(dict.fromkeys(repr(span.version) for spans in old for span in spans))
            reasons.append(
                f"{len(old)} of {len(self._samples)} samples have tokens from weights that the "
                "engine does not have now" + f" (versions {listed(labels)})" * bool(labels) + "."
            )
        if any(one.origin.adapter != self._weights.adapter for one in others):
            reasons.append("The samples' adapter is not the model's; call load_adapter first.")
        return reasons

    def _how_to_update(self) -> str:
        model, native = self._trainer.model, self._engine._native
        if not self._unmerged and _live_adapter.has_adapters(model):
            try:
                if not weights_of(base_of(model), native, unmerged=False).stale:
                    return "The samples are from the base, without the model's adapter."
            except ValueError:
                # A merged adapter has no base to be told from.
                pass
        whose = "base_of(model)" if self._unmerged else "model"
        return f"The engine has other values in some tensors; call update_weights({whose})."

    def _try_an_exact_engine(self, routed: Pass, in_f32: Pass) -> None:
        own = [one.origin.numerics == self._engine.info.numerics for one in self._samples]
        self.gaps = torch.where(self._by_token(own), routed.raw - self._scores, self.gaps)
        with self._trainer.in_f32():
            weights = named_weights(self._trainer.model)
        scores, fingerprint = self._score_on_a_copy(weights, "exact")
        cause: Cause = "precision"
        advice = (
            f"That is the rounding of the engine's numerics, {self._samples[0].origin.numerics}"
        )
        if fingerprint != self._engine._native.differences(import_tensors(weights), True)[1]:
            cause, advice = "stale weights", "The model's config is not the engine's; start anew"
        elif not self._unmerged and _live_adapter.has_adapters(self._trainer.model):
            advice += ", and of merging LoRA into the base; load_adapter serves it unmerged"
        change = "scoring the tokens on an exact copy of the model"
        self._record(cause, change, in_f32.raw - scores, f"{advice}.")

    @functools.cached_property
    def _scores(self) -> Any:
        """The raw logprobs that the engine would give if it had the model's weights."""
        engine, weights, model = self._engine, self._weights, self._trainer.model
        names: dict[str | None, str | None] = {None: None}
        names |= {digest: name for name, digest in engine.adapters.items()}
        name = names.get(weights.adapter, "")
        # TRL's engine gives its own adapter to a call that names none.
        serves = name != "" and engine._adapter_for(name) == name
        if serves and engine.fingerprint in weights.fingerprints:
            return self._score(engine, name)
        precision = "fast" if "fast" in engine.info.numerics else "exact"
        if not self._unmerged:
            return self._score_on_a_copy(named_weights(model), precision)[0]
        # Merged in f32, an adapter loses nothing.
        with self._trainer.in_f32():
            merged = named_weights(model)
        return self._score_on_a_copy(merged, precision)[0]

    def _score_on_a_copy(self, weights: dict[str, Any], precision: str) -> tuple[Any, str]:
        """The engine must keep its weights, and a GPU has no room for more. Gives a fingerprint."""
        model = GatheredBase(self._trainer.model, weights)
        settings = {"device": "cpu", "precision": precision, "speculation": "off"}
        with Engine.from_transformers(model, threads=torch.get_num_threads(), **settings) as copy:
            return self._score(copy, None), copy.fingerprint

    def _score(self, engine: Engine, adapter: str | None) -> Any:
        scores = engine.score([sample.ids for sample in self._samples], adapter=adapter)
        ends = zip(scores, self.lengths, strict=True)
        values = [value for score, length in ends for value in score.logprobs[-length:]]
        return torch.tensor(values, dtype=torch.float64)

    def _by_token(self, by_sample: list[bool]) -> Any:
        return torch.tensor(by_sample).repeat_interleave(torch.tensor(self.lengths))

    def _record(self, cause: Cause, change: str, gaps: Any, advice: str) -> float:
        effect = _mean(gaps - self.gaps)
        self.experiments.append(Experiment(cause, change, effect, _mean(gaps), advice))
        self.gaps = gaps
        return effect

    def _is_closed(self) -> bool:
        return _mean(self.gaps) <= self._tolerance
