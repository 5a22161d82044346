"""What TRL would sample with, as the engine's parameters."""

from collections.abc import Iterator
from typing import Any

from .._params import SamplingParams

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
    "include_stop_str_in_output",
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
}
# A bias must be finite. This one leaves a token no mass, and no penalty makes it overflow.
_SUPPRESSED = -1e9


def sampling_params(trainer: Any) -> SamplingParams:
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


def cautions(trainer: Any, params: SamplingParams) -> Iterator[str]:
    """Settings that are honoured, and likely do not train as the user expects."""
    if params.stop and trainer.args.mask_truncated_completions:
        yield (
            "TRL counts a sample that a stop string ended as truncated, so "
            "mask_truncated_completions leaves all such samples out of the loss"
        )
    if params.top_k > 1 or params.top_p < 1 or params.min_p > 0:
        yield (
            "with top_k, top_p or min_p, the loss differs from that of TRL's vLLM path: that can "
            "renormalize logprobs over the tokens that were kept; this uses the whole vocabulary"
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
