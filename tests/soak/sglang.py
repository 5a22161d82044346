"""A request of the token route in SGLang's words, and its results as that route's choices."""

import base64
import json
from typing import Any

import numpy as np
from chat_models import EOS

from soak import grammars
from soak.sample import EXPERTS_START, Sample

NAMES = {"seed": "sampling_seed", "max_tokens": "max_new_tokens", "min_tokens": "min_new_tokens"}


def can_say(body: dict[str, Any]) -> bool:
    params = body["sampling_params"]
    return "allowed_token_ids" not in params and "choice" not in params.get(grammars.KEY, ())


def request(body: dict[str, Any]) -> dict[str, Any]:
    params = {NAMES.get(name, name): value for name, value in body["sampling_params"].items()}
    structure = params.pop(grammars.KEY, {})
    params |= {"json_schema": json.dumps(structure["json"])} if "json" in structure else structure
    return {
        "input_ids": body["token_ids"],
        "return_logprob": True,
        "top_logprobs_num": params.pop("logprobs"),
        "routed_experts_start_len": params.pop(EXPERTS_START, 0),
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
    by_eos = finish.get("matched") == EOS
    experts = base64.b64decode(meta.get("routed_experts", ""))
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
        "routed_experts": np.frombuffer(experts, "<i4").tolist(),
    }
