"""Calls to every released route."""

import functools
import json

from harness import GENERATE, events, serve

from released import MODELS

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
FLAGS = ["--served-model-name", "tiny", "--threads", "1"]
KEY = {"Authorization": "Bearer key"}
MESSAGES = [{"role": "user", "content": "Hi"}]
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
SHORT = {"seed": 1, "max_tokens": 3}
TOKENS = {"token_ids": [5, 6, 7], "sampling_params": SHORT}
USAGE = {"stream": True, "stream_options": {"include_usage": True, "continuous_usage_stats": True}}
COMMON = {"model": "tiny", "priority": 1, "cache_salt": "s", "return_token_ids": True}
SAMPLING = {
    "n": 2,
    "seed": 7,
    "max_tokens": 6,
    "min_tokens": 1,
    "temperature": 2.5,
    "top_k": 6,
    "top_p": 0.95,
    "min_p": 0.01,
    "repetition_penalty": 1.2,
    "presence_penalty": 0.1,
    "frequency_penalty": 0.2,
    "stop": ["ba"],
    "stop_token_ids": [99],
    "ignore_eos": True,
    "logit_bias": {"257": 1.5},
    "allowed_token_ids": [97, 98, 99, 100, 257, 261, 262],
    "logprobs_mode": "processed",
    "skip_special_tokens": False,
    "include_stop_str_in_output": True,
}
# These differ from run to run, or may be reworded, so only their types are kept.
VARYING = {
    "created",
    "root",
    "remote_port",
    "remote_engine_id",
    "remote_request_id",
    "remote_block_ids",
}


def settled(reply):
    if isinstance(reply, list):
        return [settled(item) for item in reply]
    if not isinstance(reply, dict):
        return reply
    varying = VARYING | ({"message"} if "param" in reply else set())
    varying |= {"id"} if "function" in reply else set()
    if "arguments" in reply:
        return reply | {"arguments": json.loads(reply["arguments"])}
    return {k: type(v).__name__ if k in varying else settled(v) for k, v in reply.items()}


def joined(first, second, key=None):
    """Two chunks of a stream with one choice, as one. Timing decides where chunks end."""
    if first is None or second is None:
        return second if first is None else first
    if isinstance(first, dict):
        return first | {name: joined(first.get(name), second[name], name) for name in second}
    if key == "choices" and second:
        return [joined(*first, *second)]
    return first + second if isinstance(first, list) or key in ("text", "content") else second


def call(server, path, body=None, headers=KEY):
    """The status, the reply or its joined stream, and the fields that were ignored."""
    with server.send(path, body, headers | {"X-Request-Id": "r"}) as connection:
        reply = connection.getresponse()
        if isinstance(body, dict) and body.get("stream"):
            content = functools.reduce(joined, events(reply))
        else:
            content = json.loads(reply.read() or "null")
        return [reply.status, settled(content), reply.headers["rollick-ignored-fields"]]


def sampling(server):
    details = {"logprobs": 2, "prompt_logprobs": 1}
    every = (
        TOKENS | COMMON | {"sampling_params": SAMPLING | details | {"return_sampling_mask": True}}
    )
    text = {"prompt": "café", **SHORT}
    chat = {"messages": MESSAGES, **SHORT}
    for name, path, body in [
        ("tokens", GENERATE, TOKENS),
        ("tokens with every field", GENERATE, every),
        ("tokens streamed", GENERATE, TOKENS | USAGE),
        ("completion with its default length", COMPLETIONS, {"prompt": "a", "seed": 1}),
        ("completion with every field", COMPLETIONS, text | COMMON | SAMPLING | details),
        ("completions of a list", COMPLETIONS, SHORT | {"prompt": [[5], [6, 7]], "n": 2}),
        (
            "completion with an echo",
            COMPLETIONS,
            text
            | {"echo": True, "logprobs": 1}
            | {"add_special_tokens": False, "return_tokens_as_token_ids": True},
        ),
        ("completion streamed", COMPLETIONS, text | USAGE | {"logprobs": 1}),
        ("nulls and hints", COMPLETIONS, text | {"top_k": -1, "top_p": None, "user": "u"}),
        ("an ignored field", COMPLETIONS, text | {"no_stop_trim": True}),
        ("chat", CHAT, chat),
        (
            "chat with every field",
            CHAT,
            chat
            | COMMON
            | SAMPLING
            | {"logprobs": True, "top_logprobs": 2, "max_completion_tokens": 4}
            | {"chat_template_kwargs": {"terse": True}, "tools": TOOLS, "tool_choice": "none"},
        ),
        (
            "chat, unopened",
            CHAT,
            chat | {"add_generation_prompt": False, "add_special_tokens": True},
        ),
        ("chat streamed", CHAT, chat | USAGE | {"logprobs": True}),
        ("abort", "/inference/v1/abort_requests", {"request_ids": ["unknown"]}),
        ("tokenize", "/tokenize", {"prompt": "café", "return_token_strs": True}),
        ("tokenize a chat", "/tokenize", {"messages": MESSAGES, "tools": TOOLS}),
        ("detokenize", "/detokenize", {"model": "tiny", "tokens": [256, 263, 169, 261]}),
        ("a bad value", COMPLETIONS, text | {"top_p": 2}),
        ("another model", COMPLETIONS, text | {"model": "other"}),
        ("no route", "/nothing", None),
    ]:
        yield name, call(server, path, body)
    yield "request_id", server.ok(COMPLETIONS, text | {"request_id": "mine"})["id"]


def status(server):
    for path in "/health", "/load", "/v1/models":
        yield path, call(server, path)
    yield "/version", dict.fromkeys(server.ok("/version"))
    paths = server.ok("/openapi.json")["paths"]
    yield "/openapi.json", {path: dict.fromkeys(methods) for path, methods in paths.items()}
    metrics = server.metrics()
    yield "/metrics", dict.fromkeys(name for name in metrics if "cache_config_info" not in name)
    yield (
        "tokens counted",
        [metrics[f"vllm:{kind}_tokens_total"] for kind in ("prompt", "generation")],
    )


def control(server):
    update = {"weight_dir": str(MODELS / "llama"), "weight_version": "second", "partial": False}
    steps = [
        ("/weight_info", None),
        ("/pause", b""),
        ("/is_paused", None),
        (GENERATE, TOKENS),
        ("/resume", b""),
        ("/pause?mode=keep&clear_cache=false", b""),
        ("/update_weights", update | {"weight_dir": str(MODELS / "qwen2")}),
        ("/update_weights", {"weight_dir": update["weight_dir"]}),
        ("/resume", b""),
        ("/sleep", b""),
        ("/is_sleeping", None),
        ("/wake_up?tags=weights", b""),
        ("/wake_up", {"tags": ["kv_cache"]}),
        ("/sleep", {"level": 2, "mode": "wait"}),
        ("/wake_up", b""),
        (GENERATE, TOKENS),
        ("/update_weights", update),
        ("/reset_prefix_cache", b""),
        (GENERATE, TOKENS),
    ]
    for step, (path, body) in enumerate(steps):
        yield f"control {step}: {path}", call(server, path, body)


def split(prefiller, decoder):
    body = {"token_ids": list(range(40)), "sampling_params": SHORT | {"top_k": 3, "logprobs": 0}}
    ask = body | {"kv_transfer_params": {"do_remote_decode": True}}
    ticket = prefiller.ok(GENERATE, ask)["kv_transfer_params"]
    yield "ticket", settled(ticket)
    yield "decode", call(decoder, GENERATE, body | {"kv_transfer_params": ticket})
    yield "no key", call(decoder, "/load", headers={})
    yield "no control", call(decoder, "/pause", b"")


def tool_calls(server):
    body = {"messages": MESSAGES, "tools": TOOLS, "seed": 1, "temperature": 0}
    yield "tool call", call(server, CHAT, body | {"parallel_tool_calls": False})
    yield "tool call streamed", call(server, CHAT, body | {"tool_choice": "auto", "stream": True})


def results():
    first = "--enable-rl-control --kv-port 0 --weight-version first"
    second = """--host 127.0.0.1 --api-key key --logprobs-mode scaled --return-sampling-mask
        --max-queued-samples 8 --shutdown-timeout 1 --kv-port 0 --kv-host 127.0.0.1
        --kv-peers 127.0.0.0/8 --kv-lease-seconds 300 --kv-timeout-seconds 300
        --kv-load-failure-policy fail"""
    with serve(MODELS / "llama", *FLAGS, *first.split()) as server:
        yield from sampling(server)
        yield from status(server)
        with serve(MODELS / "llama", *FLAGS, *second.split()) as decoder:
            yield from split(server, decoder)
        yield from control(server)
    with serve(MODELS / "tool-caller", *FLAGS) as server:
        yield from tool_calls(server)
