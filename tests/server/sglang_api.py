"""SGLang's requests, and readings of its replies, that several tests share."""

import base64
import itertools

import numpy as np
from versions import PROMPT

SLIME = ["--trainer", "slime"]
SGLANG_QUERIES = [
    "/get_server_info",
    "/model_info",
    "/get_weight_version",
    "/v1/loads",
    "/get_load",
]
GROUP_ROUTES = [
    "/init_weights_update_group",
    "/update_weights_from_distributed",
    "/destroy_weights_update_group",
]
SGLANG_CONTROLS = [
    "/pause_generation",
    "/continue_generation",
    "/flush_cache",
    "/abort_request",
    "/release_memory_occupation",
    "/resume_memory_occupation",
    "/update_weights_from_disk",
    *GROUP_ROUTES,
]
MASKS = {"custom_params": {"return_top_p_token_ids": True}}
ENDLESS = {"max_new_tokens": None}


def body(input_ids=PROMPT, **params):
    params = {"sampling_seed": 3, "max_new_tokens": 8, "ignore_eos": True} | params
    return {"input_ids": input_ids, "sampling_params": params, "return_logprob": True}


def steady(result):
    """Without what differs between equal requests."""
    varying = {"id", "e2e_latency", "cached_tokens"}
    meta = {name: value for name, value in result["meta_info"].items() if name not in varying}
    return result | {"meta_info": meta}


def draw(server):
    """One seeded sample, whose logprobs do not depend on the server's flags."""
    return steady(server.ok("/generate", body(logprobs_mode="raw")))


def int32s(text):
    return np.frombuffer(base64.b64decode(text, validate=True), "<i4").tolist()


def masks_of(result):
    ids, offsets = (
        int32s(result["meta_info"][f"top_p_token_{part}"]) for part in ("ids", "offsets")
    )
    assert (offsets[0], offsets[-1]) == (0, len(ids))
    return [ids[start:end] for start, end in itertools.pairwise(offsets)]


def load_of(server):
    (load,) = server.ok("/v1/loads?include=core")["loads"]
    return load["num_running_reqs"], load["num_waiting_reqs"]
