"""Requests, and readings of replies, that several tests share."""

from harness import GENERATE, wait_for

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
ROUTES = [GENERATE, COMPLETIONS, CHAT]
ABORT = "/inference/v1/abort_requests"
CONTROL_QUERIES = ["/is_paused", "/is_sleeping", "/weight_info", "/server_info", "/get_world_size"]
CONTROLS = [
    "/pause",
    "/resume",
    "/update_weights",
    "/reset_prefix_cache",
    "/sleep",
    "/wake_up",
    "/abort_requests",
]
ADAPTER_ROUTES = ["/v1/load_lora_adapter", "/v1/unload_lora_adapter"]
HELLO = [{"role": "user", "content": "Hello"}]
# A sample that nobody aborts runs for longer than any test waits.
ENDLESS = {"ignore_eos": True, "max_tokens": None}


def request(route, logprobs=None, **params):
    """The same sampling parameters, in the way of each route."""
    if route == GENERATE:
        return {"token_ids": list(b"Hello"), "sampling_params": params | {"logprobs": logprobs}}
    params["return_token_ids"] = True
    if route == COMPLETIONS:
        return {"prompt": "Hello", "logprobs": logprobs} | params
    return {"messages": HELLO, "logprobs": logprobs is not None, "top_logprobs": logprobs} | params


def logprobs_of(choice):
    return [entry["logprob"] for entry in choice["logprobs"]["content"]]


def ids_of(chunks):
    return [id for chunk in chunks for id in chunk["choices"][0]["token_ids"]]


def cached_tokens(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def ended(server, reason):
    return server.metrics()[f'vllm:request_success_total{{finished_reason="{reason}"}}']


def wait_for_samples(server, running, waiting):
    def counts():
        metrics = server.metrics()
        return metrics["vllm:num_requests_running"], metrics["vllm:num_requests_waiting"]

    wait_for(lambda: counts() == (running, waiting))


def wait_for_requests(server, count):
    wait_for(lambda: server.ok("/load") == {"server_load": count})


def assert_refused(outcome, status, param, cause=""):
    got, reply = outcome
    assert got == status, reply
    assert list(reply) == ["error"]
    assert list(reply["error"]) == ["message", "type", "param", "code"]
    assert (reply["error"]["code"], reply["error"]["param"]) == (status, param)
    assert cause in reply["error"]["message"]
