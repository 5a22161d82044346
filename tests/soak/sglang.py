"""A request of the token route in SGLang's words, and its results as that route's choices."""

from typing import Any

from soak.model import CONFIG
from soak.replay import Sample

NAMES = {"seed": "sampling_seed", "max_tokens": "max_new_tokens", "min_tokens": "min_new_tokens"}


def can_say(body: dict[str, Any]) -> bool:
    return "allowed_token_ids" not in body["sampling_params"]


def request(body: dict[str, Any]) -> dict[str, Any]:
    params = {NAMES.get(name, name): value for name, value in body["sampling_params"].items()}
    return {
        "input_ids": body["token_ids"],
        "return_logprob": True,
        "top_logprobs_num": params.pop("logprobs"),
        "sampling_params": params,
        "lora_path": body["model"],
        "rid": body["request_id"],
        "priority": -body["priority"],
        "stream": body["stream"],
        "cache_salt": body["cache_salt"],
    }


def choices(reply: Any, samples: list[Sample]) -> list[dict[str, Any]]:
    """Only what is new to each sample, since a chunk repeats the ones before it."""
    results = reply if isinstance(reply, list) else [reply]
    return [_choice(each.get("index", at), each, samples) for at, each in enumerate(results)]


def _choice(index: int, result: dict[str, Any], samples: list[Sample]) -> dict[str, Any]:
    sample, meta = samples[index], result["meta_info"]
    known, finish = len(sample.ids), meta["finish_reason"] or {}
    assert result["output_ids"][:known] == sample.ids, f"a chunk changed its past: {result}"
    by_eos = finish.get("matched") == CONFIG["eos_token_id"] and "ignore_eos" not in sample.params
    return {
        "index": index,
        "token_ids": result["output_ids"][known:],
        "logprobs": {
            "content": [{"logprob": entry[0]} for entry in meta["output_token_logprobs"][known:]]
        },
        "finish_reason": finish.get("type"),
        "stop_reason": None if by_eos else finish.get("matched"),
        "seed": meta["sampling_seed"],
        "weight_versions": meta.get("weight_versions"),
    }
