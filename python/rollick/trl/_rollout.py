"""Samples from the trainer's current weights."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from transformers import TrainerCallback

from .._engine import Engine
from .._log import logger
from .._native import EngineError, derive_seed
from .._params import SamplingParams
from .._placement import placed, shares_gpu
from ._gap import log_gaps
from ._policy import Policy
from ._sampling import cautions, sampling_params


class Rollout:
    """A `rollout_func` that samples from the trainer's current weights.

    The engine starts at the first call, with `settings` as for `Engine`, and by default on the
    trainer's device. `sleep` frees its memory between rollouts; the default is to do so when it
    shares the trainer's GPU. LoRA is served unmerged where it can be, unless `enable_lora=False`.
    """

    def __init__(self, *, sleep: bool | None = None, **settings: Any) -> None:
        for name in ("weights", "weight_version", "tokenizer"):
            if name in settings:
                raise ValueError(f"{name} comes from the trainer, and cannot be set")
        if settings.get("enable_return_routed_experts"):
            raise ValueError("enable_return_routed_experts cannot be set: TRL would not use them")
        self._sleep = sleep
        self._settings = settings
        self._trainer: Any = None
        self._policy: Policy | None = None
        self._said: set[str] = set()
        self._progress = _Progress()

    @property
    def engine(self) -> Engine:
        """The engine, with the weights and the adapter of the last rollout unless it sleeps."""
        if self._policy is None:
            raise EngineError("the engine starts at the next rollout")
        return self._policy.engine

    def close(self) -> None:
        """Frees the engine. A later rollout starts another."""
        if self._policy is not None:
            self._policy.engine.close()
            self._policy = None

    def __call__(self, prompts: list[Any], trainer: Any) -> dict[str, Any]:
        params = sampling_params(trainer)
        self._attach(trainer)
        for caution in cautions(trainer, params):
            self._warn_once(caution)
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
        log_gaps(trainer)
        if trainer.tools:
            self._take_over_tool_turns(trainer)

    def _take_over_tool_turns(self, trainer: Any) -> None:
        """TRL would sample the turns after a tool call with transformers, which has no logprobs."""
        tool_loop = trainer._tool_call_loop

        def next_turn(prompt_ids: list[list[int]], *_: Any, **__: Any) -> tuple[Any, Any, None]:
            return *self._sample(prompt_ids, sampling_params(trainer)), None

        def tool_loop_then_rest(*args: Any, **kwargs: Any) -> Any:
            result = tool_loop(*args, **kwargs)
            self._rest()
            return result

        trainer._generate_single_turn = next_turn
        trainer._tool_call_loop = tool_loop_then_rest

    def _prepare_engine(self, needs_tokenizer: bool) -> None:
        trainer = self._trainer
        unchanged = self._progress.take_unchanged() and not self._any_rank_is_closed()
        version = str(self._progress.step_of_weights(trainer.state))
        if self._policy is None or self.engine.is_sleeping:
            # Torch keeps what the backward pass freed, where the engine cannot allocate it.
            torch.cuda.empty_cache()
        if self._policy is None:
            settings = placed(self._settings, trainer.accelerator.device)
            tokenizer = trainer.processing_class if needs_tokenizer else None
            self._policy = Policy(trainer.model, tokenizer, settings, version, self._say_why)
            return
        if self.engine.is_sleeping:
            self.engine.wake_up()
        if not unchanged:
            self._policy.push(trainer.model, version)

    def _any_rank_is_closed(self) -> bool:
        """Its new engine needs the shards of all the others."""
        accelerator = self._trainer.accelerator
        closed = torch.tensor([int(self._policy is None)], device=accelerator.device)
        return bool(accelerator.gather(closed).any())

    def _say_why(self, reason: str) -> None:
        self._warn_once(f"LoRA is merged into the weights, which can lose small steps: {reason}")

    def _warn_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            logger.warning("%s", message)

    def _rest(self) -> None:
        own = self._trainer.accelerator.device
        if shares_gpu(self._settings, own) if self._sleep is None else self._sleep:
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
