"""Weight updates over HTTP, and the versions that replies name."""

import contextlib
import itertools
import json
import os
import shutil
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlparse

import pytest
from api import ABORT, ENDLESS, ROUTES, assert_refused, ended, request, wait_for_samples
from chat_models import save_scripted
from checkpoints import WEIGHTS, save_changed
from harness import GENERATE, events, vllm_router, wait_for
from kinds import every_kind
from safetensors.torch import load_file, save_file
from tiny_models import edit_config, save_tiny
from versions import (
    PROMPT,
    SEEDED,
    assert_true_to_its_versions,
    joined,
    sample,
    update,
    versions_of,
)

NORM, EMBEDDING = "model.norm.weight", "model.embed_tokens.weight"
LONG = request(GENERATE, logprobs=0, **ENDLESS) | {"token_ids": PROMPT}


def fingerprint(server):
    return server.ok("/v1/models")["data"][0]["fingerprint"]


@every_kind
def test_a_cached_prompt_is_computed_again_on_the_new_weights(fresh_servers, trainee, trained):
    old, new = fresh_servers.values()
    assert sample(trainee) == sample(old)
    info = {"weight_version": "new", "fingerprint": fingerprint(new)}
    assert update(trainee, trained) == (200, info)
    assert (trainee.ok("/weight_info"), fingerprint(trainee)) == (info, fingerprint(new))
    assert sample(trainee) == sample(new)
    assert sample(new)["logprobs"] != sample(old)["logprobs"]


def test_an_update_with_no_label_goes_by_its_fingerprint(fresh_servers, trainee, trained):
    assert update(trainee, trained, None)[0] == 200
    assert versions_of(sample(trainee)) == [fingerprint(fresh_servers["new"])]


@pytest.mark.parametrize("route", ROUTES)
def test_replies_and_last_chunks_name_the_version_of_the_flag(fresh_servers, route):
    server, body = fresh_servers["new"], request(route, max_tokens=3, ignore_eos=True)
    spans = [{"version": "new", "start": 0, "end": 3}]
    assert server.ok(route, body)["choices"][0]["weight_versions"] == spans
    assert server.stream(route, body)[-1]["choices"][0]["weight_versions"] == spans


@every_kind
def test_a_bad_update_is_refused_by_name_and_changes_nothing(kind, trainee, trained, tmp_path):
    changes = {
        "missing": (lambda weights: weights.pop(NORM), NORM),
        "misnamed": (lambda weights: weights.update({"model.nrm": weights.pop(NORM)}), "model.n"),
        "short": (lambda weights: weights.update({NORM: weights[NORM][:-1]}), NORM),
        "infinite": (lambda weights: weights[NORM][-1:].fill_(float("inf")), NORM),
    }
    causes = {
        save_changed(trained, tmp_path / name, change): cause
        for name, (change, cause) in changes.items()
    }
    cut = shutil.copytree(trained, tmp_path / "cut") / WEIGHTS
    os.truncate(cut, cut.stat().st_size - 4)
    edit_config(shutil.copytree(trained, tmp_path / "config"), rms_norm_eps=0.1)
    causes |= {tmp_path / "cut": WEIGHTS, tmp_path / "config": "rms_norm_eps"}
    causes |= {tmp_path / "nowhere": "no such folder"}
    before = trainee.ok("/weight_info")
    for folder, cause in causes.items():
        assert_refused(update(trainee, folder), 400, "weight_dir", cause)
    wrapped = save_changed(trained, tmp_path / "wrapped", lambda w: w.update(module=w.pop(NORM)))
    partial = {"weight_dir": str(wrapped), "partial": True}
    assert_refused(trainee.call("/update_weights", partial), 400, "weight_dir", "module")
    in_query = trainee.call("/update_weights?weight_version=a", {"weight_dir": str(trained)})
    assert_refused(in_query, 400, None, "query")
    assert_refused(update(trainee, trained, ""), 400, "weight_version")
    assert_refused(trainee.call("/update_weights", {}), 400, "weight_dir", "missing")
    foreign = trainee.call("/update_weights", {"update_info": {"names": [NORM]}})
    assert_refused(foreign, 400, "update_info", "weight_dir")
    assert (trainee.ok("/weight_info"), sample(trainee)) == (before, sample(kind.server))


@pytest.mark.parametrize("tied", [False, True])
def test_a_partial_update_changes_only_its_tensors(start, tmp_path, tied):
    base = save_tiny(tmp_path / "base", tie_word_embeddings=tied)
    whole = save_changed(base, tmp_path / "whole", lambda weights: weights[EMBEDDING].neg_())
    save_file({EMBEDDING: load_file(whole / WEIGHTS)[EMBEDDING]}, tmp_path / WEIGHTS)
    with (
        start("--enable-rl-control", model=base) as trainee,
        start("--weight-version", "new", model=whole) as fresh,
    ):
        assert_refused(update(trainee, tmp_path), 400, "weight_dir", "is missing")
        assert update(trainee, tmp_path, partial=True)[1]["fingerprint"] == fingerprint(fresh)
        assert sample(trainee) == sample(fresh)


def test_half_a_call_updates_nothing(fresh_servers, trainee, trained):
    url, body = urlparse(trainee.url), json.dumps({"weight_dir": str(trained)})
    head = "POST /update_weights HTTP/1.1\r\nHost: test\r\nContent-Type: application/json\r\n"
    with socket.create_connection((url.hostname, url.port)) as connection:
        connection.sendall(f"{head}Content-Length: {len(body) + 1}\r\n\r\n{body}".encode())
        connection.shutdown(socket.SHUT_WR)
        assert not connection.recv(100).startswith(b"HTTP/1.1 200")
    assert sample(trainee) == sample(fresh_servers["default"])


def send_until_held(server, stack):
    """Sends short requests until one has to wait, which shows that an update is queued."""

    def waiting():
        return server.metrics()["vllm:num_requests_waiting"]

    for count in itertools.count(1):
        body = {"token_ids": PROMPT, "sampling_params": SEEDED}
        connection = stack.enter_context(server.send(GENERATE, body))
        wait_for(lambda count=count: waiting() or ended(server, "length") == count)
        if waiting():
            return connection


@every_kind
def test_an_update_waits_for_running_requests_and_outlives_its_client(
    fresh_servers, trainee, trained
):
    body = {"weight_dir": str(trained), "weight_version": "new"}
    with (
        trainee.send(GENERATE, LONG | {"request_id": "long"}) as running,
        contextlib.ExitStack() as stack,
    ):
        wait_for(lambda: trainee.metrics()["vllm:generation_tokens_total"])
        with trainee.send("/update_weights", body):
            held = send_until_held(trainee, stack)
        assert trainee.ok("/weight_info")["weight_version"] == "default"
        trainee.ok(ABORT, {"request_ids": "long"})
        assert json.load(held.getresponse())["choices"] == [sample(fresh_servers["new"])]
        (choice,) = json.load(running.getresponse())["choices"]
    assert versions_of(choice) == ["default"]
    assert_true_to_its_versions(fresh_servers, PROMPT, choice)
    # The client cannot know that, and tries again.
    assert trainee.call("/update_weights", body)[0] == 200
    assert sample(trainee) == sample(fresh_servers["new"])


def test_kept_samples_finish_on_the_new_weights(start, folder, tmp_path):
    # On these weights 8 always ties with 7 and loses, so no sample can end before the update.
    def tie(weights):
        weights["lm_head.weight"][8] = weights["lm_head.weight"][7]

    stuck = save_changed(folder, tmp_path / "stuck", tie)
    # On these, every 7 is followed by 8.
    save_scripted(tmp_path / "free", [bytes([7]), bytes([8])])
    params = {"temperature": 0, "allowed_token_ids": [7, 8], "stop_token_ids": [8], "n": 2}
    with (
        start("--enable-rl-control", model=stuck) as trainee,
        trainee.send(GENERATE, request(GENERATE, **params)) as connection,
    ):
        wait_for(lambda: trainee.metrics()["vllm:time_to_first_token_seconds_count"] == 2)
        trainee.ok("/pause?mode=keep", b"")
        assert update(trainee, tmp_path / "free")[0] == 200
        trainee.ok("/resume", b"")
        first, second = json.load(connection.getresponse())["choices"]
    for choice in first, second:
        old = len(choice["token_ids"]) - 1
        assert (choice["token_ids"], choice["finish_reason"]) == (old * [7] + [8], "stop")
        assert choice["weight_versions"] == [
            {"version": "default", "start": 0, "end": old},
            {"version": "new", "start": old, "end": old + 1},
        ]


@every_kind
def test_two_servers_behind_the_router_are_updated_under_load(kind, fresh_servers, trained):
    samples, done = [], threading.Event()

    def load(client):
        while not done.is_set():
            prompt = PROMPT + [client, len(samples) % 256]
            reply = router.generate(prompt, n=2, max_tokens=12, logprobs=0, ignore_eos=True)
            samples.extend((prompt, choice) for choice in reply["choices"])

    def wait_for_more():
        """The clients have 6 samples at most, so on each server a new one begins and ends."""
        before = [ended(worker, "length") for worker in workers]
        for worker, count in zip(workers, before, strict=True):
            wait_for(lambda worker=worker, count=count: ended(worker, "length") > count + 6)

    with (
        kind.start("--enable-rl-control") as first,
        kind.start("--enable-rl-control") as second,
        vllm_router("--worker-urls", first.url, second.url) as router,
        ThreadPoolExecutor() as clients,
        # Round robin gives each server one stream, which lives through both updates.
        router.send(GENERATE, LONG | {"stream": True}) as one,
    ):
        workers, streams = [first, second], [events(one.getresponse())]
        with router.send(GENERATE, LONG | {"stream": True}) as other:
            streams.append(events(other.getresponse()))
            heads = [next(stream) for stream in streams]
            for worker in workers:
                wait_for_samples(worker, 1, 0)
            loads = [clients.submit(load, client) for client in range(3)]
            try:
                for checkpoint, version in (trained, "new"), (kind.folder, "default"):
                    wait_for_more()
                    for worker in workers:
                        worker.ok("/pause?mode=keep", b"")
                    for worker in workers:
                        assert update(worker, checkpoint, version)[0] == 200
                        worker.ok("/resume", b"")
                wait_for_more()
            finally:
                done.set()
            for worker in workers:
                worker.ok(ABORT, {"request_ids": [head["request_id"] for head in heads]})
            kept = [joined([head, *stream]) for head, stream in zip(heads, streams, strict=True)]
        for future in loads:
            future.result()
    for choice in kept:
        assert versions_of(choice) == ["default", "new", "default"]
        assert_true_to_its_versions(fresh_servers, PROMPT, choice)
    assert ["new"] in [versions_of(choice) for _, choice in samples]
    for prompt, choice in samples:
        assert (len(choice["token_ids"]), choice["finish_reason"]) == (12, "length")
        assert_true_to_its_versions(fresh_servers, prompt, choice)
