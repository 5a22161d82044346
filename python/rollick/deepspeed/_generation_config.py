"""Sorts the settings of a model's `generation_config` by what they do to a rollout."""

from typing import Any

# The call overrides these, every path reads them, or they cannot change a token. The beam options
# need `num_beams`, which is not here.
_HARMLESS = {
    *("max_length", "max_new_tokens", "do_sample", "temperature", "top_k", "top_p"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id"),
    *("repetition_penalty", "renormalize_logits", "transformers_version"),
    *("early_stopping", "length_penalty", "num_beam_groups", "diversity_penalty", "low_memory"),
    *("use_cache", "cache_implementation", "cache_config", "max_cache_len", "prefill_chunk_size"),
    *("compile_config", "disable_compile", "continuous_batching_config", "return_legacy_cache"),
    *("output_attentions", "output_hidden_states", "output_scores", "output_logits"),
    *("num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold"),
    *("assistant_lookbehind", "target_lookbehind", "assistant_early_exit", "is_assistant"),
    *("prompt_lookup_num_tokens", "max_matching_ngram_size"),
}
# These are off at 1. The rest are off when None, zero or empty.
_FACTORS = {
    "encoder_repetition_penalty",
    "guidance_scale",
    "num_beams",
    "num_return_sequences",
    "typical_p",
}
_FOR_SAMPLING = {"min_p", "top_h", "typical_p", "epsilon_cutoff", "eta_cutoff"}
_TOKEN_IDS = {"forced_bos_token_id", "forced_eos_token_id"}

# Low enough to bar a token, and far from overflow under a penalty or a temperature.
_BARRED = -1e9


def extra_settings(config: Any, *, greedy: bool) -> dict[str, Any]:
    """What would change the result of transformers' `generate`. A new setting counts as such."""

    def is_on(name: str, value: Any) -> bool:
        if value is None or name in _HARMLESS or (greedy and name in _FOR_SAMPLING):
            return False
        return bool(value != 1 if name in _FACTORS else name in _TOKEN_IDS or value)

    # A blank config has the names that transformers reads, without a checkpoint's own notes.
    names = [name for name in vars(type(config)()) if not name.startswith("_")] if config else []
    return {name: getattr(config, name) for name in names if is_on(name, getattr(config, name))}


def as_params(settings: dict[str, Any], padded_length: int, max_tokens: int) -> dict[str, Any]:
    """Fields of `SamplingParams` that do what `extra_settings` do."""
    rest = dict(settings)
    # As in transformers, `min_length` counts the padding, and `min_new_tokens` replaces it.
    least = rest.pop("min_new_tokens", rest.pop("min_length", 0) - padded_length)
    fields = {
        "min_tokens": min(max(least, 0), max_tokens),
        "min_p": rest.pop("min_p", 0.0),
        "logit_bias": dict.fromkeys(rest.pop("suppress_tokens", ()), _BARRED),
    }
    if rest:
        raise ValueError(f"generation_config sets {', '.join(rest)}, which Rollick cannot apply")
    return fields
