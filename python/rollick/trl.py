"""Rollouts for TRL's `GRPOTrainer`: pass it `rollout_func=Rollout()`."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from transformers import TrainerCallback

from ._engine import Engine
from ._native import EngineError, derive_seed
from ._params import SamplingParams

__all__ = ["GAP_MAX", "GAP_MEAN", "Rollout"]

# The names that TRL gives the same quantities with vLLM, so that dashboards carry over.
GAP_MEAN = "sampling/sampling_logp_difference/mean"
GAP_MAX = "sampling/sampling_logp_difference/max"

_OTHER_BACK_ENDS = (
    "use_vllm",
    "vllm_structured_outputs_regex",
    "use_transformers_continuous_batching",
    "cache_implementation",
)
# Keys of `generation_kwargs`, as transformers spells them and as vLLM and Rollick do.
_RENAMED = {"max_new_tokens": "max_tokens", "min_new_tokens": "min_tokens", "stop_strings": "stop"}
_FIELDS = {
    *_RENAMED.values(),
    *("top_k", "top_p", "min_p", "logit_bias", "allowed_token_ids"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
}
# A bias must be finite. This one leaves a token no mass, and no penalty makes it overflow.
_SUPPRESSED = -1e9
# The engine starts before the optimizer's state exists, so what is free then will not stay free.
_SHARE_OF_GPU = 0.3


class Rollout:
    """A `rollout_func` that samples from the trainer's current weights.

    The engine starts at the first call, with `settings` as for `Engine`, and by default on the
    trainer's device. `sleep` frees its memory between rollouts; the default is to do so when it
    shares the trainer's GPU.
    """

    def __init__(self, *, sleep: bool | None = None, **settings: Any) -> None:
        for name in ("weights", "weight_version", "tokenizer"):
            if name in settings:
                raise ValueError(f"{name} comes from the trainer, and cannot be set")
        self._sleep = sleep
        self._settings = settings
        self._trainer: Any = None
        self._engine: Engine | None = None
        self._progress = _Progress()

    @property
    def engine(self) -> Engine:
        """The engine, with the weights of the last rollout unless it sleeps."""
        if self._engine is None:
            raise EngineError("the engine starts at the next rollout")
        return self._engine

    def close(self) -> None:
        """Frees the engine. A later rollout starts another."""
        if self._engine is not None:
            self._engine.close()
            self._engine = None

    def __call__(self, prompts: list[Any], trainer: Any) -> dict[str, Any]:
        params = _sampling_params(trainer)
        self._attach(trainer)
        # The tokenizer may differ from its tokenizer.json, so the engine gets TRL's own ids.
        prompt_ids, images, _ = trainer._tokenize_prompts(prompts)
        if images:
            raise ValueError("prompts with images are not supported")
        self._prepare_engine(needs_tokenizer=bool(params.stop))
        completion_ids, logprobs = self._sample(prompt_ids, params)
        # With tools, more turns may follow, and the engine rests after the last.
        if not trainer.tools:
            self._rest()
        return {"prompt_ids": prompt_ids, "completion_ids": completion_ids, "logprobs": logprobs}

    def _attach(self, trainer: Any) -> None:
        if trainer is self._trainer:
            return
        if self._trainer is not None:
            raise ValueError("this Rollout serves another trainer; make one for each")
        self._trainer = trainer
        trainer.add_callback(self._progress)
        _log_gaps(trainer)
        if trainer.tools:
            self._take_over_tool_turns(trainer)

    def _take_over_tool_turns(self, trainer: Any) -> None:
        """TRL would sample the turns after a tool call with transformers, which has no logprobs."""
        tool_loop = trainer._tool_call_loop

        def next_turn(prompt_ids: list[list[int]], *_: Any, **__: Any) -> tuple[Any, Any, None]:
            return *self._sample(prompt_ids, _sampling_params(trainer)), None

        def tool_loop_then_rest(*args: Any, **kwargs: Any) -> Any:
            result = tool_loop(*args, **kwargs)
            self._rest()
            return result

        trainer._generate_single_turn = next_turn
        trainer._tool_call_loop = tool_loop_then_rest

    def _prepare_engine(self, needs_tokenizer: bool) -> None:
        trainer = self._trainer
        unchanged = self._progress.take_unchanged()
        version = str(self._progress.step_of_weights(trainer.state))
        if self._engine is None or self._engine.is_sleeping:
            # Torch keeps what the backward pass freed, where the engine cannot allocate it.
            torch.cuda.empty_cache()
        if self._engine is None:
            settings = self._settings | {"device": self._device(), "weight_version": version}
            if self._shares_gpu() and "kv_cache_tokens" not in settings:
                settings.setdefault("gpu_memory_utilization", _SHARE_OF_GPU)
            tokenizer = trainer.processing_class if needs_tokenizer else None
            self._engine = Engine.from_transformers(trainer.model, tokenizer, **settings)
            return
        if self._engine.is_sleeping:
            self._engine.wake_up()
        if not unchanged:
            self._engine.update_weights(trainer.model, version=version)

    def _device(self) -> str:
        own = self._trainer.accelerator.device
        return str(self._settings.get("device", own if own.type == "cuda" else "cpu"))

    def _shares_gpu(self) -> bool:
        own = self._trainer.accelerator.device
        kind, _, index = self._device().partition(":")
        on_gpus = own.type == "cuda" and kind in ("auto", "cuda")
        return on_gpus and int(index or 0) == int(own.index or 0)

    def _rest(self) -> None:
        if self._shares_gpu() if self._sleep is None else self._sleep:
            # The next batch of an evaluation needs the same weights again.
            self.engine.sleep(level=2 if self._trainer.model.training else 1)

    def _sample(
        self, prompt_ids: Sequence[list[int]], params: SamplingParams
    ) -> tuple[list[list[int]], list[list[float]]]:
        """One completion and its logprobs for each row."""
        trainer = self._trainer
        step, training = trainer.state.global_step, trainer.model.training
        call = self._progress.count_call(step, training)
        place = (step, int(training), call, trainer.accelerator.process_index)
        seed = functools.reduce(derive_seed, place, trainer.args.seed)
        # TRL repeats each prompt. As one request, the copies share a prefill.
        groups = [(ids, len(list(copies))) for ids, copies in itertools.groupby(prompt_ids)]
        outputs = self.engine.generate(
            [ids for ids, _ in groups],
            [replace(params, n=n, seed=derive_seed(seed, i)) for i, (_, n) in enumerate(groups)],
        )
        samples = [sample for output in outputs for sample in output.completions]
        if any(sample.finish_reason == "abort" for sample in samples):
            raise EngineError("the rollout was aborted")
        return [sample.token_ids for sample in samples], [sample.logprobs for sample in samples]


class _Progress(TrainerCallback):  # type: ignore[misc]
    """Follows the trainer, to tell which weights it holds and to number the rollouts."""

    def __init__(self) -> None:
        self._best_step: int | None = None
        self._start_over()

    def _start_over(self) -> None:
        self._within_evaluation = False
        self._phase: tuple[int, bool] | None = None
        self._calls = itertools.count()

    def take_unchanged(self) -> bool:
        """Whether the weights are those of the last rollout.

        Checkpoints, callbacks and the script all change weights without a step, so that is certain
        only between the batches of one evaluation.
        """
        unchanged, self._within_evaluation = self._within_evaluation, False
        return unchanged

    def step_of_weights(self, state: Any) -> int:
        return int(state.global_step if self._best_step is None else self._best_step)

    def count_call(self, step: int, training: bool) -> int:
        """Counts within a step and mode, so that resuming or evaluating shifts no seed."""
        if self._phase != (step, training):
            self._phase, self._calls = (step, training), itertools.count()
        return next(self._calls)

    def on_prediction_step(self, *_: Any, **__: Any) -> None:
        self._within_evaluation = True

    def on_evaluate(self, *_: Any, **__: Any) -> None:
        self._start_over()

    on_predict = on_evaluate

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._best_step = None
        self._start_over()

    def on_train_end(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        if args.load_best_model_at_end and state.best_model_checkpoint is not None:
            self._best_step = state.best_global_step


def _sampling_params(trainer: Any) -> SamplingParams:
    """The trainer's settings, with its `generation_kwargs` over them."""
    for name in _OTHER_BACK_ENDS:
        if getattr(trainer.args, name):
            raise ValueError(f"{name} is a setting of another back end; leave it unset")
    if trainer.temperature <= 0:
        raise ValueError("temperature must be above 0, since TRL divides its logits by it")
    fields = {
        "max_tokens": trainer.max_completion_length,
        "top_k": trainer.top_k,
        "top_p": trainer.top_p,
        "min_p": trainer.min_p,
        "repetition_penalty": trainer.repetition_penalty,
    }
    extra = dict(trainer.args.generation_kwargs or {})
    greedy = not extra.pop("do_sample", True)
    suppressed = dict.fromkeys(extra.pop("suppress_tokens", None) or (), _SUPPRESSED)
    for key, value in extra.items():
        if _RENAMED.get(key) in extra:
            raise ValueError(f"generation_kwargs has both {key} and {_RENAMED[key]}")
        if (name := _RENAMED.get(key, key)) in _FIELDS:
            fields[name] = value
        else:
            _check_already_true(trainer, key, value)
    # Keys are strings when the config came from JSON.
    bias = {int(id): value for id, value in (fields.get("logit_bias") or {}).items()}
    fields["logit_bias"] = bias | suppressed
    if greedy:
        # Not a temperature of 0, which would leave the logprobs unscaled.
        fields["top_k"] = 1
    return SamplingParams(
        **{name: value for name, value in fields.items() if value is not None},
        temperature=trainer.temperature,
        logprobs_mode="scaled",
        # TRL's list decides what counts as truncated, so it alone decides what stops a sample.
        ignore_eos=True,
        stop_token_ids=trainer.eos_token_ids,
    )


def _check_already_true(trainer: Any, key: str, value: Any) -> None:
    """Refuses an item of `generation_kwargs`, unless it only repeats what the trainer does."""
    if key == "temperature":
        if value == trainer.temperature:
            return
        advice = "TRL's logprobs follow GRPOConfig.temperature, so set that"
    elif key in ("eos_token_id", "stop_token_ids"):
        if set([value] if isinstance(value, int) else value or ()) <= set(trainer.eos_token_ids):
            return
        advice = "TRL would count such an end as truncated, so add the id to the model's "
        advice += "generation_config.eos_token_id before making the trainer"
    else:
        advice = "Rollick has no such setting for TRL"
    raise ValueError(f"generation_kwargs[{key!r}] cannot be honoured: {advice}")


def _log_gaps(trainer: Any) -> None:
    """Makes each loss compare the rollout's logprobs with those that it computes anyway."""
    compute_loss = trainer.compute_loss
    get_logprobs: Callable[..., Any] = trainer._get_per_token_logps_and_entropies
    latest: Any = None

    @functools.wraps(get_logprobs)
    def get_and_keep(*args: Any, **kwargs: Any) -> Any:
        nonlocal latest
        result = get_logprobs(*args, **kwargs)
        latest = result[0].detach()
        return result

    @functools.wraps(compute_loss)
    def compute_and_log(model: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        loss = compute_loss(model, inputs, *args, **kwargs)
        # When a batch outlives its weights, TRL keeps the logprobs that they gave.
        _log_gap(trainer, inputs, inputs.get("old_per_token_logps", latest))
        return loss

    trainer._get_per_token_logps_and_entropies = get_and_keep
    trainer.compute_loss = compute_and_log


def _log_gap(trainer: Any, inputs: dict[str, Any], logprobs: Any) -> None:
    sampled = (inputs["completion_mask"] * inputs.get("tool_mask", 1)).bool()
    gaps = (logprobs.float() - inputs["sampling_per_token_logps"]).abs().masked_fill(~sampled, 0)
    own = torch.stack([gaps.sum(), sampled.sum().float(), gaps.max()])
    totals, counts, largest = trainer.accelerator.gather(own).view(-1, 3).T.tolist()
    if sum(counts):
        metrics = trainer._metrics["train" if trainer.model.training else "eval"]
        metrics[GAP_MEAN].append(sum(totals) / sum(counts))
        # TRL logs the mean of each list, which would hide the worst batch.
        metrics[GAP_MAX] = [max(metrics[GAP_MAX] + largest)]
