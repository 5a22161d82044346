"""Thousands of requests at once, many of which leave."""

import contextlib
import json
import random
import resource

from api import ENDLESS, ended, wait_for_requests, wait_for_samples
from harness import GENERATE, events

CROWD, SEATS = 2000, 32
# In this order, so that a whole reply has begun by the time that the stream behind it has.
LEAVERS = ["early whole", "early stream", "late whole", "late stream"]


def role_of(number):
    return LEAVERS[number // 3 % 4] if number % 3 == 0 else ["whole", "stream"][number % 2]


def body_of(number):
    rng = random.Random(number)
    # Some prompts share whole blocks.
    prompt = [number % 7] * rng.choice([1, 20]) + rng.choices(range(256), k=3)
    kinds = [{}, {"temperature": 0}, {"top_k": 5}, {"top_p": 0.8, "repetition_penalty": 1.2}]
    params = {"seed": number, "logprobs": 1, "max_tokens": rng.randint(1, 8)} | rng.choice(kinds)
    params |= ENDLESS if role_of(number) in LEAVERS else {}
    return {"token_ids": prompt, "sampling_params": params, "priority": number}


def outcome(replies):
    choices = [reply["choices"][0] for reply in replies]
    entries = [entry for choice in choices for entry in choice["logprobs"]["content"]]
    return entries, choices[-1]["finish_reason"]


def test_those_who_stay_get_the_bits_of_a_quiet_replay(start):
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    roles, results = [role_of(number) for number in range(CROWD)], {}
    early = [number for number, role in enumerate(roles) if role.startswith("early")]

    with start("--max-num-seqs", str(SEATS)) as server, contextlib.ExitStack() as stack:

        def send(body):
            return stack.enter_context(server.send(GENERATE, body))

        # It takes every seat until the whole crowd waits.
        blocker = send({"token_ids": [1], "sampling_params": ENDLESS | {"n": SEATS}})
        wait_for_samples(server, SEATS, 0)
        crowd = [send(body_of(n) | {"stream": "stream" in roles[n]}) for n in range(CROWD)]
        wait_for_samples(server, SEATS, CROWD)
        for number in early:
            crowd[number].close()
        wait_for_samples(server, SEATS, CROWD - len(early))
        blocker.close()

        for number, role in enumerate(roles):
            if role == "whole":
                results[number] = outcome([json.load(crowd[number].getresponse())])
            elif role == "stream":
                results[number] = outcome(events(crowd[number].getresponse()))
            elif role == "late stream":
                with crowd[number].getresponse() as reply:
                    assert next(events(reply))["choices"][0]["finish_reason"] is None
                crowd[number].close()
                crowd[number - 3].close()
        stack.close()

        wait_for_requests(server, 0)
        wait_for_samples(server, 0, 0)
        metrics = server.metrics()
        assert metrics["vllm:kv_cache_usage_perc"] == 0
        assert (len(results), ended(server, "abort")) == (1333, 667 + SEATS)
        assert metrics["vllm:time_to_first_token_seconds_count"] == SEATS + CROWD - len(early)

    with start() as quiet:
        for number, result in results.items():
            assert outcome([quiet.ok(GENERATE, body_of(number))]) == result, number
